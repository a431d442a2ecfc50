"""The lowest and highest finite value of a tensor, of each channel or of each block."""

import threading
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qwright.kernels import execute
from qwright.kernels.execute import Kernel
from qwright.kernels.formats import FLOAT32, REAL, Array, typed
from qwright.kernels.layout import Index, Layout


class ValueRange(NamedTuple):
    """Each in the shape of the matching scale. A group with no finite value has (inf, -inf)."""

    low: Array
    high: Array
    non_finite: Array


def value_range(
    x: npt.ArrayLike, *, axis: int | None = None, block_size: int = 0, threads: int | None = None
) -> ValueRange:
    """In one pass, over all of `x`, for each index along `axis`, or for each block along it.

    NaN and infinities are skipped and counted. The bounds are float32, and the counts int64.
    """
    x = typed("x", x, FLOAT32, REAL)
    layout = Layout.of(x.shape, axis, block_size)
    threads = execute.thread_count(threads, x.size)
    total = _nothing_seen(layout.parameters, np.int64)
    if x.size:
        data = x.reshape(layout.shape)
        order = execute.memory_order(data)
        in_order = ValueRange(*(part.transpose(order) for part in total))
        _measure(layout.transposed(order), data.transpose(order), in_order, threads)
    for bound in total[:2]:
        bound += 0  # -0 and 0 are equal, so which one is found would depend on the tiles
    shape = () if axis is None else layout.parameters if block_size else (-1,)
    return ValueRange(*(part.reshape(shape) for part in total))


def _measure(layout: Layout, x: Array, total: ValueRange, threads: int) -> None:
    kernel = Kernel("value_range", x.dtype.name)
    run = execute.compiled_runner(kernel, x.size)
    merging = threading.Lock()

    def measure_tile(indices: tuple[Index, Index]) -> None:
        data, index = x[indices[0]], indices[1]
        tile = Layout(data.shape, total.low[index].shape, layout.axis, layout.block)
        if run is None:
            found = _formula(tile, data.astype(FLOAT32, copy=False))
        else:
            found = _nothing_seen(tile.parameters, np.int32)
            run(kernel, tile.nest(), data, *found)
        with merging:
            for merge, whole, part in zip(
                (np.minimum, np.maximum, np.add), total, found, strict=True
            ):
                merge(whole[index], part, out=whole[index])

    limit = execute.tile_size(x.size, threads, direct=run is not None and x.flags.c_contiguous)
    execute.on_threads(measure_tile, list(layout.tiles(limit)), threads)


def _nothing_seen(shape: tuple[int, ...], counter: npt.DTypeLike) -> ValueRange:
    low, high = (np.full(shape, bound, FLOAT32) for bound in (np.inf, -np.inf))
    return ValueRange(low, high, np.zeros(shape, counter))


def _formula(tile: Layout, x: Array) -> ValueRange:
    shared = tuple(axis for axis, count in enumerate(tile.parameters) if count == 1)

    def over_groups(combine: np.ufunc, values: Array) -> Array:
        reduced: Array = combine.reduce(values, shared, keepdims=True)
        return combine.reduceat(reduced, range(0, reduced.shape[tile.axis], tile.block), tile.axis)

    finite = np.isfinite(x)
    return ValueRange(
        over_groups(np.minimum, np.where(finite, x, np.inf)),
        over_groups(np.maximum, np.where(finite, x, -np.inf)),
        over_groups(np.add, ~finite),
    )
