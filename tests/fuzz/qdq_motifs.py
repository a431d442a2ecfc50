"""Motifs for the exact rules on Q and DQ."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from tests.fuzz.builder import F32, MICROSOFT, motif
from tests.fuzz.float_motifs import grown
from tests.fuzz.layout_motifs import moved, split

BYTES = ("int8", "uint8")


@dataclass(frozen=True)
class Grid:
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None
    domain: str | None = None
    block_size: int | None = None

    def inputs(self, g):
        return [g.constant(self.scale), g.constant(self.zero_point)]

    def quantize(self, g, x):
        return self._apply(g, "QuantizeLinear", x, self.zero_point.dtype, "uint8")

    def dequantize(self, g, codes):
        return self._apply(g, "DequantizeLinear", codes, self.scale.dtype, codes.dtype)

    def round_trip(self, g, x):
        return self.dequantize(g, self.quantize(g, x))

    def _apply(self, g, op_type, x, dtype, implied_type):
        inputs = self.inputs(g)
        is_implied = self.zero_point.dtype == implied_type and not self.zero_point.astype(int).any()
        if is_implied and g.chance(0.5):
            inputs.pop()
        options = {"axis": self.axis, "domain": self.domain, "block_size": self.block_size}
        return g.op(op_type, x, *inputs, shape=x.shape, dtype=dtype, **options)


def code_range(storage):
    limits = ml_dtypes.iinfo(np.dtype(storage))
    return int(limits.min), int(limits.max)


def domain_for(g, storage, scale_type=F32):
    is_standard = g.opset >= (21 if storage not in BYTES else 10 if scale_type == F32 else 19)
    return None if is_standard and g.chance(0.85) else MICROSOFT


def any_grid(g, x, storage=None, by_axis=0.3):
    nibbles = ("int4", "uint4") if g.opset >= 21 else ()
    storage = storage or g.one_of(*BYTES, *BYTES, "int16", "uint16", *nibbles)
    lowest, highest = code_range(storage)
    axes = [axis for axis in x.fixed_axes if x.shape[axis] > 1]
    axis = g.one_of(*axes) if axes and g.opset >= 13 and g.chance(by_axis) else None
    shape = () if axis is None else (x.shape[axis],)
    scale = g.numbers.uniform(2, 10, shape) / (highest - lowest) * (-1 if g.chance(0.05) else 1)
    anywhere = g.numbers.integers(lowest, highest + 1, shape)
    zero_point = np.full(shape, g.one_of(0, lowest, (lowest + highest + 1) // 2, anywhere))
    return Grid(
        np.asarray(scale, x.dtype),
        zero_point.astype(storage),
        None if axis is None else g.either_sign(axis, x.rank),
        domain_for(g, storage, x.dtype),
    )


def nearly(g, grid):
    """Usually the same grid."""
    scale = np.asarray(grid.scale * 1.01, grid.scale.dtype)
    zero_point = np.asarray(grid.zero_point.astype(int) ^ 1).astype(grid.zero_point.dtype)
    return g.usually(grid, replace(grid, scale=scale), replace(grid, zero_point=zero_point))


def quantizable(g, *ranks, fixed=()):
    return g.pick(*ranks, fixed=fixed, dtype=F32 if g.opset < 19 else None)


@motif(quantizes=True, weight=4)
def repeated_pairs(g):
    x = quantizable(g)
    grid = any_grid(g, x)
    codes = nearly(g, grid).quantize(g, grid.round_trip(g, x))
    y = nearly(g, grid).dequantize(g, codes)
    return [y, *[codes] * (codes.dtype.name in BYTES and g.chance(0.4))]


@motif(quantizes=True, weight=6)
def clamp_then_quantize(g):
    x = quantizable(g)
    grid = any_grid(g, x)
    for _ in range(g.one_of(1, 1, 2)):
        if g.chance(0.5):
            x = g.op("Relu", x)
        else:
            x = g.op("Clip", x, g.one_of(None, 0.0, -12.0, -12.0), g.one_of(None, 6.0, 12.0, 12.0))
    return [grid.round_trip(g, x)]


@motif(quantizes=True, weight=2)
def quantized_constant(g):
    x = quantizable(g, fixed=(-1,))
    weight = g.normal(x.shape[-1:], x.dtype, 2.0)
    y = g.commuted("Add", x, any_grid(g, weight).round_trip(g, weight))
    return [g.op("Mul", y, weight) if g.chance(0.2) else y]


def pooled_or_moved(g, x):
    if x.rank != 4 or g.chance(0.4):
        return moved(g, x)
    if g.chance(0.6):
        return g.op("MaxPool", x, kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    scales, mode = g.constant([1, 1, 1, 2], F32), g.one_of("nearest", "nearest", "linear")
    roi = g.constant([], F32) if g.opset < 13 else None
    shape = (*x.shape[:3], *grown(x.shape[3:], x.shape[3]))
    return g.op("Resize", x, roi, scales, shape=shape, mode=mode if x.dtype == F32 else None)


@motif(quantizes=True, weight=7)
def moves_beside_quantizers(g):
    x = quantizable(g)
    grid, side = any_grid(g, x), g.one_of("after", "before", "between")
    y = g.op("Neg", x) if side == "before" else grid.round_trip(g, x)
    for _ in range(g.one_of(1, 1, 2)):
        y = pooled_or_moved(g, y)
    if side == "after":
        can_split = isinstance(y.shape[-1], int) and y.shape[-1] > 1
        return split(g, y, y.rank - 1) if can_split and g.chance(0.3) else [y]
    last = nearly(g, grid) if side == "between" and grid.axis is None else any_grid(g, y)
    return [last.round_trip(g, y)]


@motif(quantizes=True, weight=2)
def shared_dequantize(g):
    x = quantizable(g)
    y = any_grid(g, x).round_trip(g, x)
    return [g.op("Neg", y), g.op("Add", y, y), moved(g, y)][g.one_of(0, 1) :]


@motif(quantizes=True, bounds=("integer-io",))
def quantized_interface(g):
    x = g.input(F32, g.one_of(("n", 3), (2, "m", 4)))
    y = g.op("Abs", any_grid(g, x).round_trip(g, x))
    return [any_grid(g, y).round_trip(g, y), *[g.op("Neg", x)] * g.chance(0.15)]
