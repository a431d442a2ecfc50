"""Spelled-out functions with Q -> DQ pairs between their parts. Fusing removes that rounding."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, producer, required
from qwright.kernels.formats import FLOAT32, Array
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import either_order
from qwright.rewrite.rule import Outcome, needs_opset, rule, runs_only_units
from qwright.rewrite.rules.activations import GELU_CUBIC
from qwright.rewrite.rules.clamps import clamps_at_zero
from qwright.rewrite.rules.normalizations import first_reduced_axis
from qwright.rewrite.through_pairs import (
    ARITHMETIC,
    Polynomial,
    is_same,
    maker,
    number,
    polynomial,
    real_constant,
    sole_reader,
)

_TOLERANCE = 0.01  # a constant may have been rounded to 8 bits
_MOST_TERMS = 24
_GATED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}  # x/2 + x/2 * curve
_SLOPE = math.sqrt(2 / math.pi)
_ARGUMENTS: dict[str, Polynomial] = {
    "Erf": {(1,): math.sqrt(0.5)},
    "Tanh": {(1,): _SLOPE, (3,): _SLOPE * GELU_CUBIC},
}


@rule(("Mul", "Div"), Fidelity.LOSSY, needed_by=runs_only_units)
def fuse_quantized_gelu(node: ir.Node, edit: Editor) -> Outcome:
    """The parts of a Gelu on a quantized input become Gelu, without the pairs between them."""
    result = node.outputs[0]
    for gate in _terms(result, edit):
        curve = maker(gate, edit, *_ARGUMENTS)
        for x in _terms(required(curve), edit) if curve else ():
            assert curve is not None
            if (
                _is_quantized(x, result, edit)
                and _is_near(polynomial(required(curve), [x], edit), _ARGUMENTS[curve.op_type])
                and _is_near(polynomial(result, [x, gate], edit), _GATED)
            ):
                if edit.opset < 20:
                    return needs_opset("Gelu", 20)
                options = {"approximate": "tanh"} if curve.op_type == "Tanh" else {}
                edit.replace(result, edit.op(node, "Gelu", x, **options))
                return None
    return None


def _terms(value: ir.Value, edit: Editor) -> Iterator[ir.Value]:
    """What the arithmetic behind `value` reads, nearest first."""
    terms = [value]
    for term in terms:  # grows as it is read
        yield term
        if len(terms) < _MOST_TERMS and (node := maker(term, edit, *ARITHMETIC)):
            terms += filter(None, node.inputs)


def _is_near(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[key], wanted[key], rel_tol=_TOLERANCE) for key in wanted)


def _is_quantized(x: ir.Value, result: ir.Value, edit: Editor) -> bool:
    is_float = edit.shapes[x].dtype == ir.DataType.FLOAT
    return bool(producer(x, DQ)) and is_float and edit.shapes.same_shape(x, result)


@rule("Div", Fidelity.LOSSY, needed_by=runs_only_units)
def fuse_quantized_layer_norm(node: ir.Node, edit: Editor) -> Outcome:
    """The parts of a layer norm on a quantized input, with gain and bias, become one node."""
    centring = maker(required(node), edit, "Sub")
    if centring is None or not _is_only_rounded(required(node), centring, edit):
        return None
    if not _is_quantized(x := required(centring), node.outputs[0], edit):
        return None
    mean = maker(required(centring, 1), edit, "ReduceMean")
    axis = first_reduced_axis(mean, edit) if mean and is_same(required(mean), x, edit) else None
    epsilon = None if axis is None else _epsilon(required(node, 1), centring, axis, edit)
    shape = edit.shapes.shape(x)
    if epsilon is None or shape is None:
        return None
    sizes = tuple(size for size in shape[axis:] if isinstance(size, int) and size)
    if sizes != shape[axis:]:
        return None
    if edit.opset < 17:
        return needs_opset("LayerNormalization", 17)
    last, gain = _applied_next(node, "Mul", sizes, edit) or (node, np.ones(sizes, FLOAT32))
    last, bias = _applied_next(last, "Add", sizes, edit) or (last, None)
    stored = [edit.constant(last, array, "gain") for array in (gain, bias) if array is not None]
    fused = edit.op(last, "LayerNormalization", x, *stored, axis=-len(sizes), epsilon=epsilon)
    edit.replace(last.outputs[0], fused)
    return None


def _epsilon(deviation: ir.Value, centring: ir.Node, axis: int, edit: Editor) -> float | None:
    """If `deviation` is `sqrt(mean(centred^2) + epsilon)`."""
    root = maker(deviation, edit, "Sqrt")
    add = root and maker(required(root), edit, "Add")
    for variance, epsilon in either_order(add) if add else ():
        mean = maker(variance, edit, "ReduceMean")
        if mean is None or first_reduced_axis(mean, edit) != axis:
            continue
        for centred in _terms(required(mean), edit):
            is_centred = _is_only_rounded(centred, centring, edit)
            if is_centred and polynomial(required(mean), [centred], edit) == {(2,): 1}:
                return number(epsilon, edit)
    return None


def _applied_next(
    node: ir.Node, op_type: str, sizes: tuple[int, ...], edit: Editor
) -> tuple[ir.Node, Array] | None:
    """The Mul or Add that alone reads the node, with its constant of this shape."""
    reader, index = sole_reader(node.outputs[0], op_type) or (None, 0)
    if reader is None or reader.graph is not node.graph:
        return None
    if not _is_only_rounded(required(reader, index), node, edit):
        return None
    array = real_constant(required(reader, 1 - index), edit)
    return (reader, array) if array is not None and array.shape == sizes else None


def _is_only_rounded(value: ir.Value, node: ir.Node, edit: Editor) -> bool:
    """Whether `value` is the node's signed result, behind no pair that rescales or is a Relu."""
    dq = producer(value, DQ)
    grid = None if dq is None else edit.params(dq)
    return maker(value, edit, node.op_type) is node and (grid is None or not clamps_at_zero(grid))
