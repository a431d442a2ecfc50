"""The integer operators, and how each lays out the node unit that it stands for."""

from dataclasses import dataclass

from qwright.graph.operators import MICROSOFT


@dataclass(frozen=True)
class QOperator:
    """`slots` gives its inputs in order: `0` is the float operator's first input as codes, scale
    and zero point, `out` the output's scale and zero point, `bias` int32 codes alone, and `*` all
    the inputs.
    """

    name: str
    domain: str
    float_operator: str
    slots: tuple[str, ...]
    attributes: tuple[str, ...] = ()  # those that the two operators share


_WINDOW = ("auto_pad", "kernel_shape", "pads", "strides")

QOPERATORS = (
    QOperator(
        "QLinearConv", "", "Conv", ("0", "1", "out", "bias"), (*_WINDOW, "dilations", "group")
    ),
    QOperator("QLinearMatMul", "", "MatMul", ("0", "1", "out")),
    QOperator("QGemm", MICROSOFT, "Gemm", ("0", "1", "bias", "out"), ("alpha", "transA", "transB")),
    QOperator("QLinearAdd", MICROSOFT, "Add", ("0", "1", "out")),
    QOperator("QLinearMul", MICROSOFT, "Mul", ("0", "1", "out")),
    QOperator("QLinearSigmoid", MICROSOFT, "Sigmoid", ("0", "out")),
    QOperator("QLinearLeakyRelu", MICROSOFT, "LeakyRelu", ("0", "out"), ("alpha",)),
    QOperator("QLinearSoftmax", MICROSOFT, "Softmax", ("0", "out"), ("axis",)),
    QOperator("QLinearGlobalAveragePool", MICROSOFT, "GlobalAveragePool", ("0", "out")),
    QOperator(
        "QLinearAveragePool",
        MICROSOFT,
        "AveragePool",
        ("0", "out"),
        (*_WINDOW, "ceil_mode", "count_include_pad"),
    ),
    QOperator("QLinearConcat", MICROSOFT, "Concat", ("out", "*"), ("axis",)),
)
BY_FLOAT_OPERATOR = {form.float_operator: form for form in QOPERATORS}
BY_NAME = {f"{form.domain}.{form.name}".lstrip("."): form for form in QOPERATORS}
