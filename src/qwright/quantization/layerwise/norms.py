"""Find the normalization before a layer, which shows its outlier channels without any data."""

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import operand, producer, required
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.algorithms.smoothquant import factors_after_norm

_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def smoothing_after_norm(value: ir.Value, channels: int) -> Array | None:
    """Return SmoothQuant's factors for a tensor, if a normalization gives it and they pay."""
    affine = _gain_and_bias(value, channels)
    return None if affine is None else factors_after_norm(*affine)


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
