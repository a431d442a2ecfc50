"""Motifs for the rounding rules. They keep values near 1 in size, so that no error is magnified."""

import math
from dataclasses import dataclass

import numpy as np

from tests.fuzz.builder import F32, motif


@dataclass(frozen=True)
class Layer:
    """A Conv, ConvTranspose, Gemm or MatMul that fits some input."""

    op_type: str
    weight_shape: tuple
    channel_axis: int  # of the weight
    terms: int  # the products in each sum
    shape: tuple
    attributes: dict

    def weight(self, g):
        return g.numbers.standard_normal(self.weight_shape) / math.sqrt(self.terms)

    def apply(self, g, x, weight, bias=None):
        return g.op(self.op_type, x, weight, bias, shape=self.shape, **self.attributes)


def layer_input(g, op_type, dtype=None):
    return g.pick(*((3, 4) if "Conv" in op_type else (2,)), fixed=(1,), dtype=dtype)


def grown(sizes, by):
    return [size + by if isinstance(size, int) else None if by else size for size in sizes]


def layer_for(g, op_type, x):
    batch, inputs, *space = x.shape
    outputs = g.one_of(2, 4, inputs)
    if op_type == "MatMul":
        return Layer(op_type, (inputs, outputs), 1, inputs, (batch, outputs), {})
    if op_type == "Gemm":
        flipped = g.one_of(0, 1)
        options = {"transB": flipped, "alpha": g.one_of(None, 0.5), "beta": g.one_of(None, 2.0)}
        shape = (outputs, inputs) if flipped else (inputs, outputs)
        return Layer(op_type, shape, 1 - flipped, inputs, (batch, outputs), options)
    group, width = 1 if inputs % 2 else g.one_of(1, 2), g.one_of(1, 2, 3)
    kernel, terms = (width,) * len(space), inputs // group * width ** len(space)
    if op_type == "ConvTranspose":
        shape = (batch, outputs, *grown(space, width - 1))
        weight = (inputs, outputs // group, *kernel)
        return Layer(op_type, weight, 1, terms, shape, {"group": group})
    pads = [width // 2] * len(space) + [(width - 1) // 2] * len(space)
    options = g.usually({"pads": pads}, {"auto_pad": "SAME_UPPER"}) | {"group": group}
    weight = (outputs, inputs // group, *kernel)
    return Layer(op_type, weight, 0, terms, (batch, outputs, *space), options)


def float_layer(g, op_type, x):
    layer = layer_for(g, op_type, x)
    bias = g.normal(layer.shape[1:2], x.dtype) if g.chance(0.6) else None
    return layer, g.constant(layer.weight(g), x.dtype), bias


def scaled_or_shifted(g, y, shape):
    op_type = g.one_of("Mul", "Add", "Sub", "Div")
    other = g.constant(g.numbers.uniform(0.5, 1.5, shape) * g.one_of(1, -1), y.dtype)
    return g.op("Div", y, other) if op_type == "Div" else g.commuted(op_type, y, other)


@motif(rounds=True, weight=5)
def layer_then_affine(g):
    op_type = g.one_of("Conv", "ConvTranspose", "Gemm")
    x = layer_input(g, op_type)
    layer, weight, bias = float_layer(g, op_type, x)
    y, channels = layer.apply(g, x, weight, bias), layer.shape[1]
    tied = [layer.apply(g, g.op("Abs", x), weight, bias)] if g.chance(0.15) else []
    for _ in range(g.one_of(1, 2)):
        if g.chance(0.4):
            statistics = [g.normal([channels], x.dtype) for _ in range(3)]
            variance = g.constant(g.numbers.uniform(0.5, 2, channels), x.dtype)
            inputs, epsilon = (y, *statistics, variance), g.one_of(None, 0.1)
            y = g.op("BatchNormalization", *inputs, shape=y.shape, epsilon=epsilon)
        else:
            last = y.shape[-1:] if isinstance(y.shape[-1], int) else ()
            y = scaled_or_shifted(g, y, g.usually((channels,) + (1,) * (y.rank - 2), (), last))
    return [y, *tied]


@motif(rounds=True, weight=2)
def matmul_then_add(g):
    x = g.pick(g.usually(2, 3), fixed=(-1,))
    weight = g.normal((x.shape[-1], 3), x.dtype, 0.5)
    y = g.op("MatMul", x, weight, shape=(*x.shape[:-1], 3))
    return [g.commuted("Add", y, g.normal(g.usually((3,), (), (1, 3), (2, 1, 1, 3)), x.dtype))]


@motif(rounds=True, weight=3)
def pad_then_window(g):
    op_type = g.one_of("Conv", "AveragePool", "MaxPool")
    x = layer_input(g, "Conv")
    x = g.op("Relu", x) if g.chance(0.4) else x
    before, after, space = g.one_of(0, 1), 1, x.rank - 2
    pads = g.integers([0, 0, *[before] * space, 0, 0, *[after] * space])
    fill, mode = g.usually(g.one_of(None, 0.0), 1.0, -1.0), g.usually(None, "edge")
    shape = (*x.shape[:2], *grown(x.shape[2:], before + after))
    y = g.op("Pad", x, pads, fill, shape=shape, mode=mode)
    if op_type == "Conv":
        layer, weight, bias = float_layer(g, op_type, y)
        return [layer.apply(g, y, weight, bias)]
    own = g.usually(0, 1)
    options = {"kernel_shape": [2] * space, "pads": [own] * space + [0] * space}
    if op_type == "AveragePool":
        options["count_include_pad"] = g.one_of(0, 1)
    return [g.op(op_type, y, shape=(*shape[:2], *grown(shape[2:], own - 1)), **options)]


def power(g, x, degree):
    if g.chance(0.5):
        return g.op("Pow", x, float(degree))
    return g.op("Mul", x if degree == 2 else g.op("Mul", x, x), x)


@motif(rounds=True, weight=5)
def normalization(g):
    x = g.pick(2, 3, 4, fixed=(-1,), dtype=F32)
    # A ramp keeps the variance away from 0, where a division would magnify any rounding.
    x = g.op("Add", g.op("Tanh", x), g.constant(3 * np.arange(x.shape[-1]), x.dtype))
    first = g.one_of(x.rank - 1, x.rank - 1, x.rank - 2)
    axes = [g.either_sign(axis, x.rank) for axis in range(first, x.rank)]

    def mean(value):
        return g.with_axes("ReduceMean", value, axes, x.shape[:first] + (1,) * len(axes))

    centred = g.op("Sub", x, mean(x)) if g.chance(0.5) else x
    variance = g.commuted("Add", mean(power(g, centred, 2)), g.one_of(1e-5, 0.1))
    root = g.op("Sqrt", variance) if g.chance(0.7) else g.op("Pow", variance, g.usually(0.5, 0.4))
    if g.chance(0.6):
        y = g.op("Div", centred, root)
    else:
        y = g.commuted("Mul", centred, g.op("Reciprocal", root))
    for _ in range(g.one_of(0, 1, 2)):
        y = scaled_or_shifted(g, y, x.shape[-1:])
    return [y]


def gated(g, x, gate, coefficient):
    a, b, c = g.shuffled([x, gate, coefficient])
    return g.commuted("Mul", g.op("Mul", a, b), c)


@motif(rounds=True, weight=3)
def gelu(g):
    x = g.pick()
    if g.chance(0.5):
        curve = g.op("Erf", g.op("Div", x, g.usually(math.sqrt(2), 1.4)))
    else:
        cubic = g.commuted("Mul", power(g, x, 3), g.usually(0.044715, 0.05))
        inner = g.commuted("Mul", g.commuted("Add", x, cubic), math.sqrt(2 / math.pi))
        curve = g.op("Tanh", inner)
    return [gated(g, x, g.commuted("Add", curve, 1.0), g.usually(0.5, 0.51))]


@motif(rounds=True, weight=2)
def hard_swish(g):
    x = g.pick()
    if g.chance(0.4):
        return [g.commuted("Mul", x, g.op("HardSigmoid", x, alpha=g.usually(1 / 6, None, 0.17)))]
    gate = g.op("Clip", g.commuted("Add", x, 3.0), 0.0, g.usually(6.0, 5.0))
    return [gated(g, x, gate, 1 / 6)]
