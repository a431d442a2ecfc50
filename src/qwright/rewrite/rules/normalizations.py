"""Normalizations that exporters spell out. `fold-scale-or-shift` then takes in gain and bias."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, attribute, operator, producer, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import either_order, integers, private_producer, scalar
from qwright.rewrite.rule import Declined, Outcome, needs_opset, rule
from qwright.rewrite.terms import is_fusable, plus_number


@dataclass(frozen=True)
class _Normalized:
    """`value / sqrt(mean(value^2) + epsilon)`, over the axes from `axis` to the last."""

    value: ir.Value
    axis: int
    epsilon: float


@rule(("Div", "Mul"), Fidelity.ROUNDING)
def fuse_layer_norm(node: ir.Node, edit: Editor) -> Outcome:
    """(x - mean) / sqrt(variance + epsilon) becomes LayerNormalization or InstanceNormalization."""
    found = _normalized(node, edit)
    x = _before_centring(found.value, found.axis, edit) if found else None
    shape = edit.shapes.shape(x) if x else None
    if found is None or x is None or shape is None:
        return None
    if all(isinstance(size, int) for size in shape[found.axis :]):
        return _fuse(node, x, found, "LayerNormalization", 17, edit)
    if found.axis != 2 or not isinstance(channels := shape[1], int):
        return Declined("the normalized axes have no fixed size")
    gain, bias = (_filled(node, x, (channels,), number, edit) for number in (1, 0))
    edit.replace(
        node.outputs[0],
        edit.op(node, "InstanceNormalization", x, gain, bias, epsilon=found.epsilon),
    )
    return None


@rule(("Div", "Mul"), Fidelity.ROUNDING)
def fuse_rms_norm(node: ir.Node, edit: Editor) -> Outcome:
    """x / sqrt(mean(x^2) + epsilon) becomes RMSNormalization."""
    found = _normalized(node, edit)
    if found is None or _before_centring(found.value, found.axis, edit) is not None:
        return None
    return _fuse(node, found.value, found, "RMSNormalization", 23, edit)


@rule(
    "Add", Fidelity.EXACT, on_request=True, needed_by=lambda target: target.trusts_costs, waits=True
)
def sum_before_layer_norm(node: ir.Node, edit: Editor) -> None:
    """A residual Add becomes a Sum, which escapes ONNX Runtime's slow SkipLayerNormalization."""
    facts = [edit.shapes[required(node, index)] for index in (0, 1)]
    if any(fact.rank != 3 or fact.dtype != ir.DataType.FLOAT for fact in facts):
        return
    is_quantized = any(producer(value, DQ) for value in node.inputs)
    if "LayerNormalization" in map(operator, node.outputs[0].consumers()) and not is_quantized:
        edit.replace(node.outputs[0], edit.op(node, "Sum", *node.inputs))


def _fuse(
    node: ir.Node, x: ir.Value, found: _Normalized, op_type: str, since: int, edit: Editor
) -> Outcome:
    if edit.opset < since:
        return needs_opset(op_type, since)
    sizes = (edit.shapes.shape(x) or ())[found.axis :]
    fixed = tuple(size for size in sizes if isinstance(size, int))
    if fixed != sizes or 0 in fixed:
        return Declined("the normalized axes have no fixed size")
    gain = _filled(node, x, fixed, 1, edit)
    edit.replace(
        node.outputs[0], edit.op(node, op_type, x, gain, axis=-len(fixed), epsilon=found.epsilon)
    )
    return None


def _filled(
    node: ir.Node, like: ir.Value, shape: tuple[int, ...], number: int, edit: Editor
) -> ir.Value:
    dtype = edit.shapes[like].dtype
    assert dtype is not None
    return edit.constant(node, np.full(shape, number, dtype.numpy()), "ones" if number else "zeros")


def _normalized(node: ir.Node, edit: Editor) -> _Normalized | None:
    for value, other in list(either_order(node))[: 1 if node.op_type == "Div" else 2]:
        under_root = _square_of(other) if node.op_type == "Div" else _inverse_square_of(other)
        mean, epsilon = (under_root and plus_number(under_root)) or (None, 0.0)
        reduce = private_producer(mean, "ReduceMean")
        axis = first_reduced_axis(reduce, edit) if reduce else None
        if reduce is None or axis is None or not _is_square(required(reduce), value):
            continue
        if is_fusable(value, edit) and edit.shapes.same_shape(value, node.outputs[0]):
            return _Normalized(value, axis, epsilon)
    return None


def _square_of(root: ir.Value) -> ir.Value | None:
    node = private_producer(root, "Sqrt", "Pow")
    is_root = node is not None and (node.op_type == "Sqrt" or scalar(required(node, 1)) == 0.5)
    return required(node) if node and is_root else None


def _inverse_square_of(factor: ir.Value) -> ir.Value | None:
    node = private_producer(factor, "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    if node.op_type == "Pow":
        return required(node) if scalar(required(node, 1)) == -0.5 else None
    is_inverse = node.op_type == "Reciprocal" or scalar(required(node)) == 1
    return _square_of(required(node, len(node.inputs) - 1)) if is_inverse else None


def _is_square(square: ir.Value, value: ir.Value) -> bool:
    node = private_producer(square, "Pow", "Mul")
    if node is None or required(node) is not value:
        return False
    return scalar(required(node, 1)) == 2 if node.op_type == "Pow" else required(node, 1) is value


def first_reduced_axis(reduce: ir.Node, edit: Editor) -> int | None:
    """Of a mean over the last axes that keeps them."""
    axes, rank = integers(reduce, 1, "axes"), edit.shapes[required(reduce)].rank
    if not axes or not rank or not attribute(reduce, "keepdims", 1):
        return None
    axes = sorted(axis % rank for axis in axes)
    return axes[0] if axes == list(range(axes[0], rank)) else None


def _before_centring(value: ir.Value, axis: int, edit: Editor) -> ir.Value | None:
    subtract = producer(value, "Sub")
    mean = subtract and producer(required(subtract, 1), "ReduceMean")
    if subtract is None or mean is None or required(mean) is not required(subtract):
        return None
    return required(subtract) if first_reduced_axis(mean, edit) == axis else None
