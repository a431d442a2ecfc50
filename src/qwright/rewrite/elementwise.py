"""The operators that compute each element from those at the same place in their inputs."""

CORRECTLY_ROUNDED = frozenset(
    [
        "Abs",
        "Add",
        "And",
        "Cast",
        "Ceil",
        "Clip",
        "Div",
        "Equal",
        "Floor",
        "Greater",
        "GreaterOrEqual",
        "IsInf",
        "IsNaN",
        "LeakyRelu",
        "Less",
        "LessOrEqual",
        "Mul",
        "Neg",
        "Not",
        "Or",
        "Relu",
        "Round",
        "Sign",
        "Sub",
        "Xor",
    ]
)
# A runtime's vector and scalar code may differ in the last bit, so an element's place matters.
_APPROXIMATED = frozenset(
    [
        "Celu",
        "Cos",
        "Elu",
        "Erf",
        "Exp",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "Log",
        "Max",
        "Min",
        "Mish",
        "Pow",
        "Reciprocal",
        "Selu",
        "Sigmoid",
        "Sin",
        "Softplus",
        "Softsign",
        "Sqrt",
        "Sum",
        "Tanh",
        "Where",
    ]
)
ELEMENTWISE = CORRECTLY_ROUNDED | _APPROXIMATED
