"""Judge rounding changes where they were made, before a later quantizer can magnify them.

Both models are cut at each tensor that was rewritten. The result computes such a tensor from the
original's values upstream, so that its error is its own, and no error spreads.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.boundary import across, retyped_boundaries
from qwright.graph.operators import Functions, nodes_run_by, operator
from qwright.graph.randomness import random_values
from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import subgraphs, values_of
from qwright.runtime.session import Feed, Session
from qwright.verification.measures import Meter

_STEPS = ("QuantizeLinear", "DynamicQuantizeLinear")


def judge_rewritten(
    original: Skeleton, result: Skeleton, feeds: Sequence[Feed], scratch: Path
) -> tuple[list[Meter], list[Meter]]:
    """The tensors that fall short, and those that cannot be judged for a quantizer inside them."""
    before, after = original.model(), result.model()
    old = {value.name: value for value in values_of(before.graph)}
    chance, edges = random_values(after), retyped_boundaries(before, after)
    retyped = {edge.name for edge in edges}  # judged in the original's types, and never fed
    cuts = [
        value
        for value in values_of(after.graph)
        if value.name in old and value not in chance and _is_rewritten(old[value.name], value)
    ]
    names = [str(value.name) for value in cuts]
    before.graph.outputs.extend(old[name] for name in names if not old[name].is_graph_output())
    run_original = _session(before, scratch / "tapped.onnx").run
    meters = {
        str(v.name): Meter(str(v.name)) for v in (*cuts, *after.graph.outputs) if v not in chance
    }
    producers = {str(value.name): value.producer() for value in cuts}
    run_result, forced = None, {}
    for feed in feeds:
        expected = run_original(feed)
        if run_result is None:
            tensors = [v for v in cuts if isinstance(expected[str(v.name)], np.ndarray)]
            forced = _cut(after, [v for v in tensors if v.name not in retyped], expected)
            run_result = _session(after, scratch / "cut.onnx").run
        upstream = {input_: expected[name] for name, input_ in forced.items()}
        found = across(run_result(across(feed, edges, inputs=True) | upstream), edges, inputs=False)
        for name, meter in meters.items():
            if name in found:
                meter.add(expected[name], found[name])
    short = [m for m in meters.values() if not _acceptable(m, producers.get(m.name))]
    hidden = [
        meter for meter in short if _holds_quantizer(producers.get(meter.name), after.functions)
    ]
    return [meter for meter in short if meter not in hidden], hidden


def _is_rewritten(old: ir.Value, new: ir.Value) -> bool:
    before, after = old.producer(), new.producer()
    if before is None or after is None:
        return after is not None
    # What a subgraph or a function computes may change while its node stays the same.
    return bool(subgraphs(after) or after.domain) or _signature(before) != _signature(after)


def _signature(node: ir.Node) -> tuple[object, ...]:
    attributes = [
        ir.serde.serialize_attribute(a) for a in node.attributes.values() if not a.is_ref()
    ]
    return node.op_identifier(), [value and value.name for value in node.inputs], attributes


def _cut(model: ir.Model, values: list[ir.Value], expected: Feed) -> dict[str, str]:
    """Make each value an output, and have its readers read a new input. Returns those by name."""
    inputs = {}
    for value in values:
        name = str(value.name)
        stand_in = ir.val(f"{name}:original", ir.DataType.from_numpy(expected[name].dtype))
        for reader, index in value.uses():
            reader.replace_input_with(index, stand_in)
        model.graph.inputs.append(stand_in)
        if not value.is_graph_output():
            model.graph.outputs.append(value)
        inputs[name] = str(stand_in.name)
    return inputs


def _session(model: ir.Model, path: Path) -> Session:
    draft = Draft(Skeleton.of(model), path, external=False)
    draft.discard()  # what an earlier judgement left there
    return Session(draft.written(), optimized=False)


def _acceptable(meter: Meter, node: ir.Node | None) -> bool:
    """A quantizer whose own input was rewritten may land one step away, now and then."""
    gives_codes = operator(node) in _STEPS and meter.dtype is not None and meter.dtype.kind != "f"
    flips = meter.error().max_abs_error <= 1 and meter.differing <= 1 + meter.size / 4
    return meter.within_rounding() or (gives_codes and flips)


def _holds_quantizer(node: ir.Node | None, functions: Functions) -> bool:
    nodes = () if node is None else nodes_run_by(node, functions)
    return any(inner is not node and inner.op_type in _STEPS for inner in nodes)
