"""If, Loop, Scan and SequenceMap: operators that run a subgraph."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MASKED_BRANCH
from qwright.shapes.call import Call, Unknown
from qwright.shapes.dim import Size, maximum, newest
from qwright.shapes.facts import MOST_REVISITS, Fact, Kind, join
from qwright.shapes.operators.sequences import element_of
from qwright.shapes.registry import Outputs, infers

_TRUE = Fact(ir.DataType.BOOL, (), np.array(1, object))


def _no_type(_: Call) -> None:
    return None


def _run(call: Call, attribute: str, inputs: Sequence[Fact] = ()) -> list[Fact]:
    return call.engine.run(call.attribute(attribute), inputs, call.scope.inner())


@infers("If", _no_type)
def if_(call: Call) -> Outputs:
    then, otherwise = _run(call, "then_branch"), _run(call, "else_branch")
    condition = call.item(0)
    if condition is not None:
        return [*(then if condition else otherwise)]
    if call.attribute("else_branch").name == MASKED_BRANCH:  # two ways to one result
        return [min(one, other, key=_unknowns) for one, other in zip(then, otherwise, strict=True)]
    return [*map(join, then, otherwise)]


def _unknowns(fact: Fact) -> float:
    if fact.shape is None:
        return math.inf
    return max((math.inf if size is None else newest(size) for size in fact.shape), default=0)


def _iterate(
    call: Call, before: Sequence[Fact], state: list[Fact], after: Sequence[Fact], skip: int
) -> tuple[list[Fact], list[Fact]]:
    """Forget about the state until it holds for every iteration. Returns it and the body's outputs.

    The body takes `before`, the state and `after`. It gives `skip` outputs, and then the state.
    """
    serial = call.engine.serial
    state = [fact.without_values() for fact in state]
    while True:
        last_try = call.engine.revisits > MOST_REVISITS
        if last_try:
            state = [Fact()] * len(state)
        outputs = _run(call, "body", [*before, *state, *after])
        pairs = zip(state, outputs[skip:], strict=False)
        wider = [join(old, new.older_than(serial)) for old, new in pairs]
        if last_try or list(map(_form, wider)) == list(map(_form, state)):
            return wider, [*outputs[:skip], *(fact.older_than(serial) for fact in outputs[skip:])]
        state = wider


def _form(fact: Fact) -> tuple[object, ...]:
    parts = [*filter(None, [fact.element]), *(fact.items or ())]
    return fact.kind, fact.shape, fact.length, [_form(part) for part in parts]


def _stacked(fact: Fact, count: Size | None, axis: int = 0) -> Fact:
    if fact.shape is None:
        return Fact(fact.dtype)
    axis %= len(fact.shape) + 1
    return Fact(fact.dtype, (*fact.shape[:axis], count, *fact.shape[axis:]))


@infers("Loop", _no_type)
def loop(call: Call) -> Outputs:
    initial = [call[index] for index in range(2, len(call.inputs))]
    body: ir.Graph = call.attribute("body")
    counter, condition = (
        Fact(dtype, () if value.shape is not None and len(value.shape) == 0 else None)
        for value, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False)
    )
    # An iteration only begins on a true condition, if the loop has one.
    condition = _TRUE if call.has(1) and condition.shape == () == call[1].shape else condition
    state, outputs = _iterate(call, [counter, condition], initial, [], skip=1)
    goes_on = outputs[0].values is not None and list(outputs[0].values.flat) == [1]
    unchanged = body.outputs[0] is body.inputs[1] or _is_copy(body.outputs[0], body.inputs[1])
    limit = call.item(0) if call.has(0) else None
    count: Size = call.engine.fresh(call.node)
    if limit is not None and call.item(1, default=1) == 1 and (goes_on or unchanged):
        count = maximum(limit, 0)
    return [*state, *(_stacked(fact, count) for fact in outputs[1 + len(state) :])]


def _is_copy(value: ir.Value, source: ir.Value) -> bool:
    node = value.producer()
    return node is not None and node.op_type == "Identity" and node.inputs[0] is source


@infers("Scan", _no_type)
def scan(call: Call) -> Outputs:
    facts = [call[index] for index in range(call.opset < 9, len(call.inputs))]
    batch: list[Size | None] = []
    if call.opset < 9:  # every input has a batch axis first, which the body does not see
        batch = [call.shape(len(call.inputs) - 1)[0]]
        facts = [Fact(fact.dtype, fact.shape and fact.shape[1:]) for fact in facts]
    split = len(facts) - call.attribute("num_scan_inputs")
    axes = call.attribute("scan_input_axes") or [0] * (len(facts) - split)
    count, slices = None, []
    for fact, axis in zip(facts[split:], axes, strict=True):
        sizes = None if fact.shape is None else list(fact.shape)
        if sizes is not None:
            count = sizes.pop(call.axis(axis, len(sizes)))
        slices.append(Fact(fact.dtype, None if sizes is None else tuple(sizes)))
    state, outputs = _iterate(call, [], facts[:split], slices, skip=0)
    axes = call.attribute("scan_output_axes") or [0] * (len(outputs) - split)
    results = [
        *state,
        *(_stacked(f, count, axis) for f, axis in zip(outputs[split:], axes, strict=True)),
    ]
    return [_stacked(fact, batch[0]) if batch else fact for fact in results]


@infers("SequenceMap", _no_type)
def sequence_map(call: Call) -> Outputs:
    facts = [call[index] for index in range(len(call.inputs))]
    if facts[0].kind is not Kind.SEQUENCE:
        raise Unknown
    serial = call.engine.serial
    outputs = _run(call, "body", [element_of(f) if f.kind is Kind.SEQUENCE else f for f in facts])
    return [
        Fact(kind=Kind.SEQUENCE, element=fact.older_than(serial), length=facts[0].length)
        for fact in outputs
    ]
