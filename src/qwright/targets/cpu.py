"""Any runtime that follows the standard, and ONNX Runtime on a CPU."""

from qwright.targets.costs import Kernel
from qwright.targets.rows import (
    OPTIMIZE,
    OUTPUT,
    REQUANTIZE,
    Effect,
    Limit,
    Row,
    codes,
    constant,
    matches,
    rows,
    shared,
    when,
)
from qwright.targets.target import Target
from qwright.targets.x86 import WITH_VNNI, WITHOUT_VNNI

_KERNELS = {
    ("MatMul", Kernel.DYNAMIC_INT8),
    ("MatMul", Kernel.STATIC_INT8),
    ("Conv", Kernel.STATIC_INT8),
    ("Gather", Kernel.INT8_TABLE),
    ("MatMul", Kernel.BLOCKED),
    ("Gather", Kernel.BLOCKED_TABLE),
}

_UNIT = matches("unit").among(True)
_UNFUSED = [
    # On x86 the runtime moves int8 codes to uint8, but only those that have one reader.
    *(
        Limit(
            "int8 activations that several nodes read keep it from an integer kernel on x86",
            when(_UNIT, codes(i).among("int8"), constant(i).among(False), shared(i).among(True)),
            Effect.SLOW,
            OPTIMIZE,
        )
        for i in (0, 1, OUTPUT)
    ),
    Limit(
        "it has no kernel for 16-bit codes, and runs in float",
        when(_UNIT, codes(0).among("uint16", "int16")),
        Effect.SLOW,
        REQUANTIZE,
    ),
]
_DYNAMIC_CONV = Limit("it is slower than a float Conv", when(), Effect.SLOW, REQUANTIZE)


def _misscaled_bias(effect: Effect) -> Limit:
    reason = "its bias's scale is not the input's times the weight's, as an integer kernel needs"
    return Limit(reason, when(matches("misscaled bias").among(True)), effect, REQUANTIZE)


def _kernels(operators: str, types: str, *limits: Limit, fused: bool = True) -> dict[str, Row]:
    """The runtime computes float16 in float32. With any type not listed, it does not load."""
    return rows(
        operators,
        f"float32 float16 {types}",
        *limits,
        *(_UNFUSED if fused else ()),
        codes="uint8 int8" if fused else "",
        typed_by=OUTPUT,
        refusal=Effect.FAILS,
    )


_INTEGERS = "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_OPERATORS = {
    **_kernels("Conv", "", _misscaled_bias(Effect.RISKY)),
    **_kernels("Gemm", "float64", _misscaled_bias(Effect.WRONG)),
    **_kernels("MatMul", "float64 int32 int64 uint32 uint64"),
    **_kernels("Add Mul", f"float64 {_INTEGERS}"),
    **_kernels("AveragePool GlobalAveragePool LeakyRelu", ""),
    **_kernels("Sigmoid Softmax", "float64"),
    **_kernels("Sub Div", f"float64 {_INTEGERS}", fused=False),
    **_kernels("Where", "float64 int8 int32 int64 uint8 uint32 string", fused=False),
    **_kernels("MaxPool", "float64 int8 uint8", fused=False),
    **_kernels("Relu", "float64 int8 int32", fused=False),
    **_kernels("Tanh Sqrt Exp", "float64", fused=False),
    **_kernels("ConvTranspose PRelu Erf", "", fused=False),
    **rows("ConvInteger", "uint8 int8", _DYNAMIC_CONV, refusal=Effect.FAILS),
}

ONNX = Target(
    "onnx",
    "onnx 1.24",
    _KERNELS,
    (WITHOUT_VNNI, WITH_VNNI),
    weight_pair_limit=128,
    halves=("fp16", "bf16"),
    limits=(_misscaled_bias(Effect.RISKY),),
)

CPU = Target(
    "cpu",
    "onnxruntime 1.32",
    _KERNELS | {("Attention", Kernel.DYNAMIC_INT8), ("LSTM", Kernel.DYNAMIC_INT8)},
    (WITHOUT_VNNI, WITH_VNNI),
    trusts_costs=True,
    wants_unsigned_activations=True,
    wants_node_units=True,
    weight_pair_limit=128,
    has_block_kernels=True,
    has_fast_2_bit_kernel=True,
    has_attention_kernel=True,
    runs_any_shape=True,
    worth_an_opset=("fuse-layer-norm", "skip-padding", "skip-hidden-keys"),
    operators=_OPERATORS,
    newest_opset=28,
)
