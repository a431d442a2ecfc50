"""2 and 4-bit values, between one to a byte (ml_dtypes) and several to a byte (ONNX files)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from qwright.kernels.execute import Kernel, convert
from qwright.kernels.formats import FORMATS, UINT8, Array, require_type
from qwright.kernels.layout import Layout

_PACKED = tuple(dtype for dtype, form in FORMATS.items() if form.bits in (2, 4))
_NO_SCALE = np.ones((), np.float32)


def pack(x: Array, *, threads: int | None = None) -> Array:
    """The elements in row-major order as flat uint8: low bits first, and padded with zeros."""
    per_byte = 8 // FORMATS[require_type("x", np.asarray(x).dtype, _PACKED)].bits
    codes = np.ravel(x).view(UINT8)
    out = np.empty(-(-codes.size // per_byte), UINT8)
    whole, left_over = divmod(codes.size, per_byte)
    _apply("pack", codes[: whole * per_byte].view(f"<u{per_byte}"), out[:whole], threads)
    if left_over:
        last = np.pad(codes[-left_over:], (0, per_byte - left_over))
        _apply("pack", last.view(f"<u{per_byte}"), out[whole:], threads)
    return out


def unpack(
    packed: Array, dtype: npt.DTypeLike, shape: Sequence[int], *, threads: int | None = None
) -> Array:
    """The inverse of `pack`."""
    dtype = require_type("the result", dtype, _PACKED)
    require_type("packed", np.asarray(packed).dtype, (UINT8,))
    per_byte, count = 8 // FORMATS[dtype].bits, math.prod(shape)
    if packed.size != (needed := -(-count // per_byte)) or min(shape, default=0) < 0:
        raise ValueError(
            f"packed has shape {packed.shape}, but {tuple(shape)} {dtype} takes ({needed},)"
        )
    words = np.empty(needed, f"<u{per_byte}")
    _apply("unpack", np.ravel(packed), words, threads)
    return words.view(dtype)[:count].reshape(shape)


def squeezed(words: Any, per_byte: int) -> Any:
    """The low bits of each byte of a word, side by side. Serves arrays and vectors alike."""
    bits = 8 // per_byte
    result = words & ((1 << bits) - 1)
    for index in range(1, per_byte):
        result |= (words >> (8 - bits) * index) & (((1 << bits) - 1) << bits * index)
    return result


def spread(words: Any, per_byte: int) -> Any:
    """The inverse of `squeezed`."""
    bits = 8 // per_byte
    result = words & ((1 << bits) - 1)
    for index in range(1, per_byte):
        result |= (words & (((1 << bits) - 1) << bits * index)) << (8 - bits) * index
    return result


def _apply(operation: str, x: Array, out: Array, threads: int | None) -> None:
    kernel = Kernel(operation, x.dtype.name, out=out.dtype.name)
    convert(kernel, _formula, Layout.of(x.shape, None), x, _NO_SCALE, None, out, threads)


def _formula(kernel: Kernel, x: Array, _scale: Array, _zero: Array | None, out: Array) -> None:
    if kernel.operation == "pack":
        out[...] = squeezed(x, x.itemsize)
    else:
        out[...] = spread(x.astype(out.dtype), out.itemsize)
