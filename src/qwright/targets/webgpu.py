"""ONNX Runtime's WebGPU provider, in a browser or native."""

from qwright.targets.costs import Kernel
from qwright.targets.rows import (
    OUTPUT,
    Condition,
    Effect,
    Limit,
    Row,
    attribute,
    dtype,
    rank,
    rows,
    when,
)
from qwright.targets.target import Target

_FLOATS = "float32 float16"
_NUMBERS = f"{_FLOATS} int32 uint32"
_BYTES_TOO = f"{_NUMBERS} bool uint8"


def _contrib(operators: str) -> str:
    return " ".join(f"com.microsoft.{name}" for name in operators.split())


def _stops(reason: str, *conditions: Condition) -> Limit:
    """The provider takes such a node, and finds out too late."""
    return Limit(f"{reason}, so the first run fails", conditions, Effect.FAILS)


_GROUPS_IN_3D = _stops("it has groups in 3-D", rank(0).above(4), attribute("group", 1).above(1))
_TRANSPOSED_3D = _stops(
    "it has more than two spatial axes, which releases before 0.5 lack", rank(0).above(4)
)
_COLUMN_MAJOR = _stops("its storage_order is 1", attribute("storage_order", 0).among(1))
_ANTIALIAS = _stops("it uses antialias", attribute("antialias", 0).among(1))
_PADDING_MASK = _stops("it has a key_padding_mask", rank(4).above(0))
_MASK_INDEX = Limit("it has a mask_index", when(rank(3).above(0)))
_EXPONENT = Limit("its exponent's type has no kernel", when(dtype(1).outside(*_NUMBERS.split())))
_CAST_TO = Limit(
    "it casts to a type that has no kernel",
    when(dtype(OUTPUT).outside(*_BYTES_TOO.split(), "int64")),
)

_OPERATORS: dict[str, Row] = {
    **rows("Abs Neg Ceil Floor Reciprocal Sqrt Exp Log Erf", _FLOATS),
    **rows("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh", _FLOATS),
    **rows("Relu LeakyRelu PRelu ThresholdedRelu Elu Gelu Softplus Softmax", _FLOATS),
    **rows("Sigmoid HardSigmoid HardSwish", _FLOATS),
    **rows("MatMul Einsum DFT RotaryEmbedding", _FLOATS),
    **rows("Conv", _FLOATS, _GROUPS_IN_3D),
    **rows("ConvTranspose", _FLOATS, _TRANSPOSED_3D),
    **rows("MaxPool", _FLOATS, _COLUMN_MAJOR),
    **rows("AveragePool GlobalAveragePool GlobalMaxPool", _FLOATS),
    **rows("BatchNormalization InstanceNormalization LpNormalization", _FLOATS),
    **rows("LayerNormalization RMSNormalization SimplifiedLayerNormalization", _FLOATS),
    **rows("Slice GatherElements DepthToSpace TopK", _FLOATS),
    **rows("LSTM GRU", "float32"),
    **rows("Pow", f"{_FLOATS} int32", _EXPONENT),
    **rows("Add Sub Mul Div Max Min Clip Gemm CumSum", _NUMBERS),
    **rows("Equal Greater GreaterOrEqual Less LessOrEqual ArgMax ArgMin", _NUMBERS),
    **rows("ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceSumSquare", _NUMBERS),
    **rows("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp", _NUMBERS),
    **rows("Identity Shape Squeeze Transpose Concat Split Tile Pad Trilu", _NUMBERS),
    **rows("Resize", _NUMBERS, _ANTIALIAS),
    **rows("GatherND ScatterND ScatterElements", _NUMBERS),
    **rows("Flatten Unsqueeze", f"{_NUMBERS} bool"),
    **rows("Where", f"{_NUMBERS} bool", typed_by=1),
    **rows("Reshape Expand Gather", _BYTES_TOO),
    **rows("Cast", _BYTES_TOO, _CAST_TO),
    **rows("And Not If", "bool"),
    **rows("Range", "float32 int32"),
    **rows("DequantizeLinear", "int8 uint8 int4 uint4 int32"),
    **rows(_contrib("GatherBlockQuantized"), "uint8 int4 uint4"),
    **rows(_contrib("MatMulNBits FusedConv BiasAdd"), _FLOATS),
    **rows(_contrib("Gelu FastGelu QuickGelu BiasGelu BiasSplitGelu"), _FLOATS),
    **rows(_contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"), _FLOATS),
    **rows(_contrib("Attention"), _FLOATS, _MASK_INDEX),
    **rows(_contrib("MultiHeadAttention"), _FLOATS, _PADDING_MASK),
    **rows(_contrib("GroupQueryAttention RotaryEmbedding"), _FLOATS),
}


class BrowserTarget(Target):
    """One that onnxruntime-web runs, whose plain import has the limits in `jsep`."""


WEBGPU = BrowserTarget(
    "webgpu",
    "onnxruntime-ep-webgpu 0.4",
    # It has no costs, since a software adapter's times mean nothing.
    {
        ("MatMul", Kernel.BLOCKED),
        ("Gather", Kernel.BLOCKED_TABLE),
    },
    has_block_kernels=True,
    accuracy_level=0,
    operators=_OPERATORS,
    partitions=True,
    largest_file=2 << 30,
    largest_buffer=128 << 20,  # what every adapter must let a shader bind
    longest_half_sum=256,  # at which a product still has about 52 dB
    quantizes_only_weights=True,
    # The runtime would fuse a spelled-out norm with the Casts around it, into a mix of types that
    # has no shader.
    worth_an_opset=("fuse-layer-norm", "fuse-rms-norm"),
    wants_whole_zero_point_bytes=True,
)
