"""What a plain `import 'onnxruntime-web'` lacks on WebGPU, as of 1.31.

That import has the older back end, JSEP. `onnxruntime-web/webgpu` has the provider that the
`webgpu` target describes. Only what differs between the two is listed here.
"""

from collections.abc import Iterator

import onnx_ir as ir

from qwright.graph.operators import MICROSOFT, attribute, operand, operator
from qwright.shapes import Shapes

# From this opset on, JSEP leaves an operator to the CPU, and the provider does not.
_LEFT_TO_THE_CPU = {
    name: opset
    for opset, names in {
        1: "And GRU LSTM LpNormalization Max Min PRelu RMSNormalization RotaryEmbedding"
        f" ScatterElements Softplus TopK Trilu {MICROSOFT}.BiasGelu",
        22: "AveragePool Conv InstanceNormalization",
        23: "BatchNormalization Cast DepthToSpace DequantizeLinear Pad Reshape Squeeze Transpose"
        " Unsqueeze",
    }.items()
    for name in names.split()
}
_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_ATTENTIONS = (f"{MICROSOFT}.Attention", f"{MICROSOFT}.MultiHeadAttention")


def leaves_to_the_cpu(node: ir.Node, opset: int, shapes: Shapes) -> bool:
    if operator(node) == f"{MICROSOFT}.GatherBlockQuantized":
        return _dtype(node, 0, shapes) == ir.DataType.UINT8
    return opset >= _LEFT_TO_THE_CPU.get(operator(node), opset + 1)


def faults(node: ir.Node, shapes: Shapes) -> Iterator[str]:
    """Yield what makes JSEP fail on the node, or give wrong values."""
    name = operator(node)
    if name == f"{MICROSOFT}.MatMulNBits":
        yield from _of_blocks(node, shapes)
    elif name in _ATTENTIONS:
        yield from _set_among(node, "unidirectional")
        if attribute(node, "scale"):
            yield "a scale"
        if node.op_type == "Attention" and operand(node, 3):
            yield "a mask"
    elif name == f"{MICROSOFT}.GroupQueryAttention":
        yield from _set_among(node, "rotary_interleaved", "smooth_softmax")
        if attribute(node, "local_window_size", -1) != -1:
            yield "local_window_size"
    elif name in (*_POOLS, "Conv", "ConvTranspose"):
        yield from _set_among(node, "ceil_mode")
        if len(_sizes(node, 0, shapes)) > 4:
            yield "three spatial axes"
    elif name == "Pow" and _dtype(node, 1, shapes) == ir.DataType.INT64:
        yield "an int64 exponent"


def _of_blocks(node: ir.Node, shapes: Shapes) -> Iterator[str]:
    size = attribute(node, "block_size", 32)
    if (bits := attribute(node, "bits", 4)) not in (2, 4):
        yield f"{bits} bits"
    elif size > 32:
        yield "blocks of over 32"
    elif size and attribute(node, "K", 0) % size:
        yield "a last block that is not full"
    elif any(node.inputs[4:]):
        yield "a bias or g_idx"
    elif operand(node, 3) and _dtype(node, 3, shapes) != ir.DataType.UINT8:
        yield "float zero points"
    elif not _fills_words(_sizes(node, 3, shapes)):
        yield "zero points that do not fill 32-bit words"


def _fills_words(sizes: tuple[object, ...]) -> bool:
    """Whether JSEP can view bytes of this shape as words, which it tries from the last axis."""
    missing = 4
    for size in reversed(sizes):
        if not isinstance(size, int) or size % missing == 0:
            return True
        if missing % size:
            return False
        missing //= size
    return True


def _set_among(node: ir.Node, *flags: str) -> Iterator[str]:
    return (flag for flag in flags if attribute(node, flag) == 1)


def _dtype(node: ir.Node, index: int, shapes: Shapes) -> ir.DataType | None:
    value = operand(node, index)
    return None if value is None else shapes[value].dtype


def _sizes(node: ir.Node, index: int, shapes: Shapes) -> tuple[object, ...]:
    value = operand(node, index)
    return () if value is None else shapes[value].shape or ()
