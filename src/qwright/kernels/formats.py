"""The number formats that the kernels read and write, described as data."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]


@dataclass(frozen=True)
class Integer:
    bits: int
    lowest: int
    highest: int


@dataclass(frozen=True)
class Float:
    bits: int
    mantissa_bits: int
    smallest_normal: float
    highest: float
    nan_code: int | None = None
    has_infinity: bool = False
    has_negative_zero: bool = True

    @property
    def lowest(self) -> float:
        return -self.highest


def _integer(name: str) -> Integer:
    info = ml_dtypes.iinfo(name)  # type: ignore[no-untyped-call]
    return Integer(info.bits, int(info.min), int(info.max))


def _float(name: str, **specials: Any) -> Float:
    info = ml_dtypes.finfo(name)  # type: ignore[no-untyped-call]
    return Float(info.bits, info.nmant, float(info.smallest_normal), float(info.max), **specials)


def _dtypes(*names: str) -> tuple[DType, ...]:
    return tuple(np.dtype(name) for name in names)


INTEGER_STORAGE = _dtypes("int2", "uint2", "int4", "uint4", "int8", "uint8", "int16", "uint16")
FLOAT_STORAGE = _dtypes(
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)
STORAGE = INTEGER_STORAGE + FLOAT_STORAGE
REAL = FLOAT32, FLOAT16, BFLOAT16 = _dtypes("float32", "float16", "bfloat16")
FLOAT64, INT32, UINT8, E8M0 = _dtypes("float64", "int32", "uint8", "float8_e8m0fnu")

_SPECIAL_VALUES: dict[str, dict[str, Any]] = {
    "float32": {"nan_code": 0x7FC00000, "has_infinity": True},
    "float16": {"nan_code": 0x7E00, "has_infinity": True},
    "bfloat16": {"nan_code": 0x7FC0, "has_infinity": True},
    "float8_e4m3fn": {"nan_code": 0x7F},
    "float8_e4m3fnuz": {"nan_code": 0x80, "has_negative_zero": False},
    "float8_e5m2": {"nan_code": 0x7E, "has_infinity": True},
    "float8_e5m2fnuz": {"nan_code": 0x80, "has_negative_zero": False},
}
FORMATS: dict[DType, Integer | Float] = {
    **{t: _integer(t.name) for t in (*INTEGER_STORAGE, INT32)},
    **{t: _float(t.name, **_SPECIAL_VALUES.get(t.name, {})) for t in (*FLOAT_STORAGE, *REAL)},
}


def require_type(role: str, dtype: npt.DTypeLike, allowed: tuple[DType, ...]) -> DType:
    found = np.dtype(dtype)
    if found not in allowed:
        names = ", ".join(t.name for t in allowed)
        raise ValueError(f"{role} has type {found}; it must be one of {names}")
    return found


def typed(role: str, value: npt.ArrayLike, default: DType, allowed: tuple[DType, ...]) -> Array:
    """Arrays keep their type. Python's numbers and lists, which have none, take `default`."""
    array = np.asarray(value, None if hasattr(value, "dtype") else default)
    require_type(role, array.dtype, allowed)
    return array
