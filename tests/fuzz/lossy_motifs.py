"""Motifs for the lossy rules. Each gives its result the slack that follows from its step sizes."""

from dataclasses import replace

import numpy as np

from tests.fuzz.builder import F32, MICROSOFT, motif
from tests.fuzz.float_motifs import layer_for, layer_input
from tests.fuzz.layout_motifs import moved, with_size
from tests.fuzz.qdq_motifs import BYTES, Grid, any_grid, code_range, domain_for

FLOAT_NOISE = 1e-5


def within(value, slack):
    return [replace(value, slack=float(slack) + FLOAT_NOISE)]


def grid_over(g, storage, reach, *, from_zero=False):
    """One scale, whose range holds at least -reach (or 0) to reach."""
    lowest, highest = code_range(storage)
    zero_point = lowest if from_zero else (lowest + highest) // 2 + g.one_of(0, 1, 2)
    scale = reach * g.random.uniform(1, 1.5) / (highest - zero_point)
    return Grid(np.array(scale, F32), np.array(zero_point, storage), None, domain_for(g, storage))


@motif(quantizes=True, bounds=("strip-qdq",))
def pair_that_only_rounds(g):
    x = g.op("Tanh", g.pick(dtype=F32))
    grid = grid_over(g, g.one_of(*BYTES, "int16", "uint16"), 1, from_zero=g.chance(0.3))
    codes = grid.quantize(g, x)
    y = grid.dequantize(g, moved(g, codes) if g.chance(0.3) else codes)
    return within(moved(g, y) if g.chance(0.3) else y, grid.scale / 2)


@motif(quantizes=True, bounds=("merge-qdq-pairs",))
def different_pairs(g):
    x = g.pick(dtype=F32)
    first = any_grid(g, x, by_axis=0.1)
    second = any_grid(g, x, g.usually(first.zero_point.dtype.name, "int8"), by_axis=0.1)
    # Half a step for each old rounding, for the new one, and for the new zero point.
    slack = np.abs(first.scale).max() + np.abs(second.scale).max()
    return within(second.round_trip(g, first.round_trip(g, x)), slack)


def integer_weight(g, layer):
    """Codes of 7 bits, so that no processor's integer kernel saturates."""
    axis = layer.channel_axis if g.opset >= 13 and g.chance(0.5) else None
    shape = () if axis is None else (layer.weight_shape[axis],)
    scale = np.asarray(g.numbers.uniform(0.5, 2, shape) / 63 / np.sqrt(layer.terms), F32)
    codes = g.constant(g.numbers.integers(-63, 64, layer.weight_shape), np.int8)
    return codes, Grid(scale, np.full(shape, g.usually(0, 3), np.int8), axis)


@motif(quantizes=True, bounds=("quantize-weight-bias",), weight=2)
def unit_with_float_weight(g):
    op_type, storage = g.one_of("Conv", "ConvTranspose", "Gemm"), g.one_of(*BYTES)
    x = g.op("Tanh", layer_input(g, op_type, F32))
    layer, first, last = layer_for(g, op_type, x), *(grid_over(g, storage, r) for r in (1, 3))
    array = layer.weight(g)
    if g.chance(0.2):
        np.moveaxis(array, layer.channel_axis, 0)[0] = 0
    if g.chance(0.8):
        weight, step = g.constant(array, F32), np.abs(array).max() / 127
    else:
        codes, grid = integer_weight(g, layer)
        weight, step = grid.dequantize(g, codes), grid.scale.max()
    bias = g.normal(layer.shape[1:2], F32) if g.chance(0.7) else None
    y = layer.apply(g, first.round_trip(g, x), weight, bias)
    for _ in range(g.one_of(0, 1, 2)):
        y = g.op(g.usually("Relu", "Abs"), y) if g.chance(0.6) else g.op("Clip", y, -1.0, 2.0)
    # Half a step for each weight, on an input of about 1 at most, and for the bias.
    slack = (layer.terms * (1 + first.scale) + first.scale) * step / 2
    return within(last.round_trip(g, y), slack + last.scale)


def layer_unit(g, storage, last, *, lowered):
    op_type = g.one_of("Conv", "Gemm", "MatMul")
    x, first = layer_input(g, op_type, F32), grid_over(g, storage, 3)
    layer, codes = layer_for(g, op_type, x), first.quantize(g, x)
    weight, grid = integer_weight(g, layer)
    bias = None
    if op_type != "MatMul" and g.chance(0.7):
        bias = g.constant(g.numbers.integers(-2000, 2000, layer.shape[1]), np.int32)
    options = {name: value for name, value in layer.attributes.items() if name != "beta"}
    if lowered:
        inputs, out = [codes, *first.inputs(g), weight, *grid.inputs(g)], last.inputs(g)
        if op_type == "Gemm":
            return g.op(
                "QGemm", *inputs, bias, *out, shape=layer.shape, domain=MICROSOFT, **options
            )
        return g.op(f"QLinear{op_type}", *inputs, *out, bias, shape=layer.shape, **options)
    if bias is not None:
        factor = (options.get("alpha") or 1) / (layer.attributes.get("beta") or 1)
        scale = np.asarray(first.scale * grid.scale * g.usually(factor, 1.5), F32)
        axis = None if grid.axis is None else 0
        bias = Grid(scale, np.zeros(scale.shape, np.int32), axis).dequantize(g, bias)
    y = layer.apply(g, first.dequantize(g, codes), grid.dequantize(g, weight), bias)
    return last.quantize(g, g.op("Relu", y) if g.chance(0.15) else y)


def weightless_unit(g, storage, last, *, lowered):
    binary = ("Add", "Mul", "Concat")
    op_type = g.one_of(*binary, "Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool")
    x = g.pick(*((3, 4) if "Pool" in op_type else ()), fixed=(-1,), dtype=F32)
    grids = [grid_over(g, storage, 3) for _ in range(1 + (op_type in binary))]
    codes = [grid.quantize(g, x) for grid in grids]
    shape, options = {
        "Concat": (with_size(x.shape, x.rank - 1, 2 * x.shape[-1]), {"axis": -1}),
        "LeakyRelu": (x.shape, {"alpha": 0.2}),
        "Softmax": (x.shape, {"axis": g.random.randrange(-1, x.rank)}),
        "GlobalAveragePool": (x.shape[:2] + (1,) * (x.rank - 2), {}),
    }.get(op_type, (x.shape, {}))
    if not lowered:
        inputs = [grid.dequantize(g, value) for grid, value in zip(grids, codes, strict=True)]
        return last.quantize(g, g.op(op_type, *inputs, shape=shape, **options))
    inputs = [v for grid, value in zip(grids, codes, strict=True) for v in (value, *grid.inputs(g))]
    inputs = last.inputs(g) + inputs if op_type == "Concat" else inputs + last.inputs(g)
    options |= {"domain": MICROSOFT, "opset": g.opset if op_type == "Softmax" else None}
    return g.op(f"QLinear{op_type}", *inputs, shape=shape, dtype=storage, **options)


def unit(g, *, lowered):
    """Float and integer kernels may round to neighbouring codes, and no further apart."""
    storage = g.one_of(*BYTES)
    last = grid_over(g, storage, 3, from_zero=g.chance(0.3))
    codes = g.one_of(layer_unit, weightless_unit)(g, storage, last, lowered=lowered)
    return within(last.dequantize(g, codes), last.scale)


@motif(quantizes=True, bounds=("lower-qdq",), weight=3)
def node_unit(g):
    if g.opset < 21 or g.chance(0.75):
        return unit(g, lowered=False)
    rows, storage = g.one_of(16, 32, 40), g.one_of("int4", "uint4", *BYTES)
    lowest, highest = code_range(storage)
    x, blocks = g.input(F32, ("n", rows)), (-(-rows // 16), 3)
    scale = (g.numbers.uniform(0.1, 0.3, blocks) / highest).astype(F32)
    zero_point = g.numbers.integers(lowest, highest + 1, blocks) * g.one_of(0, 1)
    codes = g.constant(g.numbers.integers(lowest, highest + 1, (rows, 3)).astype(storage))
    weight = Grid(scale, zero_point.astype(storage), 0, None, 16).dequantize(g, codes)
    return within(g.op("MatMul", x, weight, shape=("n", 3)), 0)


@motif(quantizes=True, bounds=("raise-qoperators",), weight=2)
def integer_operator(g):
    if g.chance(0.8):
        return unit(g, lowered=True)
    rows = g.one_of(16, 32, 40)
    x, blocks = g.input(F32, ("n", rows)), -(-rows // 16)
    codes = g.constant(g.numbers.integers(0, 256, (3, blocks, 8)), np.uint8)
    scales = g.constant(g.numbers.uniform(0.01, 0.05, (3, blocks)), F32)
    zeros = g.constant(g.numbers.integers(0, 256, (3, -(-blocks // 2))), np.uint8)
    options = {"K": rows, "N": 3, "bits": 4, "block_size": 16, "domain": MICROSOFT}
    inputs = [x, codes, scales, g.one_of(zeros, None)]
    return within(g.op("MatMulNBits", *inputs, shape=("n", 3), **options), 0)
