"""Numeric element types: what users call them, and which values each holds."""

from typing import TypeAlias

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from qwright.kernels.formats import Array, DType
from qwright.report import unknown_name

TypeLike: TypeAlias = str | int | DType | type[np.generic]  # an int is ONNX's code for the type

PLAIN_FLOATS = frozenset({DataType.BFLOAT16, DataType.FLOAT16, DataType.FLOAT, DataType.DOUBLE})
"""Smaller floats are codes: a Cast to one saturates, and some have no infinity or no zero."""

PLAIN_TYPES = PLAIN_FLOATS | {
    t for t in DataType if t is DataType.BOOL or (t.is_integer() and t.bitwidth >= 8)
}

_NUMERIC = [t for t in DataType if t.is_integer() or t.is_floating_point() or t is DataType.BOOL]
_NICKNAMES = {
    "half": DataType.FLOAT16,
    "fp16": DataType.FLOAT16,
    "single": DataType.FLOAT,
    "fp32": DataType.FLOAT,
    "fp64": DataType.DOUBLE,
    "long": DataType.INT64,
}


def name_of(dtype: DataType) -> str:
    return str(dtype.numpy().name)


def dtype_named(given: TypeLike) -> DataType:
    """By NumPy's name, ONNX's name or code, or a short form, in either case. `float` is ONNX's."""
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        given = np.dtype(given).name
    text = given.name if isinstance(given, DataType) else str(given)
    known = _NICKNAMES | {
        spelling.lower(): dtype
        for dtype in _NUMERIC
        for spelling in (name_of(dtype), dtype.name, dtype.short_name(), str(int(dtype)))
    }
    if (dtype := known.get(text.strip().lower().removeprefix("tensor(").removesuffix(")"))) is None:
        way_out = "Give one such as float32, float16, bfloat16, int64, int32 or uint8."
        raise unknown_name("numeric type", text, [name_of(t) for t in _NUMERIC], way_out)
    return dtype


def tensor_dtype(value: ir.Value) -> DataType | None:
    """The declared type of a tensor. `value.dtype` also answers for a sequence of them."""
    return value.type.dtype if isinstance(value.type, ir.TensorType) else None


def limits(dtype: DataType) -> tuple[float, float]:
    """The least and the greatest finite value. Those of an integer type are exact."""
    if dtype is DataType.BOOL:
        return 0, 1
    if dtype.is_integer():
        integers = ml_dtypes.iinfo(dtype.numpy())  # type: ignore[no-untyped-call]
        return int(integers.min), int(integers.max)
    floats = ml_dtypes.finfo(dtype.numpy())  # type: ignore[no-untyped-call]
    return float(floats.min), float(floats.max)


def spans(wide: DataType, narrow: DataType) -> bool:
    (low, high), (least, greatest) = limits(wide), limits(narrow)
    return low <= least and greatest <= high


def holds_all_of(wide: DataType, narrow: DataType) -> bool:
    if wide is narrow:
        return True
    if not (wide in _NUMERIC and narrow in _NUMERIC and spans(wide, narrow)):
        return False
    if not wide.is_floating_point():
        return not narrow.is_floating_point()
    fine = ml_dtypes.finfo(wide.numpy())  # type: ignore[no-untyped-call]
    if not narrow.is_floating_point():
        return bool(max(map(abs, limits(narrow))) <= 2 ** (fine.nmant + 1))
    return wide in PLAIN_FLOATS and wide.bitwidth > narrow.bitwidth


def misfit(array: Array, dtype: DataType) -> float | None:
    """A value beyond the type's range, if there is one. Only floats hold NaN and infinity."""
    if array.dtype.kind not in "biuf":  # ml_dtypes, all of which float32 holds
        array = array.astype(np.float32)
    if dtype in PLAIN_FLOATS:
        array = array[np.isfinite(array)]
    low, high = limits(dtype)
    extremes = (array.min().item(), array.max().item()) if array.size else ()
    return next((value for value in extremes if not low <= value <= high), None)


def cast(array: Array, dtype: DataType) -> Array:
    """As Cast does it, for values within the type's range."""
    if array.dtype.kind not in "biuf":  # ml_dtypes do not all convert to each other
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        return array.astype(dtype.numpy())
