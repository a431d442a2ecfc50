"""Even out the channels of a layer's input, so that a few loud ones do not set its whole range."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import operand, producer, required
from qwright.kernels.formats import FLOAT32, Array

_WORTH_A_MUL = 2.0  # how much louder than the typical channel the loudest must be
_SPREAD = 3.0  # standard deviations of a normalized value
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def smoothing_factors(value: ir.Value, channels: int) -> Array | None:
    """What to divide each channel of `value` by, and to multiply its row of the weight by.

    There is no data, but where `value` comes from a normalization, its gain and bias say how loud
    each channel is.
    """
    affine = _gain_and_bias(value, channels)
    if affine is None:
        return None
    loudness = _SPREAD * np.abs(affine[0]) + np.abs(affine[1])
    typical = np.median(loudness)
    if not 0 < _WORTH_A_MUL * typical < loudness.max() < np.inf:
        return None
    factors: Array = np.maximum(loudness / typical, 1).astype(FLOAT32)
    return factors


def _gain_and_bias(value: ir.Value, channels: int) -> tuple[Array, Array | float] | None:
    def vector(candidate: ir.Value | None) -> Array | None:
        tensor = constant_tensor(candidate)
        if tensor is None or tensor.shape.numpy()[-1:] != (channels,) or tensor.size != channels:
            return None
        return tensor.numpy().astype(FLOAT32).ravel()

    def split(node: ir.Node | None) -> tuple[Array, ir.Value] | None:
        for index in (0, 1) if node else ():
            if node and (found := vector(operand(node, index))) is not None:
                return found, required(node, 1 - index)
        return None

    if (norm := producer(value, *_NORMS)) is not None and value is norm.outputs[0]:
        gain, bias = vector(operand(norm, 1)), vector(operand(norm, 2))
        return None if gain is None else (gain, 0.0 if bias is None else bias)
    # Before opset 17, exporters spell a normalization out, and end it with these two.
    shift, scaled = split(producer(value, "Add")) or (0.0, value)
    product = split(producer(scaled, "Mul"))
    return (product[0], shift) if product and producer(product[1], "Div", "Mul", "Cast") else None
