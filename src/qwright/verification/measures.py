"""How far one tensor is from another, added up over samples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qwright.kernels.formats import Array, DType
from qwright.report import OutputError

ROUNDING_FLOOR_DB = {"float64": 120.0, "float32": 80.0, "float16": 40.0, "bfloat16": 25.0}
"""The SQNR that float rounding alone must leave. Other types must come out identical."""

_CHUNK = 1 << 15  # elements that are held in float64 at once: few enough to stay in the cache


class Meter:
    """The error of one output. NaN equals NaN; other non-finite values must match to count."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.dtype: DType | None = None
        self.size = 0
        self.finite = 0  # values of the reference that could show an error
        self.differing = 0
        self._identical = True
        self._mismatch: str | None = None
        self._new_non_finite = 0
        self._signal = self._noise = self._other = self._product = self._largest = 0.0

    @staticmethod
    def of_labels(name: str, differing: int, count: int) -> "Meter":
        """Return the error of labels as one-hot vectors, which no numbering of them changes."""
        meter = Meter(name)
        meter.size = meter.finite = count
        meter.differing, meter._identical = differing, not differing
        meter._signal = meter._other = count
        meter._noise, meter._product = 2 * differing, count - differing
        meter._largest = float(differing > 0)
        return meter

    def add(self, expected: Any, found: Any) -> None:
        wanted, given = list(tensors_in(expected)), list(tensors_in(found))
        if len(wanted) != len(given):
            self._differs(f"it holds {len(given)} tensors in place of {len(wanted)}")
            return
        for reference, result in zip(wanted, given, strict=True):
            self.dtype = reference.dtype
            self.size += reference.size
            if reference.shape != result.shape:
                self._differs(f"its shape is {list(result.shape)}, not {list(reference.shape)}")
            elif reference.dtype.kind in "OUS":
                self.finite += reference.size
                if not np.array_equal(reference, result):
                    self._differs("its text differs")
            else:
                reference, result = reference.ravel(), result.ravel()
                for start in range(0, reference.size, _CHUNK):
                    self._add(reference[start : start + _CHUNK], result[start : start + _CHUNK])

    def merge(self, other: "Meter") -> None:
        """Take over what another meter has seen."""
        self.dtype = self.dtype if other.dtype is None else other.dtype
        self.size += other.size
        self.finite += other.finite
        self.differing += other.differing
        self._identical &= other._identical
        self._mismatch = self._mismatch or other._mismatch
        self._new_non_finite += other._new_non_finite
        self._signal += other._signal
        self._noise += other._noise
        self._other += other._other
        self._product += other._product
        self._largest = max(self._largest, other._largest)

    def _differs(self, how: str) -> None:
        self._identical = False
        self._mismatch = self._mismatch or how

    def _add(self, reference: Array, result: Array) -> None:
        with np.errstate(all="ignore"):
            a, b = reference.astype(np.float64), result.astype(np.float64)
            signal, other = _dot(a, a), _dot(b, b)
            if math.isfinite(signal + other):  # and so is every value
                self.finite += a.size
            else:
                numbers = ~(np.isnan(a) & np.isnan(b))
                reference, result = reference[numbers], result[numbers]
                a, b = self._finite_part(a[numbers], b[numbers])
                signal, other = _dot(a, a), _dot(b, b)
            self._identical = self._identical and (
                reference.dtype == result.dtype and reference.tobytes() == result.tobytes()
            )
            self.differing += int(np.count_nonzero(a != b))
            self._signal += signal
            self._other += other
            self._product += _dot(a, b)
            a -= b
            self._noise += _dot(a, a)
            self._largest = max(self._largest, float(np.abs(a, out=a).max(initial=0)))

    def _finite_part(self, a: Array, b: Array) -> tuple[Array, Array]:
        """Account for the places where either is not finite, and return the others."""
        finite_a, finite_b, differs = np.isfinite(a), np.isfinite(b), a != b
        both = finite_a & finite_b
        self.finite += int(finite_a.sum())
        self._new_non_finite += int((differs & ~finite_b).sum())
        self.differing += int((differs & ~both).sum())
        if (finite_b & ~finite_a).any():
            self._largest = math.inf
        return a[both], b[both]

    def energies(self) -> tuple[float, float]:
        """Of the signal and of the noise, which is infinite for an output that is broken."""
        return self._signal, math.inf if self._mismatch or self._new_non_finite else self._noise

    def noise_share(self) -> float:
        """Noise over signal, and at most 1."""
        error = self.error()
        broken = error.mismatch or error.new_non_finite
        return 1.0 if broken else float(10 ** (-max(error.sqnr_db, 0) / 10))

    def within_rounding(self) -> bool:
        error = self.error()
        floor = ROUNDING_FLOOR_DB.get("" if self.dtype is None else self.dtype.name)
        sound = math.isfinite(error.max_abs_error) and not error.new_non_finite
        return error.identical or (sound and floor is not None and error.sqnr_db >= floor)

    def error(self) -> OutputError:
        if self._mismatch:
            return OutputError(self.name, False, math.nan, math.nan, math.nan, 0, self._mismatch)
        if self._noise == 0:
            sqnr, cosine = math.inf, 1.0
        else:
            ratio = self._signal / self._noise
            sqnr = 10 * math.log10(ratio) if ratio > 0 else -math.inf
            norms = math.sqrt(self._signal) * math.sqrt(self._other)
            cosine = self._product / norms if norms else 0.0
        return OutputError(
            self.name, self._identical, sqnr, cosine, self._largest, self._new_non_finite
        )


def has_non_finite(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray) and value.dtype.kind == "f" and not np.isfinite(value).all()
    )


def _dot(a: Array, b: Array) -> float:
    """Not through BLAS, whose threads would fight the runtime's for the cores."""
    return float(np.einsum("i,i", a, b))


def tensors_in(value: Any) -> Iterator[Array]:
    """Yield the arrays in a tensor, a sequence, a map or an optional."""
    if isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield np.array([value[key] for key in sorted(value)])
    elif value is not None:
        yield np.asarray(value)
