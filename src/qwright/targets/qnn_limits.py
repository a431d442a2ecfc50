"""What the NPU dislikes in an operator that it otherwise runs."""

from qwright.targets.rows import (
    OPTIMIZE,
    OUTPUT,
    REQUANTIZE,
    Condition,
    Effect,
    Limit,
    attribute,
    axis_from_end,
    codes,
    constant,
    dtype,
    granularity,
    matches,
    rank,
    symmetric,
    values,
    when,
)

_UNIT = matches("unit").among(True)
_NO_UNIT = matches("unit").among(False)
_BYTES, _WORDS = ("uint8", "int8"), ("uint16", "int16")
_INT32 = 2**31


def only(name: str, *allowed: object) -> Limit:
    """An attribute's default must be among those allowed."""
    reason = f"its {name} is not {' or '.join(map(str, allowed))}"
    return Limit(reason, when(attribute(name).outside(*allowed)))


def fixed(noun: str, *indices: int) -> list[Limit]:
    return [Limit(f"a {noun} is computed", when(constant(i).among(False))) for i in indices]


def quantizer(side: int) -> list[Limit]:
    """Of a Q or DQ that is in no node unit."""
    reason = "it has more than one scale, and is in no whole node unit"
    several = Limit(reason, when(granularity(side).outside("tensor")), mend=OPTIMIZE)
    return [several, *fixed("scale or zero point", 1, 2)]


def _in_unit(reason: str, *conditions: Condition, effect: Effect = Effect.FALLS_BACK) -> Limit:
    return Limit(reason, when(_UNIT, *conditions), effect, REQUANTIZE)


def _weights(refusal: Effect) -> list[Limit]:
    return [
        _in_unit("its weight has blocks", granularity(1).among("block")),
        _in_unit(
            "its second input has 16 bits, and its first 8",
            codes(0).among(*_BYTES),
            codes(1).among(*_WORDS),
            effect=refusal,
        ),
        _in_unit(
            "its weight has a scale for each channel, and is not symmetric",
            granularity(1).among("channel"),
            symmetric(1).among(False),
            effect=refusal,
        ),
    ]


FOUR_AXES = Limit("it has five axes", when(rank(0).above(4)), mend=OPTIMIZE)
FOUR_AXES_AS_CODES = Limit("its codes have five axes", when(rank(0).above(4), _UNIT), mend=OPTIMIZE)
FOUR_AXES_IN_FLOAT = Limit("it has five axes", when(rank(0).above(4), _NO_UNIT), mend=OPTIMIZE)
UNDILATED = Limit("it has dilations", when(attribute("dilations").outside(1)))

_SUMMED_AXIS = "its weight's scales lie along the axis that is summed"
_FLOAT_BIAS = when(_UNIT, codes(1).outside("none"), codes(2).among("none"))
_LAYER = [
    Limit(
        "it is no whole node unit, so what the runtime quantizes for it falls back",
        when(matches("half quantized").among(True)),
        mend=OPTIMIZE,
    ),
    Limit(
        "its weight is float, so it runs in float if the runtime's optimizer is off",
        when(_UNIT, codes(1).among("none")),
        Effect.SLOW,
        OPTIMIZE,
    ),
    _in_unit(
        "its bias's scale is not the input's times the weight's, so the provider must convert it",
        matches("misscaled bias").among(True),
        effect=Effect.RISKY,
    ),
]
CONVOLUTION = [
    *_weights(Effect.FAILS),
    *_LAYER,
    _in_unit(_SUMMED_AXIS, granularity(1).among("summed")),
    Limit(
        "a float bias beside a quantized weight gives garbage if the runtime's optimizer is off",
        _FLOAT_BIAS,
        Effect.WRONG,
        OPTIMIZE,
    ),
]
_MATRICES = [
    *_weights(Effect.FALLS_BACK),
    _in_unit(_SUMMED_AXIS, granularity(1).among("summed"), effect=Effect.RISKY),
]
MATMUL = [
    *_MATRICES,
    Limit("only its first input has five axes", when(rank(0).above(4), rank(1).below(5))),
    Limit(
        "its second input is narrowed from 16 bits to 8",
        when(_UNIT, codes(1).among("uint16"), symmetric(1).among(False)),
        Effect.RISKY,
        REQUANTIZE,
    ),
]
GEMM = [
    *_MATRICES,
    *_LAYER,
    only("alpha", 1),
    only("beta", 1),
    Limit("its float bias is left to the runtime to quantize", _FLOAT_BIAS, Effect.RISKY, OPTIMIZE),
    _in_unit(
        "its uint16 weight is not symmetric", codes(1).among("uint16"), symmetric(1).among(False)
    ),
    Limit(
        "it reads codes, and no Q follows it",
        when(codes(0).outside("none"), codes(1).outside("none"), codes(OUTPUT).among("none")),
        mend=OPTIMIZE,
    ),
]

_GAMMAS = {"uint8": ("uint8",), "int8": ("int8",), "uint16": ("uint8", "uint16", "int16")}
LAYER_NORM = [
    Limit("it spans more than the last axis", when(axis_from_end("axis", -1).outside(-1))),
    *(
        Limit(
            f"beside {own} codes, its gamma must be {' or '.join(allowed)}",
            when(_UNIT, codes(0).among(own), codes(1).outside(*allowed)),
            mend=OPTIMIZE,
        )
        for own, allowed in _GAMMAS.items()
    ),
    _in_unit(
        "its uint16 gamma is not symmetric", codes(1).among("uint16"), symmetric(1).among(False)
    ),
]

RESIZE = [
    Limit("it has fewer than four axes", when(rank(0).below(4))),
    only("antialias", 0),
    only(
        "coordinate_transformation_mode",
        *("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"),
    ),
    *fixed("size", 2, 3),
]

CAST = [
    Limit(
        "it casts to a type that the NPU lacks",
        when(dtype(OUTPUT).outside("float32", "float16", "int32", "int64", "bool", "uint8")),
    ),
    Limit(
        "it casts float16 to bool or uint8",
        when(dtype(0).among("float16"), dtype(OUTPUT).among("bool", "uint8")),
    ),
    Limit("it casts to int64", when(dtype(OUTPUT).among("int64"), dtype(0).outside("int32"))),
]

NARROWED = [
    *(
        Limit(
            "a constant is past 32 bits, and is cut",
            when(dtype(0).among("int64"), far),
            Effect.WRONG,
        )
        for index in (0, 1)
        for far in (values(index).above(_INT32 - 1), values(index).below(-_INT32))
    ),
    Limit("int64 arithmetic is cut to 32 bits", when(dtype(0).among("int64")), Effect.RISKY),
]

_NOT_FROM_Q = "it reads codes that come from a node other than a Q"
COMPUTED_CODES = Limit(_NOT_FROM_Q, when(matches("computed codes").among(True)), mend=REQUANTIZE)

EVERY_OPERATOR = (
    Limit(
        "a scale is negative, which the NPU may refuse",
        when(matches("negative scale").among(True)),
        mend=REQUANTIZE,
    ),
    *(
        Limit(
            f"its {noun}'s codes have two scales or zero points, of which the NPU keeps one",
            when(matches(f"{noun} of two grids").among(True)),
            Effect.WRONG,
            mend,
        )
        for noun, mend in (("constant", OPTIMIZE), ("activation", REQUANTIZE))
    ),
    _in_unit(_NOT_FROM_Q, *COMPUTED_CODES.conditions),
    *(
        _in_unit(
            "an input that is no weight has more than one scale",
            granularity(index).among("axis", "block"),
            effect=Effect.FAILS,
        )
        for index in (0, 1)
    ),
)
