"""The operators stated plainly, and arrays to try them on."""

import ml_dtypes
import numpy as np

INTEGERS = ["int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16"]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
WITHOUT_NAN = ["float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"]
STORAGE = INTEGERS + FLOAT8 + WITHOUT_NAN
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-45, -1e-40, 3.4e38, -3.4e38, 3e9, -3e9]


def expand(parameter, shape, axis, block_size):
    if parameter.ndim == 0:
        return parameter
    if block_size:
        return np.repeat(parameter, block_size, axis).take(range(shape[axis]), axis)
    return np.moveaxis(parameter.reshape([-1] + [1] * (len(shape) - 1)), 0, axis)


@np.errstate(all="ignore")
def quantize(x, scale, zero_point, axis=1, block_size=0, saturate=True, precision=None):
    storage, precision = zero_point.dtype, precision or scale.dtype
    scale, zero = (expand(p, x.shape, axis, block_size) for p in (scale, zero_point))
    steps = np.asarray(x.astype(precision) / scale.astype(precision)).astype(np.float64)
    zero = zero.astype(np.float64)
    if storage.name in INTEGERS:
        info = ml_dtypes.iinfo(storage)
        codes = np.clip(np.rint(steps) + zero, info.min, info.max)
        return np.where(np.isnan(steps), info.min, codes).astype(np.int32).astype(storage)
    steps = np.where(zero == 0, steps, steps + zero).astype(np.float32)
    highest = float(ml_dtypes.finfo(storage).max)
    if storage.name in WITHOUT_NAN:
        steps, saturate = np.where(np.isnan(steps), highest, steps), True
    return np.asarray(np.clip(steps, -highest, highest) if saturate else steps).astype(storage)


@np.errstate(all="ignore")
def dequantize(x, scale, zero_point, axis=1, block_size=0, dtype=None):
    dtype = dtype or scale.dtype
    scale, zero = (expand(p, x.shape, axis, block_size).astype("f") for p in (scale, zero_point))
    return np.asarray((x.astype("f") - zero) * scale).astype(dtype)


def every_code(dtype):
    info = ml_dtypes.iinfo if dtype in INTEGERS else ml_dtypes.finfo
    bits = 8 if dtype == "float8_e8m0fnu" else info(dtype).bits
    return np.arange(2**bits, dtype=f"u{np.dtype(dtype).itemsize}").view(dtype)


def assert_same_bits(found, expected):
    """Any NaN equals any other."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = np.ravel(found), np.ravel(expected)
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected.astype("f"))
        np.testing.assert_array_equal(np.isnan(found.astype("f")), nan)
    unsigned = f"u{found.itemsize}"
    np.testing.assert_array_equal(found[~nan].view(unsigned), expected[~nan].view(unsigned))
