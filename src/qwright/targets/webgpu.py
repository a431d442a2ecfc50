"""ONNX Runtime's WebGPU provider, in a browser or native."""

from qwright.targets.costs import Scheme
from qwright.targets.rows import rows
from qwright.targets.target import Target

_FLOATS = "float32 float16"
_NUMBERS = f"{_FLOATS} int32 uint32"

_OPERATORS = {
    **rows("Conv ConvTranspose MatMul Gemm LayerNormalization Softmax", _FLOATS),
    **rows("BatchNormalization InstanceNormalization Resize Pad", _FLOATS),
    **rows("AveragePool MaxPool GlobalAveragePool GlobalMaxPool", _FLOATS),
    **rows("Relu Clip LeakyRelu Sigmoid Tanh Gelu Erf Exp Log Sqrt Abs Neg Sin Cos", _FLOATS),
    **rows("com.microsoft.MatMulNBits com.microsoft.Gelu", _FLOATS),
    **rows("com.microsoft.GatherBlockQuantized", "uint8 int4 uint4"),
    **rows("DequantizeLinear", "int8 uint8 int32"),
    **rows("Add Sub Mul Div Pow Equal Greater GreaterOrEqual Less LessOrEqual", _NUMBERS),
    **rows("ReduceMean ReduceSum ReduceMax ReduceMin", _NUMBERS),
    **rows("Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Shape", _NUMBERS),
    **rows("Concat Split Slice Gather", _NUMBERS),
    **rows("Cast", f"{_NUMBERS} bool"),
    **rows("Where", _NUMBERS, typed_by=1),
}

WEBGPU = Target(
    "webgpu",
    "onnxruntime-ep-webgpu 0.4",
    {
        **{(name, Scheme.BLOCKED): 1.0 for name in ("MatMul", "Gemm")},
        ("Gather", Scheme.BLOCKED_TABLE): 1.0,
    },
    has_block_kernels=True,
    accuracy_level=0,
    operators=_OPERATORS,
    partitions=True,
    largest_file=2 << 30,
    largest_buffer=128 << 20,
)
