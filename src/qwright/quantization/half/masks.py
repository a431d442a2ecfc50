"""A huge negative constant that only hides scores from a Softmax can be clamped."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import MICROSOFT, MOVES_DATA, attribute, operator
from qwright.graph.walk import nodes_under, subgraphs
from qwright.graph.weights import chunks
from qwright.kernels.formats import Array
from qwright.quantization.half.limits import Limits

_CARRIERS = MOVES_DATA | {"Add", "Sum", "Sub", "Mul", "Where", "Max", "Min", "Concat", "Trilu"}
_CARRIERS |= {"Cast", "Pad", "ScatterND", "ScatterElements", "GatherND"}
_MAY_START = _CARRIERS | {"ConstantOfShape"}
_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_ENDS = {"Softmax", "Shape", "Size", "Attention", *(f"{MICROSOFT}.{name}" for name in _ATTENTION)}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def floor_of(half: ir.DataType) -> float:
    """Two masks and a score still add up to a finite number."""
    return -0.458 * Limits.of(half).largest


def clamped(array: Array, half: ir.DataType) -> Array:
    floor = np.array(floor_of(half)).astype(half.numpy()).astype(array.dtype)
    return np.where(np.isfinite(array) & (array < floor), floor, array)


@dataclass
class Masks:
    uses: set[tuple[ir.Node, int]] = field(default_factory=set)  # -1: ConstantOfShape's filling
    values: set[ir.Value] = field(default_factory=set)  # all that may hold such a constant


def find_masks(model: ir.Model, half: ir.DataType) -> Masks:
    masks, floor = Masks(), floor_of(half)
    ifs = {g: n for n in nodes_under(model.graph) if operator(n) == "If" for g in subgraphs(n)}
    is_low: dict[ir.Value | None, bool] = {}
    for node in nodes_under(model.graph):
        for index, tensor in constants_of(node) if operator(node) in _MAY_START else ():
            source = node.outputs[0] if index < 0 else node.inputs[index]
            if source not in is_low:
                is_low[source] = tensor.dtype == ir.DataType.FLOAT and any(
                    (np.isfinite(chunk) & (chunk < floor)).any() for chunk in chunks(tensor)
                )
            if is_low[source] and (found := _follow(node, index, masks, ifs)):
                masks.uses |= found.uses
                masks.values |= found.values
    return masks


def constants_of(node: ir.Node) -> Iterator[tuple[int, ir.TensorProtocol]]:
    for index, value in enumerate(node.inputs):
        if (tensor := constant_tensor(value)) is not None:
            yield index, tensor
    if operator(node) == "ConstantOfShape" and (filling := attribute(node, "value")) is not None:
        yield -1, filling


def _follow(
    start: ir.Node, index: int, known: Masks, ifs: Mapping[ir.Graph, ir.Node]
) -> Masks | None:
    """None if the constant can show anywhere else. A comparison's constant is clamped with it."""
    found, pending = Masks({(start, index)}), list(start.outputs)
    while pending:
        value = pending.pop()
        if value in found.values or value in known.values:
            continue
        found.values.add(value)
        if value.is_graph_output():
            if (branch := value.graph) is None or branch not in ifs:
                return None
            results = zip(branch.outputs, ifs[branch].outputs, strict=True)
            pending += (outer for inner, outer in results if inner is value)
        for node, place in value.uses():
            name = operator(node)
            if name in _CARRIERS and attribute(node, "to", 1) == ir.DataType.FLOAT:
                pending += node.outputs
            elif name in _COMPARISONS and constant_tensor(node.inputs[1 - place]) is not None:
                found.uses.add((node, 1 - place))
            elif name not in _ENDS:
                return None
    return found
