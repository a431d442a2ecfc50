"""The places at which two models can be compared: each operator's result, as its readers see it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import DQ, MOVES_DATA, Q, operand, operator, producer
from qwright.graph.qdq import quant_params
from qwright.graph.randomness import random_values
from qwright.graph.walk import nodes_under, reads, subgraphs
from qwright.kernels.params import QuantParams
from qwright.rewrite.qoperators import BY_NAME

REAL = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_CODES = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16, ir.DataType.INT16)
_CLAMPS = ("Relu", "Clip")
_BEFORE_SOFTMAX = MOVES_DATA | {"Add", "Sub", "Mul", "Div", "Where", "Max", "Min", "Concat", "Cast"}
_BEFORE_SOFTMAX |= {"Trilu", Q, DQ}
Types = Mapping[ir.Value, ir.DataType]


@dataclass(frozen=True, eq=False)
class Point:
    node: ir.Node
    values: tuple[ir.Value, ...]  # its result, and that after each clamp, quantizer and cast
    dtype: ir.DataType  # of the last
    grid: QuantParams | None  # of the last if it holds codes, or else the coarsest among them
    may_hold_mask: bool

    @property
    def head(self) -> str:
        return str(self.values[0].name)

    @property
    def tail(self) -> str:
        return str(self.values[-1].name)

    @property
    def operator(self) -> str:
        form = BY_NAME.get(operator(self.node))
        return form.float_operator if form else self.node.op_type

    @property
    def names(self) -> list[str]:
        """Those that may mean the same in another model. ONNX Runtime adds the suffix to codes."""
        clamped = (i for i, value in enumerate(self.values) if producer(value, *_CLAMPS))
        values = self.values[max(clamped, default=0) :]
        return [str(value.name).removesuffix("_quantized") for value in reversed(values)]


def points_of(model: ir.Model, types: Types) -> Iterator[Point]:
    """In the order in which they run. What is constant or random has none."""
    passed: set[ir.Value] = set(random_values(model))
    fixed, masks, grids = constant_values(model), _before_softmax(model), _grids(model, types)
    for node in nodes_under(model.graph):
        # An integer kernel's sums, cast to float, still lack their scale.
        if operator(node) in ("Cast", Q):
            continue
        for head in node.outputs:
            if head in passed or head in fixed or not (types.get(head) in REAL or head in grids):
                continue
            if operator(node) == DQ and producer(node.inputs[0], Q):
                continue  # its readers answer for this quantizer
            values = _followed(node, head, types, grids)
            passed.update(values)
            own = [grids[value] for value in values if value in grids]
            grid = max(own, key=lambda grid: float(grid.scale.max()), default=None)
            grid = grids.get(values[-1], grid)
            yield Point(node, values, types[values[-1]], grid, not masks.isdisjoint(values))


def constant_values(model: ir.Model) -> set[ir.Value]:
    fixed = {value for graph in model.graphs() for value in graph.initializers.values()}
    for node in nodes_under(model.graph):
        if not subgraphs(node) and fixed.issuperset(reads(node)):
            fixed.update(node.outputs)
    return fixed


def readers(value: ir.Value) -> list[ir.Node]:
    """Of its elements."""
    return [node for node in value.consumers() if operator(node) not in ("Shape", "Size")]


def _followed(
    node: ir.Node, head: ir.Value, types: Types, grids: Mapping[ir.Value, QuantParams]
) -> tuple[ir.Value, ...]:
    """A quantizer is its writer's, unless that computes in float and one node alone reads it."""
    is_quantized = head in grids or any(producer(value, DQ) for value in node.inputs)
    values = [head]
    while not (value := values[-1]).is_graph_output() and (after := readers(value)):
        kinds, step = {operator(reader) for reader in after}, after[0]
        if step.graph is not node.graph or step.inputs[0] is not value:
            break
        if kinds == {Q}:
            if len({quant_params(q, None, None) for q in after}) > 1:
                break
            if not is_quantized and sum(map(_final_readers, after)) == 1:
                break
        elif kinds == {"Cast"} and len(after) == 1:
            if not types.get(step.outputs[0], ir.DataType.BOOL).is_floating_point():
                break
        elif kinds != {DQ} and (len(after) > 1 or kinds.isdisjoint(_CLAMPS)):
            break
        values.append(step.outputs[0])
    while types.get(values[-1]) not in REAL and values[-1] not in grids:
        values.pop()
    return tuple(values)


def _final_readers(node: ir.Node) -> int:
    after = readers(node.outputs[0])
    return sum(_final_readers(reader) if operator(reader) == DQ else 1 for reader in after)


def _grids(model: ir.Model, types: Types) -> dict[ir.Value, QuantParams]:
    """What each tensor of codes stands for, where a fixed scale says so."""
    grids: dict[ir.Value, QuantParams] = {}
    for node in nodes_under(model.graph):
        name, grid = operator(node), None
        if name == Q:
            grid = quant_params(node, None, None)
        elif name in BY_NAME:
            slots = BY_NAME[name].slots
            place = sum(1 if slot == "bias" else 3 for slot in slots[: slots.index("out")])
            scale, zero_point = (constant(operand(node, place + i)) for i in (0, 1))
            if scale is not None and zero_point is not None and scale.size == zero_point.size == 1:
                grid = QuantParams(scale, zero_point)
        elif name in MOVES_DATA or name in ("MaxPool", "Pad", "Resize"):
            grid = grids.get(node.inputs[0]) if node.inputs[0] else None
            grid = grid if grid and grid.axis is None else None
        if grid is not None and not grid.block_size:
            grids |= {value: grid for value in node.outputs if types.get(value) in _CODES}
    return grids


def _before_softmax(model: ir.Model) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in reversed(list(nodes_under(model.graph))):
        is_end = node.op_type.endswith(("Softmax", "Attention"))
        if is_end or (operator(node) in _BEFORE_SOFTMAX and not found.isdisjoint(node.outputs)):
            found.update(value for value in node.inputs if value is not None)
    return found
