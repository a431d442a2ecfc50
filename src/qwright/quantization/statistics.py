"""What is kept of a tensor over any number of samples, in memory that does not grow with them."""

import functools
from dataclasses import dataclass

import numpy as np

from qwright.kernels import value_range
from qwright.kernels.formats import FLOAT32, FLOAT64, Array

_SHIFT = 20  # a float32's exponent and three bits more: eight bins to an octave
_BINS = 8 * 20  # for each sign, down from the largest value so far. The first counts as 0.
_SAMPLES_WITH_EXTREMES = 64
_TAIL = -np.log1p(-(np.arange(8) + 0.5) / 8)  # evenly spaced quantiles of an exponential
_NEIGHBOURS = 4  # a value that is clipped takes some beside it along
_LARGEST = float(np.finfo(FLOAT32).max)
_HUGE = 1e12  # which stands for NaN in a range, and can still be squared
_WAITING_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Histogram:
    values: Array
    weights: Array

    def plus(self, other: "Histogram") -> "Histogram":
        return Histogram(
            np.append(self.values, other.values), np.append(self.weights, other.weights)
        )


class ChannelStatistics:
    """A histogram for each channel on a log scale, so that channels can be rescaled afterwards."""

    def __init__(self) -> None:
        self.rows = 0
        self.extremes: list[tuple[Array, Array]] = []  # of each of the first samples, by channel
        self.run_extremes: list[tuple[Array, Array]] = []  # with padding, as a dynamic range has it
        self._first_bin = 0

    def add(self, rows: Array, hidden: Array | None = None) -> None:
        """Add one sample's finite values, with channels along the second axis.

        The `hidden` rows are its padding, which may hold anything.
        """
        found = value_range(rows, axis=1)
        low, high = np.minimum(found.low, 0), np.maximum(found.high, 0)
        if not self.rows:
            self.low, self.high = low, high
            self.energy = np.zeros(len(low), FLOAT64)
            self._counts = np.zeros((len(low), 2 * _BINS), FLOAT32)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self._slide_to(int(_bin_of(np.maximum(high, -low).max())) + 1 - _BINS)
        self.energy += np.einsum("rc,rc->c", rows, rows)
        keys = self._keys(rows)
        keys += np.arange(rows.shape[1], dtype=np.int32) * (2 * _BINS)
        self._counts += np.bincount(keys.ravel("K"), minlength=self._counts.size).reshape(
            self._counts.shape
        )
        self.rows += len(rows)
        if len(self.extremes) < _SAMPLES_WITH_EXTREMES:
            self.extremes.append((low, high))
            if hidden is not None and hidden.size:
                bounded = np.nan_to_num(hidden.astype(FLOAT32), nan=_HUGE).clip(-_HUGE, _HUGE)
                low, high = np.minimum(low, bounded.min(0)), np.maximum(high, bounded.max(0))
            self.run_extremes.append((low, high))

    def merge(self, other: "ChannelStatistics") -> None:
        """Take over the samples of `other`, which is used up."""
        if not self.rows:
            vars(self).update(vars(other))
        elif other.rows:
            self._slide_to(other._first_bin)
            other._slide_to(self._first_bin)
            self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
            self.energy, self._counts = self.energy + other.energy, self._counts + other._counts
            self.rows += other.rows
            room = _SAMPLES_WITH_EXTREMES - len(self.extremes)
            self.extremes += other.extremes[:room]
            self.run_extremes += other.run_extremes[:room]

    def histogram(self, factors: Array, importance: Array) -> Histogram:
        """Of all channels, each divided by its factor and counted by its importance."""
        channel, key = np.nonzero(self._counts)
        place = key % _BINS
        middles = (
            ((place + self._first_bin << _SHIFT) + (1 << _SHIFT - 1)).astype(np.int32).view(FLOAT32)
        )
        values = np.where(key < _BINS, middles, -middles) * (place > 0)
        values = np.clip(values, self.low[channel], self.high[channel]) / factors[channel]
        return _binned(values, self._counts[channel, key] * importance[channel])

    def tail(self, factors: Array, importance: Array, bounds: tuple[float, float]) -> Histogram:
        """What as many new samples would add beyond the extremes of each channel."""
        ends, gaps = np.stack([self.low, self.high]), self._gaps
        values = (ends + gaps * _TAIL[:, np.newaxis, np.newaxis]).clip(*bounds) / factors
        weights = np.broadcast_to((gaps != 0) * importance * _NEIGHBOURS / len(_TAIL), values.shape)
        return _binned(values.ravel(), weights.ravel())

    @functools.cached_property
    def _gaps(self) -> Array:
        """How far a new record will lie past the old: as far as the outermost third of the samples'
        extremes lie past the next, if the tail is exponential.
        """
        sizes = np.sort(np.abs(self.extremes), axis=0)  # [sample, side, channel]
        if not (count := len(sizes) // 3):
            return np.zeros(sizes.shape[1:])
        gaps: Array = (sizes[-count:] - sizes[-count - 1]).mean(axis=0, dtype=FLOAT64)
        return gaps * [[-1], [1]]

    def _slide_to(self, first_bin: int) -> None:
        if (shift := first_bin - self._first_bin) > 0:
            counts, merged = self._counts.reshape(-1, _BINS), min(shift + 1, _BINS)
            slid = np.zeros_like(counts)
            slid[:, 0] = counts[:, :merged].sum(axis=1)
            slid[:, 1 : 1 + _BINS - merged] = counts[:, merged:]
            self._counts, self._first_bin = slid.reshape(self._counts.shape), first_bin

    def _keys(self, rows: Array) -> Array:
        keys = _bin_of(rows)
        keys -= self._first_bin
        np.clip(keys, 0, _BINS - 1, out=keys)
        keys += (rows.view(np.int32) >> 31) & _BINS
        return keys


def _binned(values: Array, weights: Array) -> Histogram:
    keys = values.clip(-_LARGEST, _LARGEST).astype(FLOAT32).view(np.uint32) >> _SHIFT
    totals, moments = np.bincount(keys, weights), np.bincount(keys, weights * values)
    used = totals > 0
    return Histogram(moments[used] / totals[used], totals[used])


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
        """One tall product is far faster than many short ones, so rows wait for `flush`."""
        self._waiting.append(np.array(rows, order="C"))
        self.rows += len(rows)
        if sum(each.size for each in self._waiting) >= _WAITING_ELEMENTS:
            self.flush()

    def merge(self, other: "Moments") -> None:
        """Both must be flushed."""
        self.rows += other.rows
        with np.errstate(over="ignore", invalid="ignore"):
            self._first += other._first
            self._second += other._second

    def sums(self) -> tuple[Array, Array]:
        return np.asarray(self._first), np.asarray(self._second)

    def flush(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            with np.errstate(over="ignore", invalid="ignore"):
                self._first += rows.sum(axis=0)
                self._second += rows.T @ rows
