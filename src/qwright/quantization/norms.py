"""Find the normalization before a layer, which shows its outlier channels without any data."""

from typing import TypeAlias

import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import MICROSOFT, operand, operator, producer, required
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.algorithms.smoothquant import factors_after_norm

_SKIP = f"{MICROSOFT}.Skip"
_NORMS = {  # the inputs that hold the gain, and then any bias
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    f"{_SKIP}LayerNormalization": (2, 3),
    f"{_SKIP}SimplifiedLayerNormalization": (2,),
}

Place: TypeAlias = tuple[ir.Node, int]


def smoothing_after_norm(value: ir.Value, channels: int) -> Array | None:
    """Return SmoothQuant's factors for a tensor, if a normalization gives it and they pay."""
    places = affine_inputs(value, channels)
    arrays = (constant(node.inputs[slot]) for node, slot in places)
    vectors = [array.astype(FLOAT32).ravel() for array in arrays if array is not None]
    return factors_after_norm(vectors[0], sum(vectors[1:], 0.0)) if vectors else None


def affine_inputs(value: ir.Value, channels: int) -> list[Place]:
    """Return where the normalization that gives a tensor reads its gain, and then any bias."""

    def is_vector(candidate: ir.Value | None) -> bool:
        tensor = constant_tensor(candidate)
        return tensor is not None and tensor.shape.numpy()[-1:] == (tensor.size,) == (channels,)

    def split(node: ir.Node | None) -> tuple[list[Place], ir.Value] | None:
        for index in (0, 1) if node else ():
            if node and is_vector(operand(node, index)):
                return [(node, index)], required(node, 1 - index)
        return None

    if (norm := producer(value, *_NORMS)) is not None and value is norm.outputs[0]:
        slots = [slot for slot in _NORMS[operator(norm)] if operand(norm, slot) is not None]
        are_vectors = all(is_vector(operand(norm, slot)) for slot in slots)
        return [(norm, slot) for slot in slots] if are_vectors else []
    # Before opset 17, exporters spell a normalization out, and end it with these two.
    bias, scaled = split(producer(value, "Add")) or ([], value)
    product = split(producer(scaled, "Mul"))
    return product[0] + bias if product and producer(product[1], "Div", "Mul", "Cast") else []
