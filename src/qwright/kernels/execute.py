"""Run one kernel over an array: choose NumPy or a compiled loop, cut tiles, and use threads."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from qwright.kernels.formats import FLOAT64, Array
from qwright.kernels.layout import Index, Layout, Nest

COMPILE_AFTER = 1 << 22  # elements that NumPy handles for one kernel before it is worth compiling
CACHED_TILE = 1 << 16  # elements; NumPy's temporaries and gathered strides stay in the cache
LARGEST_TILE = 1 << 30  # elements; the loops count non-finite values in 32 bits
THREAD_SHARE = 1 << 20  # elements; a thread with less to do costs more than it saves
SHORT_RUN, LONG_ROW = 32, 1 << 13  # elements

T = TypeVar("T")


class Kernel(NamedTuple):
    """An operation and the names of its types: all that a compiled loop is specialized on."""

    operation: str
    x: str
    scale: str = ""
    zero_point: str = ""  # empty when there is none
    out: str = ""
    precision: str = ""
    saturate: bool = True
    past_cache: bool = False  # write straight to memory, without first reading what is replaced


Formula = Callable[[Kernel, Array, Array, Array | None, Array], None]

_elements_seen: Counter[Kernel] = Counter()


def compiled_runner(kernel: Kernel, size: int) -> Callable[..., None] | None:
    """None while NumPy is the quicker way, so that a small model never waits for the compiler."""
    _elements_seen[kernel] += size
    if _elements_seen[kernel] <= COMPILE_AFTER or kernel.precision == FLOAT64.name:
        return None
    from qwright.kernels.compiled import run

    return run


def tile_size(size: int, threads: int, *, direct: bool) -> int:
    """`direct` says that a compiled loop works on the arrays as they lie in memory."""
    if not direct:
        return CACHED_TILE
    return min(-(-size // (1 if threads == 1 else 4 * threads)), LARGEST_TILE)


def memory_order(x: Array) -> tuple[int, ...]:
    """The axes from the widest stride down. A transposed array is contiguous in this order."""
    if x.flags.c_contiguous:
        return tuple(range(x.ndim))
    return tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))


def thread_count(threads: int | None, size: int) -> int:
    if threads is not None and threads < 1:
        raise ValueError(f"threads is {threads}; it must be 1 or more")
    return max(1, min(threads or usable_cores(), size // THREAD_SHARE))


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def on_threads(work: Callable[[T], None], items: Sequence[T], threads: int) -> None:
    """Threads last for one call, so concurrent callers and forked processes share nothing."""

    def share(index: int) -> None:
        for item in items[index * len(items) // threads : (index + 1) * len(items) // threads]:
            work(item)

    if threads == 1:
        share(0)
        return
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(share, range(1, threads))
        share(0)
        list(others)


def convert(
    kernel: Kernel,
    formula: Formula,
    layout: Layout,
    x: Array,
    scale: Array,
    zero_point: Array | None,
    out: Array,
    threads: int | None,
) -> None:
    """Fill `out` from `x`. `formula` states in NumPy what the kernel's compiled loop computes."""
    threads = thread_count(threads, x.size)
    if x.size == 0:
        return
    if np.may_share_memory(x, out):
        x = x.copy()
    order = memory_order(out.reshape(layout.shape))
    x, out = (a.reshape(layout.shape).transpose(order) for a in (x, out))
    given = [scale] if zero_point is None else [scale, zero_point]
    parameters = [p.reshape(layout.parameters).transpose(order) for p in given]
    layout = layout.transposed(order)
    run = compiled_runner(kernel, x.size)

    def convert_tile(indices: tuple[Index, Index]) -> None:
        source, target = x[indices[0]], out[indices[0]]
        scales, *zeros = (p[indices[1]] for p in parameters)
        tile = Layout(source.shape, scales.shape, layout.axis, layout.block)
        if run is None:
            zero = tile.spread(zeros[0]) if zeros else None
            with np.errstate(all="ignore"):
                formula(kernel, source, tile.spread(scales), zero, target)
            return
        dense = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
        nest, (scales, *zeros) = _with_long_runs(tile.nest(), [scales, *zeros])
        variant = kernel if dense is target else kernel._replace(past_cache=False)
        run(variant, nest, source, scales, zeros[0] if zeros else scales, dense)
        if dense is not target:
            target[...] = dense

    direct = run is not None and x.flags.c_contiguous and out.flags.c_contiguous
    on_threads(convert_tile, list(layout.tiles(tile_size(x.size, threads, direct=direct))), threads)


def _with_long_runs(nest: Nest, parameters: list[Array]) -> tuple[Nest, list[Array]]:
    """Parameters that repeat within a short period, as an image's three channels do, would leave
    nothing to vectorize. Spell them out for one long row.
    """
    period = nest.row or nest.slab
    if nest.parameters_per_slab or (nest.row and nest.block < nest.size):
        return nest, parameters
    if (nest.row or nest.block) >= SHORT_RUN or not period < min(nest.size, LONG_ROW):
        return nest, parameters
    index = np.arange(LONG_ROW // period * period) % period // (1 if nest.row else nest.block)
    one_row = Nest(nest.size, nest.size, nest.size, len(index), 0)
    return one_row, [parameter.take(index) for parameter in parameters]
