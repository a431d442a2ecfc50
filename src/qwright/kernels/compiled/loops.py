"""The one loop nest that every compiled kernel shares."""

import ast
import functools
import hashlib
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from qwright.kernels.compiled.bodies import BODIES
from qwright.kernels.compiled.lanes import STREAM_ALIGNMENT
from qwright.kernels.compiled.sweep import Sweep
from qwright.kernels.execute import Kernel
from qwright.kernels.formats import Array
from qwright.kernels.layout import Nest

# Arrays arrive as bytes and the kernel knows their types, so all loops have one signature.
_BYTES = types.Array(types.uint8, 1, "C", readonly=True)
_SIGNATURE = types.void(*[_BYTES] * 4, *[types.int64] * len(Nest._fields))
_compiling = threading.Lock()


def run(kernel: Kernel, nest: Nest, *arrays: Array) -> None:
    """Walk the data, two parameter arrays and the result. What is written must be contiguous."""
    out = arrays[-1]
    starts = (out.ctypes.data, *(n * out.itemsize for n in nest[1:4] if n < nest.size))
    if any(start % STREAM_ALIGNMENT for start in starts):
        kernel = kernel._replace(past_cache=False)
    with _compiling:
        loop = _compile(kernel, nest.row > 0)
    loop(*(np.ascontiguousarray(a).reshape(-1).view(np.uint8) for a in arrays), *nest)


@functools.cache
def _compile(kernel: Kernel, by_row: bool) -> Callable[..., None]:
    variant = repr((tuple(kernel), by_row, _source_digest()))

    def loop(x, first, second, out, size, slab, block, row, parameters_per_slab):  # type: ignore[no-untyped-def]
        first_parameter = 0
        for slab_start in range(0, size, slab):
            slab_stop = slab_start + slab
            start, parameter = slab_start, first_parameter
            while start < slab_stop:
                stop = min(start + block, slab_stop)
                if by_row:
                    while start < stop:
                        count = min(row, stop - start)
                        _sweep(variant, x, first, second, out, start, count, parameter)
                        start += count
                    parameter += row
                else:
                    _sweep(variant, x, first, second, out, start, stop - start, parameter)
                    start = stop
                    parameter += 1
            first_parameter += parameters_per_slab

    # A cache file for each variant: processes that compile different ones never share an index.
    loop.__qualname__ = f"{kernel.operation}_{hashlib.sha256(variant.encode()).hexdigest()[:16]}"
    return compiled(loop, _SIGNATURE)


def compiled(loop: Callable[..., None], signature: Any, **options: Any) -> Callable[..., None]:
    try:
        native: Callable[..., None] = numba.njit(signature, nogil=True, cache=True, **options)(loop)
    except (RuntimeError, OSError):  # no folder can hold the cache
        native = numba.njit(signature, nogil=True, **options)(loop)
    return native


@intrinsic(prefer_literal=True)
def _sweep(  # type: ignore[no-untyped-def]
    _typing, variant, x, first, second, out, start, count, parameter
):
    """The innermost loop, over `count` elements, which a kernel's body writes as vector code."""
    fields, by_row, _ = ast.literal_eval(variant.literal_value)
    kernel = Kernel(*fields)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        arrays = [context.make_array(_BYTES)(context, builder, a).data for a in arguments[1:5]]
        BODIES[kernel.operation](kernel, Sweep(builder, by_row, *arguments[5:]), *arrays)

    return types.void(variant, x, first, second, out, *[types.int64] * 3), generate


@functools.cache
def _source_digest() -> str:
    """Numba's cache notices changes to this file alone, but the code comes from its neighbours."""
    package = resources.files("qwright.kernels")
    files = [*package.iterdir(), *(package / "compiled").iterdir()]
    sources = sorted(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(b"".join(sources)).hexdigest()
