"""Power and noise of tensors that may hold masks, NaN or infinity."""

import math
from dataclasses import dataclass

import numpy as np

from qwright.kernels.formats import Array
from qwright.verification.layers.points import Point

_HUGE = 1e30
_MASKED = -5e3  # the mildest mask in use is -10,000, and a score is added to it


def counted_places(point: Point | None, array: Array, kept: Array | None = None) -> Array | None:
    """Return where the tensor holds real numbers, no mask and no padding. None for everywhere."""
    lowest = _MASKED if point and point.may_hold_mask else -_HUGE
    if lowest < float(array.min(initial=0)) and float(array.max(initial=0)) < _HUGE:
        return None if kept is None else np.broadcast_to(kept, array.shape)
    return (array > lowest) & (array < _HUGE) & (True if kept is None else kept)


def power(array: Array) -> float:
    """Not through BLAS, whose threads would fight the runtime's for the cores."""
    flat = array.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def difference(found: Array, expected: Array) -> Array:
    """Zero where neither is finite: that is an earlier layer's doing."""
    error: Array = found - expected
    if not np.isfinite(error).all():
        error = np.where(np.isfinite(found) | np.isfinite(expected), error, 0)
    return error


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return math.inf
    ratio = signal / noise
    return 10 * math.log10(ratio) if ratio > 0 else -math.inf  # also where the noise is NaN


@dataclass
class Noise:
    """Of one layer, added up over samples."""

    signal: float = 0
    total: float = 0
    own: float = 0
    inherited: float = 0

    @property
    def undoes_inherited(self) -> bool:
        """Whether its own error mostly takes back a greater one, as when it clips a loud input."""
        overlap = (self.total - self.own - self.inherited) / 2
        return self.inherited > self.own and overlap < -math.sqrt(self.own * self.inherited) / 2

    def add(self, original: Array, local: Array, result: Array, places: Array | None) -> None:
        if places is not None:
            original, local, result = original[places], local[places], result[places]
        self.signal += power(original)
        self.total += power(result - original)
        self.own += power(difference(result, local))
        self.inherited += power(local - original)
