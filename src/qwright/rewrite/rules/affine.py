"""Scales and shifts that a layer's own weight and bias can do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import DQ, attribute, is_read, operand, producer, required
from qwright.graph.weights import deferred
from qwright.kernels.formats import FLOAT64, Array
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import either_order, feeder, is_shared_weight
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.shapes.dim import equal

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "LayerNormalization", "RMSNormalization")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)


@dataclass(frozen=True)
class _Channels:
    """Where a layer's output has its channels."""

    rank: int
    axis: int
    count: int

    def vector(self, value: ir.Value) -> Array | None:
        """A constant that varies along the channels at most, with one number for each."""
        tensor = constant_tensor(value)
        if tensor is None or len(tensor.shape) > self.rank:
            return None
        shape = (1,) * (self.rank - len(tensor.shape)) + tuple(tensor.shape.numpy())
        if tensor.size != shape[self.axis] or tensor.size not in (1, self.count):
            return None
        return np.broadcast_to(tensor.numpy().astype(FLOAT64).ravel(), self.count)


def _channels(layer: ir.Node, edit: Editor) -> _Channels | None:
    output = edit.shapes[layer.outputs[0]]
    if output.shape is None or output.dtype not in _FLOATS or any(map(is_read, layer.outputs[1:])):
        return None
    rank = len(output.shape)
    axis = rank - 1 if layer.op_type == "Gemm" else 1  # from opset 29 on, a Gemm has any rank
    if layer.op_type.endswith("Normalization"):
        axis = rank - 1
        if edit.shapes.shape(required(layer, 1)) != (output.shape[-1],):
            return None
    count = output.shape[axis]
    return _Channels(rank, axis, count) if isinstance(count, int) and count else None


@rule("BatchNormalization", Fidelity.ROUNDING)
def fold_batch_norm(node: ir.Node, edit: Editor) -> Outcome:
    """BatchNormalization goes into the weight and bias of a Conv, ConvTranspose or Gemm."""
    layer = feeder(node, "Conv", "ConvTranspose", "Gemm")
    channels = _channels(layer, edit) if layer else None
    if layer is None or channels is None or channels.axis != 1:
        return None
    if attribute(node, "training_mode") or any(value.name for value in node.outputs[1:]):
        return Declined("it is in training mode")
    arrays = [a.astype(FLOAT64) for value in node.inputs[1:] if (a := constant(value)) is not None]
    if [array.shape for array in arrays] != [(channels.count,)] * 4:
        return Declined("its statistics are not constant")
    gain, bias, mean, variance = arrays
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return _absorb(node, layer, scale, bias - mean * scale, edit)


@rule(("Mul", "Div", "Add", "Sub"), Fidelity.ROUNDING)
def fold_scale_or_shift(node: ir.Node, edit: Editor) -> Outcome:
    """A constant Mul or Add goes into a Conv, ConvTranspose, Gemm or layer normalization."""
    for index in (0, 1) if node.op_type in ("Mul", "Add") else (0,):
        layer = feeder(node, *_LAYERS, index=index)
        channels = _channels(layer, edit) if layer else None
        vector = channels.vector(required(node, 1 - index)) if channels else None
        if layer is None or vector is None:
            continue
        with np.errstate(all="ignore"):
            if node.op_type in ("Mul", "Div"):
                return _absorb(
                    node, layer, vector if node.op_type == "Mul" else 1 / vector, None, edit
                )
            if layer.op_type != "RMSNormalization":
                return _absorb(
                    node, layer, None, vector if node.op_type == "Add" else -vector, edit
                )
    return None


def _absorb(
    node: ir.Node, layer: ir.Node, scale: Array | None, shift: Array | None, edit: Editor
) -> Outcome:
    """Make `layer` compute `layer * scale + shift`, in place of `node`."""
    weight, old_bias = required(layer, 1), operand(layer, 2)
    tensor, bias = constant_tensor(weight), constant(old_bias)
    if producer(weight, DQ) is not None:
        return Declined("the weight is quantized")
    if tensor is None or (old_bias is not None and bias is None):
        return Declined("the weight or the bias is not constant")
    if (scale is not None and is_shared_weight(weight)) or (
        old_bias and is_shared_weight(old_bias)
    ):
        return Declined("the weight or the bias is shared, so the file would grow")
    if bias is not None and bias.size > 1 and bias.shape[-1] == 1:
        return Declined("the bias is a column, so the file would grow")
    dtype = tensor.dtype.numpy()
    if bias is not None:
        kept = (
            bias.astype(FLOAT64) * attribute(layer, "beta", 1.0) * (1 if scale is None else scale)
        )
        shift = kept if shift is None else kept + shift
    bias = None if shift is None else shift.astype(dtype)
    spread = 1.0 if scale is None else _along_weight(layer, scale, tensor.shape.numpy())

    def scaled() -> Array:
        result = np.empty(tensor.shape.numpy(), dtype)
        np.multiply(tensor.numpy(), spread, out=result, dtype=FLOAT64)
        return result

    if not all(np.isfinite(array).all() for array in (bias, scale) if array is not None):
        return Declined(f"the new weight or bias is not finite in {dtype}")
    if scale is not None and _may_leave_range(scale, tensor.dtype):
        exact = np.multiply(tensor.numpy(), spread, dtype=FLOAT64)
        error = np.linalg.norm(exact.astype(dtype) - exact)
        if not error <= np.finfo(dtype).eps * np.linalg.norm(exact):
            return Declined(f"the new weight would overflow or underflow {dtype}")
    if scale is not None:
        weight = edit.constant(
            layer, deferred(scaled, tensor.dtype, tensor.shape.numpy()), f"{weight.name}_scaled"
        )
    inputs = [required(layer), weight]
    if bias is not None:
        inputs.append(edit.constant(layer, bias, f"{node.outputs[0].name}_bias"))
    edit.replace(node.outputs[0], edit.copy(layer, layer, inputs, beta=None).outputs[0])
    return None


def _may_leave_range(scale: Array, dtype: ir.DataType) -> bool:
    """Only float16 is too narrow for a factor of a sane size, so other weights stay unread."""
    return dtype == ir.DataType.FLOAT16 or not 1e-12 < np.abs(scale).max() < 1e12


def _along_weight(layer: ir.Node, scale: Array, shape: Sequence[int]) -> Array:
    """One number for each output channel, shaped to broadcast against the weight."""
    if layer.op_type == "ConvTranspose":  # [inputs, outputs of one group, ...]
        groups = attribute(layer, "group", 1)
        by_input = np.repeat(scale.reshape(groups, -1), shape[0] // groups, axis=0)
        return by_input.reshape(tuple(shape[:2]) + (1,) * (len(shape) - 2))
    if layer.op_type == "Gemm" and not attribute(layer, "transB"):
        return scale
    return scale.reshape((-1,) + (1,) * (len(shape) - 1))


@rule("Add", Fidelity.ROUNDING)
def fuse_gemm(node: ir.Node, edit: Editor) -> Outcome:
    """MatMul -> Add becomes Gemm, for matrices."""
    for index, (product, bias) in enumerate(either_order(node)):
        matmul = feeder(node, "MatMul", index=index)
        if matmul is None or edit.shapes[product].dtype not in _FLOATS:
            continue
        if any(edit.shapes[required(matmul, i)].rank != 2 for i in (0, 1)):
            continue
        if any(producer(value, DQ) for value in matmul.inputs):
            return Declined("the MatMul is quantized, and runtimes match it as it is")
        result, added = edit.shapes.shape(product), edit.shapes.shape(bias)
        if result is None or added is None or len(added) > 2:
            continue
        if all(
            size == 1 or equal(size, full)
            for size, full in zip(added[::-1], result[::-1], strict=False)
        ):
            edit.replace(node.outputs[0], edit.op(node, "Gemm", *matmul.inputs, bias))
            return None
    return None


@rule("Reshape", Fidelity.ROUNDING)
def unflatten_gemm(node: ir.Node, edit: Editor) -> None:
    """A Gemm between Reshapes that join and part its rows, as in GPT-2, becomes MatMul -> Add."""
    gemm = feeder(node, "Gemm")
    first = gemm and feeder(gemm, "Reshape")
    if gemm is None or first is None or any(producer(value, DQ) for value in gemm.inputs):
        return
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    if any(attribute(gemm, name, value) != value for name, value in plain.items()):
        return
    rows, weight, bias = required(first), required(gemm, 1), operand(gemm, 2)
    source, matrix = edit.shapes.shape(rows), edit.shapes.shape(weight)
    if not source or not matrix or len(source) < 3 or source[-1] != matrix[0]:
        return
    if producer(rows, DQ) or (bias is not None and edit.shapes[bias].rank not in (0, 1)):
        return
    wanted, target = (*source[:-1], matrix[1]), operand(node, 1)
    asked = None if target is None else edit.shapes[target].values
    if wanted in (edit.shapes.shape(node.outputs[0]), None if asked is None else tuple(asked)):
        product = edit.op(node, "MatMul", rows, weight)
        edit.replace(node.outputs[0], edit.op(node, "Add", product, bias) if bias else product)
