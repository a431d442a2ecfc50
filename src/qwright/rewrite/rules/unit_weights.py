"""Quantize the weight and bias that a node unit left in float."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import DQ, attribute, operand, producer, required
from qwright.graph.qdq import arithmetic_type
from qwright.graph.units import NodeUnit, weight_channel_axis
from qwright.kernels import value_range
from qwright.kernels.formats import FLOAT32, FLOAT64, FORMATS, REAL, Array, Float
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import NOT_CONSTANT, add_quantizer
from qwright.rewrite.rule import Declined, Outcome, rule, runs_only_units

HIGHEST_WEIGHT = 127
_HIGHEST_BIAS = 2**30  # the other half of int32 is room for the sum of products


@rule(("Conv", "ConvTranspose", "Gemm"), Fidelity.LOSSY, needed_by=runs_only_units)
def quantize_weight_bias(node: ir.Node, edit: Editor) -> Outcome:
    """Between DQ and Q, through any Relu and Clip, a float weight becomes int8, a bias int32."""
    unit = NodeUnit.around(node)
    weight, bias = constant(required(node, 1)), constant(operand(node, 2))
    if unit.inputs[0] is None or (weight is None and bias is None):
        return None
    if unit.output is None:
        return Declined("its output does not reach a Q through Relu and Clip alone")
    activation = edit.params(unit.inputs[0])
    if activation is None:
        return NOT_CONSTANT
    if activation.axis is not None or not activation.scale > 0:
        return Declined("the input's scale is not one positive number")
    if any(
        a is not None and (a.dtype not in REAL or not np.isfinite(a).all()) for a in (weight, bias)
    ):
        return Declined("the weight or the bias is not finite")
    # Integer kernels add the bias to the plain sum of products, so alpha and beta must be 1.
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    real_bias = None if bias is None else bias.astype(FLOAT64) * beta
    if weight is not None:
        real_weight = weight.astype(FLOAT32) * FLOAT32.type(alpha)
        grid = _weight_grid(node, real_weight, weight.dtype, real_bias, activation, edit)
    else:
        grid = _existing_grid(node, alpha, edit)
    if isinstance(grid, Declined):
        return grid
    stored_bias = None if real_bias is None else quantized_bias(node, real_bias, activation, grid)
    if weight is None and isinstance(stored_bias, Declined):
        return stored_bias

    inputs, plain = list(node.inputs), {"alpha": None}
    if weight is not None:
        codes = edit.constant(
            node, grid.quantize(real_weight, precision=FLOAT32), f"{required(node, 1).name}_int8"
        )
        inputs[1] = add_quantizer(node, DQ, codes, grid, edit)
    elif alpha != 1:
        inputs[1] = add_quantizer(node, DQ, required(unit.inputs[1] or node), grid, edit)
    if isinstance(stored_bias, tuple):
        codes = edit.constant(node, stored_bias[0], f"{required(node, 2).name}_int32")
        inputs[2], plain["beta"] = add_quantizer(node, DQ, codes, stored_bias[1], edit), None
    edit.replace(node.outputs[0], edit.copy(node, node, inputs, **plain).outputs[0])
    return None


def _weight_grid(
    node: ir.Node,
    weight: Array,
    dtype: np.dtype[np.generic],
    bias: Array | None,
    activation: QuantParams,
    edit: Editor,
) -> QuantParams | Declined:
    """Symmetric and per channel, and coarse enough that the bias fits int32."""
    axis = weight_channel_axis(node) if edit.opset >= 13 else None
    found = value_range(weight, axis=axis)
    scale = np.maximum(found.high, -found.low).astype(FLOAT64) / HIGHEST_WEIGHT
    scale = np.where(scale > 0, scale, scale.max() or 1)  # any scale suits a channel of zeros
    if bias is not None:
        channels = np.broadcast_to(
            np.abs(bias), (*bias.shape[:-1], max(bias.shape[-1:] + scale.shape, default=1))
        )
        needed = channels.reshape(-1, scale.size).max(axis=0).reshape(scale.shape)
        scale = np.maximum(scale, 1.001 * needed / (float(activation.scale) * _HIGHEST_BIAS))
    form = FORMATS[dtype]
    assert isinstance(form, Float)
    if scale.max() > form.highest:
        return Declined(f"the weight's scale does not fit {dtype}")
    stored = np.asarray(np.maximum(scale, form.smallest_normal)).astype(dtype)
    return QuantParams(stored, np.zeros(stored.shape, np.int8), axis)


def _existing_grid(node: ir.Node, alpha: float, edit: Editor) -> QuantParams | Declined:
    dq = producer(required(node, 1), DQ)
    grid = None if dq is None else edit.params(dq)
    if grid is None:
        return Declined("the weight is neither a constant nor quantized with constant parameters")
    if dq is not None and arithmetic_type(dq, grid) != grid.scale.dtype:
        return Declined("the weight's scale is not of the type that the operator computes in")
    if grid.block_size or grid.axis not in (None, weight_channel_axis(node)):
        return Declined("the weight's scales do not lie along its output channels")
    scale = np.asarray(grid.scale.astype(FLOAT64) * alpha).astype(grid.scale.dtype)
    return QuantParams(scale, grid.zero_point, grid.axis)


def quantized_bias(
    node: ir.Node, bias: Array, activation: QuantParams, weight: QuantParams
) -> tuple[Array, QuantParams] | Declined:
    with np.errstate(all="ignore"):
        scale = np.asarray(activation.scale.astype(weight.scale.dtype) * weight.scale)
        if scale.ndim:
            if node.op_type == "ConvTranspose":  # every group uses the same scales
                scale = np.tile(scale, attribute(node, "group", 1))
            bias = np.broadcast_to(bias, (*bias.shape[:-1], scale.size))
        codes = np.rint(bias / scale.astype(FLOAT64))
    form = FORMATS[scale.dtype]
    if not isinstance(form, Float) or not (np.abs(scale) >= form.smallest_normal).all():
        return Declined(f"input scale times weight scale is too small for {scale.dtype}")
    if not (np.abs(codes) <= _HIGHEST_BIAS).all():
        return Declined("at input scale times weight scale, the bias overflows int32")
    return np.asarray(codes, np.int32), QuantParams(
        scale, np.zeros(scale.shape, np.int32), bias.ndim - 1
    )
