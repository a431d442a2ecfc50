"""QuantizeLinear and DequantizeLinear: their arguments, and their formulas in NumPy."""

import numpy as np
import numpy.typing as npt

from qwright.kernels.execute import Kernel, convert
from qwright.kernels.formats import (
    E8M0,
    FLOAT32,
    FLOAT64,
    FLOAT_STORAGE,
    FORMATS,
    INT32,
    REAL,
    STORAGE,
    UINT8,
    Array,
    DType,
    Integer,
    require_type,
    typed,
)
from qwright.kernels.layout import Layout
from qwright.kernels.ranges import value_range

LARGER_THAN_CACHE = 1 << 25  # bytes


def quantize_linear(
    x: npt.ArrayLike,
    scale: npt.ArrayLike,
    zero_point: npt.ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: npt.DTypeLike | None = None,
    saturate: bool = True,
    precision: npt.DTypeLike | None = None,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """`saturate(round(x / scale) + zero_point)`, as ONNX's QuantizeLinear computes it.

    The shape of `scale` chooses among per-tensor, per-axis and blocked quantization. The result
    has the type of `zero_point`, or `dtype`, or else uint8. The division is done in `precision`,
    by default the type of `scale`.
    """
    x = typed("x", x, FLOAT32, (*REAL, INT32))
    scale = typed("scale", scale, FLOAT32, (*REAL, INT32, E8M0))
    if dtype is None:
        dtype = getattr(zero_point, "dtype", UINT8)
    storage = require_type("the result", dtype, STORAGE)
    zero_point = _zero_point(zero_point, scale, storage)
    if precision is None:
        precision = {E8M0: FLOAT32, INT32: FLOAT64}.get(scale.dtype, scale.dtype)
    division = require_type("precision", precision, (*REAL, FLOAT64))
    layout = Layout.of_scale(x.shape, scale.shape, axis, block_size)
    out = _result(out, x, storage)
    kernel = Kernel("quantize", *_names(x, scale, zero_point, out), division.name, bool(saturate))
    convert(kernel, _quantize, layout, x, scale, zero_point, out, threads)
    return out


def dequantize_linear(
    x: npt.ArrayLike,
    scale: npt.ArrayLike,
    zero_point: npt.ArrayLike | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: npt.DTypeLike | None = None,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """`(x - zero_point) * scale`, as ONNX's DequantizeLinear computes it.

    The result has the type `dtype`, by default that of `scale` (float32 for an e8m0 scale).
    """
    x = typed("x", x, getattr(zero_point, "dtype", INT32), (*STORAGE, INT32))
    scale = typed("scale", scale, FLOAT32, (*REAL, E8M0))
    zero_point = _zero_point(zero_point, scale, x.dtype)
    if dtype is None:
        dtype = FLOAT32 if scale.dtype == E8M0 else scale.dtype
    layout = Layout.of_scale(x.shape, scale.shape, axis, block_size)
    # A new array's pages are in the cache already, because the system has just cleared them.
    past_cache = isinstance(out, np.ndarray) and out.nbytes >= LARGER_THAN_CACHE
    out = _result(out, x, require_type("the result", dtype, REAL))
    kernel = Kernel("dequantize", *_names(x, scale, zero_point, out), past_cache=past_cache)
    convert(kernel, _dequantize, layout, x, scale, zero_point, out, threads)
    return out


def dynamic_quantize_linear(
    x: npt.ArrayLike, *, out: Array | None = None, threads: int | None = None
) -> tuple[Array, Array, Array]:
    """uint8 codes, scale and zero point, as ONNX's DynamicQuantizeLinear computes them.

    NaN and infinities do not shape the range.
    """
    found = value_range(x, threads=threads)
    low, high = np.minimum(found.low, 0), np.maximum(found.high, 0)
    with np.errstate(all="ignore"):
        scale = np.asarray((high - low) / 255 if high > low else 1, FLOAT32)
    zero_point = quantize_linear(-low, scale)
    return quantize_linear(x, scale, zero_point, out=out, threads=threads), scale, zero_point


def _quantize(kernel: Kernel, x: Array, scale: Array, zero: Array | None, out: Array) -> None:
    steps = x.astype(kernel.precision, copy=False) / scale.astype(kernel.precision, copy=False)
    storage = FORMATS[out.dtype]
    if isinstance(storage, Integer):
        steps = np.rint(steps, dtype=np.promote_types(steps.dtype, FLOAT32))
        if zero is not None:
            steps += zero.astype(FLOAT32)
        out[...] = np.fmin(np.fmax(steps, storage.lowest), storage.highest)
        return
    steps = steps.astype(FLOAT32, copy=False)
    if zero is not None:
        steps -= 0 - zero.astype(FLOAT32)  # unlike adding 0, this keeps the sign of -0
    if storage.nan_code is None:
        steps = np.fmax(np.fmin(steps, storage.highest), storage.lowest)
    elif kernel.saturate:
        steps = np.clip(steps, storage.lowest, storage.highest)
    out[...] = steps


def _dequantize(_: Kernel, x: Array, scale: Array, zero: Array | None, out: Array) -> None:
    steps = x.astype(FLOAT32)
    if zero is not None:
        steps -= zero.astype(FLOAT32)
    out[...] = steps * scale.astype(FLOAT32, copy=False)


def _zero_point(given: npt.ArrayLike | None, scale: Array, storage: DType) -> Array | None:
    if given is None:
        return None
    zero_point = np.asarray(given)
    if not hasattr(given, "dtype"):
        if (zero_point.astype(storage).astype(FLOAT64) != zero_point).any():
            raise ValueError(f"zero_point {given!r} does not fit {storage}")
        zero_point = zero_point.astype(storage)
        if zero_point.ndim == 0:
            zero_point = np.broadcast_to(zero_point, scale.shape)
    if zero_point.dtype != storage:
        raise ValueError(f"zero_point has type {zero_point.dtype}, but the codes have {storage}")
    if zero_point.shape != scale.shape and not zero_point.size == scale.size == 1:
        raise ValueError(f"zero_point has shape {zero_point.shape}, but scale has {scale.shape}")
    # A float zero point is nearly always 0, and costs as much to decode as the data itself.
    return None if storage in FLOAT_STORAGE and not zero_point.view(UINT8).any() else zero_point


def _result(out: Array | None, x: Array, dtype: DType) -> Array:
    if out is None:
        return np.empty_like(x, dtype, order="K" if all(x.strides) else "C")
    if not isinstance(out, np.ndarray) or not out.flags.writeable:
        raise ValueError("out must be a writable NumPy array")
    if out.shape != x.shape:
        raise ValueError(f"out has shape {out.shape}, but x has {x.shape}")
    if out.dtype != dtype:
        raise ValueError(f"out has type {out.dtype}, but the result has {dtype}")
    return out


def _names(x: Array, scale: Array, zero: Array | None, out: Array) -> tuple[str, str, str, str]:
    return x.dtype.name, scale.dtype.name, "" if zero is None else zero.dtype.name, out.dtype.name
