"""Motifs for the rules that fit a model to an NPU."""

import math

import numpy as np

from tests.fuzz.builder import F32, motif
from tests.fuzz.lossy_motifs import grid_over, within
from tests.fuzz.qdq_motifs import BYTES, Grid


def fixed_input(g, rank, sizes=(2, 3, 4, 5), leading=()):
    return g.input(F32, [*leading, *(g.one_of(*sizes) for _ in range(rank))])


def rounded(g, x, reach, storage="uint8"):
    grid = grid_over(g, storage, reach)
    return grid.round_trip(g, x), float(grid.scale)


@motif(fits=True, quantizes=True)
def many_axes(g):
    x = fixed_input(g, g.one_of(6, 6, 7), (1, 2, 2, 3))
    for _ in range(2):
        x = rounded(g, x, 4)[0] if g.chance(0.4) else x
        order = g.shuffled(range(x.rank))
        x = g.op("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)
        other = [g.one_of(1, size) for size in x.shape[g.one_of(0, 2) :]]
        x = g.commuted(g.one_of("Add", "Mul"), x, g.normal(other, F32))
    return [x]


@motif(fits=True, quantizes=True)
def half_of_a_unit(g):
    x, grid = fixed_input(g, 2), grid_over(g, g.one_of(*BYTES), 3)
    steps = [grid.quantize, grid.dequantize]
    steps.insert(g.one_of(0, 1, 2), lambda g, v: g.op("Transpose", v, shape=v.shape[::-1]))
    if g.chance(0.5):
        x = g.op("Relu", x) if g.chance(0.5) else g.op("Clip", x, -0.7, 1.3)
    for step in steps:
        x = step(g, x)
    return [g.op("Neg", x)]


@motif(fits=True, rounds=True, opset=21)
def window_with_implied_pads(g):
    x = fixed_input(g, g.one_of(1, 2), (4, 5, 6, 7), leading=(1, 2))
    space, window, stride = x.rank - 2, g.one_of(2, 3), g.one_of(1, 2)
    op_type = g.one_of("Conv", "ConvTranspose", "MaxPool", "AveragePool", "AveragePool")
    weights = [g.normal([2, 2] + [window] * space, F32)] if op_type.startswith("Conv") else []
    options = {"kernel_shape": [window] * space, "strides": [stride] * space}
    if weights or g.chance(0.3):
        options["auto_pad"] = g.one_of("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        options |= {"ceil_mode": 1, "pads": [g.one_of(0, window - 2) for _ in range(2 * space)]}
    if op_type == "AveragePool":
        options["count_include_pad"] = g.one_of(0, 1)
    return [g.op(op_type, x, *weights, shape=(1, 2, *[None] * space), **options)]


@motif(fits=True, opset=19)
def unusual_pad(g):
    x = fixed_input(g, g.one_of(3, 5), (4,))
    mode, axis = g.one_of("wrap", "wrap", "reflect", "edge"), g.one_of(*range(x.rank))
    begin, end = g.one_of(0, 1, 2), g.one_of(-1, 1, 2)
    shape = [size + (begin + end) * (index == axis) for index, size in enumerate(x.shape)]
    axes = g.integers([g.either_sign(axis, x.rank)])
    return [g.op("Pad", x, g.integers([begin, end]), None, axes, shape=shape, mode=mode)]


def stored_vector(g, size, storage):
    grid = Grid(np.array(0.01, F32), np.array(g.one_of(0, 3), storage))
    return grid.dequantize(g, g.constant(g.numbers.integers(0, 100, size), storage))


@motif(fits=True, quantizes=True)
def codes_on_several_grids(g):
    x = fixed_input(g, 2)
    codes = g.constant(g.numbers.integers(0, 100, x.shape[-1]), "uint8")
    for _ in range(3):
        grid = Grid(np.array(g.one_of(0.01, 0.02), F32), np.array(g.one_of(0, 3), "uint8"))
        x = g.op("Add", x, grid.dequantize(g, codes))
    return [x]


@motif(fits=True, quantizes=True, opset=17)
def norm_with_signed_gain(g):
    x = rounded(g, fixed_input(g, 2), 4)[0]
    gain = stored_vector(g, x.shape[-1], g.usually("int8", "uint8"))
    return [g.op("LayerNormalization", x, gain)]


@motif(quantizes=True, bounds=("fuse-quantized-gelu",), opset=20)
def gelu_with_pairs(g):
    x = rounded(g, g.op("Tanh", g.pick(dtype=F32)), 1)[0]
    curve, step = rounded(g, g.op("Erf", g.op("Div", x, g.usually(math.sqrt(2), 1.2))), 1)
    return within(g.op("Mul", g.commuted("Mul", x, g.commuted("Add", curve, 1.0)), 0.5), step)


@motif(quantizes=True, bounds=("fuse-quantized-layer-norm",), opset=17)
def layer_norm_with_pairs(g):
    x = rounded(g, fixed_input(g, 2), 4)[0]

    def mean(value):
        return g.with_axes("ReduceMean", value, [-1], (x.shape[0], 1))

    centred = g.op("Sub", x, mean(x))
    root = g.op("Sqrt", g.commuted("Add", mean(g.op("Pow", centred, 2.0)), 0.1))
    y, step = rounded(g, g.op("Div", centred, root), 3)
    return within(g.commuted("Mul", y, stored_vector(g, x.shape[-1], "int8")), step)


@motif(quantizes=True, bounds=("quantize-constant-operand",))
def float_operand(g):
    x = rounded(g, fixed_input(g, 2), 3, g.one_of(*BYTES))[0]
    operand = g.constant(g.numbers.uniform(-1, 1, x.shape[-1]), F32)
    y, step = rounded(g, g.commuted(g.one_of("Add", "Sub"), x, operand), 6)
    return within(y, step + 2 / 255)


@motif(quantizes=True, bounds=("centre-weight", "requantize-bias"), opset=13)
def layer_on_other_grids(g):
    x, step = rounded(g, g.op("Tanh", fixed_input(g, 2)), 1)
    terms, scale = x.shape[1], g.numbers.uniform(0.005, 0.01, 3).astype(F32)
    grid = Grid(scale, g.numbers.integers(0, 256, 3).astype(np.uint8), axis=1)
    weight = grid.dequantize(g, g.constant(g.numbers.integers(0, 256, (terms, 3)), np.uint8))
    y = g.op("Gemm", x, weight, stored_vector(g, 3, "uint8"), shape=(x.shape[0], 3))
    # A centred weight's step is about twice the old one at most.
    return within(y, (1.1 * terms + step) * scale.max())
