"""What is kept of a tensor over any number of samples, in memory that does not grow with them."""

from dataclasses import dataclass

import numpy as np

from qwright.kernels import value_range
from qwright.kernels.formats import FLOAT32, FLOAT64, Array

_SHIFT = 20  # a float32's exponent and three bits more: eight bins to an octave
_BINS = 8 * 20  # for each sign, down from the largest value so far. The first counts as 0.
_SAMPLES_WITH_EXTREMES = 64
_WAITING_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Histogram:
    values: Array
    weights: Array


class ChannelStatistics:
    """A histogram for each channel on a log scale, so that channels can be rescaled afterwards."""

    def __init__(self) -> None:
        self.rows = 0
        self.extremes: list[tuple[Array, Array]] = []  # of each of the first samples, by channel
        self._first_bin = 0

    def add(self, rows: Array) -> None:
        """One sample's finite values, with channels along the second axis."""
        found = value_range(rows, axis=1)
        low, high = np.minimum(found.low, 0), np.maximum(found.high, 0)
        if not self.rows:
            self.low, self.high = low, high
            self.energy = np.zeros(len(low), FLOAT64)
            self._counts = np.zeros((len(low), 2 * _BINS), FLOAT32)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self._slide_up_to(np.maximum(high, -low).max())
        self.energy += np.einsum("rc,rc->c", rows, rows)
        keys = self._keys(rows)
        keys += np.arange(rows.shape[1], dtype=np.int32) * (2 * _BINS)
        self._counts += np.bincount(keys.ravel("K"), minlength=self._counts.size).reshape(
            self._counts.shape
        )
        self.rows += len(rows)
        if len(self.extremes) < _SAMPLES_WITH_EXTREMES:
            self.extremes.append((low, high))

    def histogram(self, factors: Array, importance: Array) -> Histogram:
        """Of all channels, each divided by its factor and counted by its importance."""
        channel, key = np.nonzero(self._counts)
        place = key % _BINS
        middles = (
            ((place + self._first_bin << _SHIFT) + (1 << _SHIFT - 1)).astype(np.int32).view(FLOAT32)
        )
        values = np.where(key < _BINS, middles, -middles) * (place > 0)
        values = np.clip(values, self.low[channel], self.high[channel]) / factors[channel]
        weights = self._counts[channel, key] * importance[channel]
        keys = values.astype(FLOAT32).view(np.uint32) >> _SHIFT
        totals, moments = np.bincount(keys, weights), np.bincount(keys, weights * values)
        used = totals > 0
        return Histogram(moments[used] / totals[used], totals[used])

    def _slide_up_to(self, largest: Array) -> None:
        shift = int(_bin_of(largest)) + 1 - _BINS - self._first_bin
        if shift > 0:
            counts, merged = self._counts.reshape(-1, _BINS), min(shift + 1, _BINS)
            slid = np.zeros_like(counts)
            slid[:, 0] = counts[:, :merged].sum(axis=1)
            slid[:, 1 : 1 + _BINS - merged] = counts[:, merged:]
            self._counts, self._first_bin = (
                slid.reshape(self._counts.shape),
                self._first_bin + shift,
            )

    def _keys(self, rows: Array) -> Array:
        keys = _bin_of(rows)
        keys -= self._first_bin
        np.clip(keys, 0, _BINS - 1, out=keys)
        keys += (rows.view(np.int32) >> 31) & _BINS
        return keys


def _bin_of(values: Array) -> Array:
    bins: Array = (values.view(np.int32) >> _SHIFT) & (0x7FFFFFFF >> _SHIFT)
    return bins


class Moments:
    """The sum and the sum of outer products of the rows that a weight multiplies."""

    def __init__(self) -> None:
        self.rows = 0
        self._waiting: list[Array] = []
        self._first: Array | int = 0
        self._second: Array | int = 0

    def add(self, rows: Array) -> None:
        self._waiting.append(np.array(rows, order="C"))
        self.rows += len(rows)

    @property
    def is_due(self) -> bool:
        """One tall product is far faster than many short ones, so rows wait for `flush`."""
        return sum(rows.size for rows in self._waiting) >= _WAITING_ELEMENTS

    def sums(self) -> tuple[Array, Array]:
        self.flush()
        return np.asarray(self._first), np.asarray(self._second)

    def flush(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            with np.errstate(over="ignore", invalid="ignore"):
                self._first += rows.sum(axis=0)
                self._second += rows.T @ rows
