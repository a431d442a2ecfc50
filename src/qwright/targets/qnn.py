"""Qualcomm's NPU (the HTP), through ONNX Runtime's QNN provider."""

from qwright.targets.costs import Scheme
from qwright.targets.rows import rows
from qwright.targets.target import Target

_FLOATS = "float32 float16"
_NUMBERS = f"{_FLOATS} int32 int64"
_CODES = "uint8 int8 uint16 int16"

_OPERATORS = {
    **rows("Conv ConvTranspose MatMul Gemm LayerNormalization", _FLOATS, codes=_CODES),
    **rows("InstanceNormalization BatchNormalization Softmax LogSoftmax", _FLOATS, codes=_CODES),
    **rows("AveragePool MaxPool GlobalAveragePool GlobalMaxPool Resize", _FLOATS, codes=_CODES),
    **rows("Relu Clip LeakyRelu PRelu Elu Sigmoid Tanh HardSwish", _FLOATS, codes=_CODES),
    **rows("HardSigmoid Gelu com.microsoft.Gelu Exp Log Sqrt Abs Neg Pow", _FLOATS, codes=_CODES),
    **rows("Add Sub Mul Div Min Max Sin Cos", _NUMBERS, codes=_CODES),
    **rows("ReduceMean ReduceSum ReduceMax ReduceMin", _NUMBERS, codes=_CODES),
    **rows("Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile", _NUMBERS, codes=_CODES),
    **rows("Concat Split Slice Gather Pad DepthToSpace SpaceToDepth", _NUMBERS, codes=_CODES),
    **rows("Where", _NUMBERS, codes=_CODES, typed_by=1),
}

QNN = Target(
    "qnn",
    "onnxruntime-qnn 2.7",
    # Not measured, since the simulator keeps no time. They only say which schemes it runs.
    {
        **{
            (name, scheme): cost
            for name in ("MatMul", "Gemm", "Conv", "ConvTranspose")
            for scheme, cost in ((Scheme.STATIC_INT8, 0.45), (Scheme.INT8_WEIGHT, 1.0))
        },
        ("Gather", Scheme.INT8_TABLE): 1.0,
    },
    wants_node_units=True,
    operators=_OPERATORS,
    partitions=True,
    needs_fixed_shapes=True,
    quantizes_every_tensor=True,
    max_rank=5,
)
