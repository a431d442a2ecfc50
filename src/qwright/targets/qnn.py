"""Qualcomm's NPU (the HTP), through ONNX Runtime's QNN provider.

An operator or a form that no test has seen on the NPU has no row, and so counts as a fallback.
"""

from qwright.targets.costs import Kernel
from qwright.targets.qnn_limits import (
    CAST,
    COMPUTED_CODES,
    CONVOLUTION,
    EVERY_OPERATOR,
    FOUR_AXES,
    FOUR_AXES_AS_CODES,
    FOUR_AXES_IN_FLOAT,
    GEMM,
    LAYER_NORM,
    MATMUL,
    NARROWED,
    RESIZE,
    UNDILATED,
    fixed,
    only,
    quantizer,
)
from qwright.targets.rows import (
    OPTIMIZE,
    OUTPUT,
    REQUANTIZE,
    Effect,
    Limit,
    Row,
    attribute,
    given,
    granularity,
    matches,
    outputs,
    rank,
    rows,
    when,
)
from qwright.targets.target import Target

_FLOATS = "float32 float16"
_NUMBERS = f"{_FLOATS} int32 int64"
_FLAGS_TOO = f"{_NUMBERS} bool"
_BYTES_TOO = f"{_FLAGS_TOO} uint8"

_UNSIGNED = "uint8 uint16"
_NO_INT16 = f"{_UNSIGNED} int8"
_ALL = f"{_NO_INT16} int16"

# The runtime changes the layout of these before the NPU has seen their types, and cannot go back.
_LATE = Effect.FAILS
_NO_FIFTH_AXIS = Limit("it has five axes", when(rank(0).above(4)), Effect.FAILS, OPTIMIZE)
_OUTSIDE_GELU = Limit(
    "it is no part of a Gelu in float", when(matches("gelu").among(False)), mend=OPTIMIZE
)
_OUTSIDE_PRODUCT = Limit(
    "it is no part of a product with a stored weight",
    when(matches("dynamic product").among(False)),
    mend=REQUANTIZE,
)
_ONE_OUTPUT = Limit("it has a second output", when(outputs().above(1)))
_ONE_INPUT = Limit("it has only one input", when(given(1).among(False)), mend=OPTIMIZE)
_STORED_OUTPUT = Limit("it makes a constant output", when(matches("stored output").among(True)))
_PAD_AXES = Limit("it names its axes", when(given(3).among(True)), mend=OPTIMIZE)
_NO_AXES = Limit(
    "it reduces no axis", when(attribute("noop_with_empty_axes").among(1), given(1).among(False))
)
_TABLE_SCALES = Limit(
    "its table has more than one scale",
    when(matches("unit").among(True), granularity(0).outside("tensor")),
    mend=REQUANTIZE,
)

_ELEMENTWISE = {
    **rows("Relu Sigmoid", _FLOATS, codes=_ALL),
    **rows("Sqrt Tanh Elu Softplus", _FLOATS, FOUR_AXES, codes=_ALL),
    **rows("Gelu com.microsoft.Gelu", _FLOATS, FOUR_AXES_AS_CODES, codes=_ALL),
    **rows("Reciprocal PRelu", _FLOATS, codes=_ALL),
    **rows("Mish com.microsoft.QuickGelu ThresholdedRelu IsNaN", _FLOATS),
    **rows("Sum", _FLOATS, _ONE_INPUT),
    **rows("Selu", _FLOATS, FOUR_AXES),
    **rows("Tan", _FLOATS, _NO_FIFTH_AXIS),
    **rows("Sign", _FLOATS, FOUR_AXES_AS_CODES, _NO_FIFTH_AXIS, codes=_NO_INT16),
    **rows("Ceil Floor Round Log Sin Cos Atan", _FLOATS, FOUR_AXES, codes=_NO_INT16),
    **rows("Asin", "", FOUR_AXES, codes=_NO_INT16),
    **rows("Exp Pow", _FLOATS, codes=_NO_INT16),
    **rows("HardSwish", _FLOATS, FOUR_AXES_AS_CODES, codes=_NO_INT16),
    **rows("HardSigmoid", _FLOATS, FOUR_AXES_IN_FLOAT, codes=_UNSIGNED),
    **rows("LeakyRelu", _FLOATS, codes=_UNSIGNED),
    **rows("Neg", _FLOATS, FOUR_AXES, codes=_UNSIGNED),
    **rows("Erf", _FLOATS, _OUTSIDE_GELU),
    **rows("Abs", _NUMBERS, codes=_NO_INT16),
    **rows("Clip", _NUMBERS, *fixed("bound", 1, 2), codes=_NO_INT16),
    **rows("Add Sub Mul Div", _NUMBERS, *NARROWED, codes=_ALL),
    **rows("Mod", f"{_NUMBERS} uint8", FOUR_AXES, *NARROWED),
    **rows("Max", _NUMBERS, _ONE_INPUT, FOUR_AXES_IN_FLOAT, codes=_ALL),
    **rows("Min", _NUMBERS, _ONE_INPUT, FOUR_AXES_IN_FLOAT, codes=_NO_INT16),
    **rows("Equal Greater GreaterOrEqual Less LessOrEqual", _NUMBERS, codes=_ALL),
    **rows("And Or Xor Not", "bool", FOUR_AXES),
    **rows("Where", _NUMBERS, codes=_ALL, typed_by=1),
    **rows("Cast", _BYTES_TOO, *CAST),
}

_LAYERS = {
    **rows("Conv", _FLOATS, *CONVOLUTION, codes=_ALL),
    **rows("ConvTranspose", _FLOATS, UNDILATED, *CONVOLUTION, codes=_ALL),
    **rows("MatMul", _FLOATS, *MATMUL, codes=_ALL),
    **rows("Gemm", _FLOATS, *GEMM, codes=_ALL),
    **rows(
        "Einsum",
        _FLOATS,
        only("equation", "ij,jk->ik", "bhid,bhjd->bhij"),
        codes="uint8 int8 int16",
    ),
    **rows("DynamicQuantizeLinear", "float32", _OUTSIDE_PRODUCT),
    **rows("MatMulInteger", "uint8", _OUTSIDE_PRODUCT),
    **rows("LayerNormalization", _FLOATS, FOUR_AXES, _ONE_OUTPUT, *LAYER_NORM, codes=_NO_INT16),
    **rows("InstanceNormalization", _FLOATS, FOUR_AXES, codes=_UNSIGNED, refusal=_LATE),
    **rows("GroupNormalization", _FLOATS, FOUR_AXES),
    **rows(
        "BatchNormalization", _FLOATS, FOUR_AXES, *fixed("parameter", 1, 2, 3, 4), codes=_UNSIGNED
    ),
    **rows("LpNormalization", _FLOATS, FOUR_AXES, only("p", 2), codes=_ALL),
    **rows("LRN", _FLOATS, FOUR_AXES, codes="uint8", refusal=_LATE),
    **rows("Softmax", _FLOATS, codes=_ALL),
    **rows("LogSoftmax", _FLOATS, FOUR_AXES, codes=_UNSIGNED),
}

_POOLS_AND_REDUCTIONS = {
    **rows("MaxPool", _FLOATS, FOUR_AXES, UNDILATED, _ONE_OUTPUT, codes=_ALL, refusal=_LATE),
    **rows("GlobalMaxPool", _FLOATS, FOUR_AXES, codes=_ALL),
    **rows("AveragePool GlobalAveragePool", _FLOATS, UNDILATED, codes=_NO_INT16, refusal=_LATE),
    **rows("ReduceMean", _FLOATS, _NO_AXES, codes=_ALL),
    **rows("ReduceL2", _FLOATS, FOUR_AXES, _NO_AXES),
    **rows("ReduceSum ReduceMax", _NUMBERS, _NO_AXES, codes=_ALL),
    **rows("ReduceMin", _NUMBERS, _NO_AXES, codes=_NO_INT16),
    **rows("ArgMax", _NUMBERS, FOUR_AXES, only("select_last_index", 0), codes=_NO_INT16),
    **rows("ArgMin", _FLOATS, FOUR_AXES, only("select_last_index", 0), codes=_NO_INT16),
    **rows("TopK", _NUMBERS, FOUR_AXES, *fixed("K", 1)),
    **rows(
        "CumSum",
        _NUMBERS,
        FOUR_AXES_IN_FLOAT,
        only("exclusive", 0),
        only("reverse", 0),
        *fixed("axis", 1),
        codes=_UNSIGNED,
    ),
}

_MOVES = {
    **rows("Reshape Flatten Squeeze Unsqueeze", _BYTES_TOO, codes=_ALL),
    **rows("Slice", _BYTES_TOO, *fixed("bound", 1, 2, 3, 4), codes=_ALL),
    **rows("Transpose", f"{_FLOATS} int32 bool", codes=_ALL),
    **rows("Concat Split", _FLAGS_TOO, codes=_ALL),
    **rows("Expand Tile", _FLAGS_TOO, *fixed("shape", 1), codes=_NO_INT16),
    **rows("Gather", _FLAGS_TOO, _TABLE_SCALES, codes=_ALL),
    **rows("GatherElements", _FLAGS_TOO, FOUR_AXES, codes=_UNSIGNED),
    **rows("GatherND", f"{_FLOATS} int32"),
    **rows("ScatterND", _FLAGS_TOO, only("reduction", "none", "add")),
    **rows("ScatterElements", f"{_NUMBERS} uint8", only("reduction", "none"), codes=_UNSIGNED),
    **rows(
        "Pad",
        _FLOATS,
        _PAD_AXES,
        only("mode", "constant", "reflect", "edge"),
        *fixed("setting", 1, 2),
        codes=_ALL,
    ),
    **rows("DepthToSpace SpaceToDepth", _FLOATS, codes=_NO_INT16, refusal=_LATE),
    **rows("Resize", _FLOATS, FOUR_AXES, *RESIZE, codes=_ALL, refusal=_LATE),
    **rows(
        "GridSample",
        _FLOATS,
        FOUR_AXES,
        only("mode", "linear", "bilinear", "nearest"),
        codes=_UNSIGNED,
        refusal=_LATE,
    ),
}

_OUTSIDE_UNITS: dict[str, Row] = {
    **rows("QuantizeLinear", _ALL, *quantizer(OUTPUT), typed_by=OUTPUT),
    **rows("DequantizeLinear", f"{_ALL} int4", *quantizer(0), COMPUTED_CODES, _STORED_OUTPUT),
}

QNN = Target(
    "qnn",
    "onnxruntime-qnn 2.7",
    # It has no costs, since the simulator keeps no time.
    {
        ("MatMul", Kernel.STATIC_INT8),
        ("Conv", Kernel.STATIC_INT8),
        ("Gather", Kernel.INT8_TABLE),
    },
    wants_node_units=True,
    operators=_ELEMENTWISE | _LAYERS | _POOLS_AND_REDUCTIONS | _MOVES | _OUTSIDE_UNITS,
    limits=EVERY_OPERATOR,
    partitions=True,
    largest_float=131_008,  # its float16 has no infinity, and so one more exponent
    needs_fixed_shapes=True,
    quantizes_every_tensor=True,
    binds_scale_to_codes=True,
    takes_contrib_quantizers=True,
    max_rank=5,
)
