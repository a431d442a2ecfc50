"""What is kept of a tensor over any number of samples, in memory that does not grow with them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qwright.kernels.formats import FLOAT32, FLOAT64, Array

_SHIFT = 20  # a float32's exponent and three bits more: eight bins to an octave
_BINS = 8 * 20  # for each sign, down from the largest value so far. The first counts as 0.
_SAMPLES_WITH_EXTREMES = 64
_TAIL = -np.log1p(-(np.arange(8) + 0.5) / 8)  # evenly spaced quantiles of an exponential
_NEIGHBOURS = 4  # a value that is clipped takes some beside it along
_LARGEST = float(np.finfo(FLOAT32).max)
_LARGEST_ROW = 4  # times the energy of a sample's median row
_HUGE = 1e12  # which stands for NaN in a range, and can still be squared


@dataclass(frozen=True)
class Histogram:
    values: Array
    weights: Array

    def plus(self, other: "Histogram") -> "Histogram":
        return Histogram(
            np.append(self.values, other.values), np.append(self.weights, other.weights)
        )


class ChannelStatistics:
    """A histogram for each channel on a log scale, so that channels can be rescaled afterwards.

    The sums are of typical rows, since an error in an outlier token matters no more than in others.
    """

    def __init__(self, block_size: int = 0, *, is_image: bool = False) -> None:
        self.rows, self._block_size, self._is_image = 0, block_size, is_image
        self.block_peaks = np.zeros(())  # the sum over rows of each block's largest square
        self.extremes: list[tuple[Array, Array]] = []  # of each of the first samples, by channel
        self.run_extremes: list[tuple[Array, Array]] = []  # with padding, as a dynamic range has it
        self._first_bin = 0

    @staticmethod
    def of(arrays: Sequence[Array]) -> "ChannelStatistics":
        """The inverse of `arrays`."""
        found, (counts, (low, high), (total, energy), peaks, bins, *extremes) = (
            ChannelStatistics(),
            arrays,
        )
        found.rows, found._first_bin = map(int, counts)
        found.low, found.high, found.total, found.energy = low, high, total, energy
        found.block_peaks, found._counts = peaks, bins
        found.extremes, found.run_extremes = ([(a, b) for a, b in each] for each in extremes)
        return found

    def arrays(self) -> list[Array]:
        if not self.rows:
            return []
        sizes = (self.rows, self._first_bin), (self.low, self.high), (self.total, self.energy)
        return list(
            map(
                np.asarray,
                (*sizes, self.block_peaks, self._counts, self.extremes, self.run_extremes),
            )
        )

    @property
    def peak(self) -> Array:
        """The largest magnitude in each channel."""
        return np.asarray(np.maximum(self.high, -self.low))

    @functools.cached_property
    def mean(self) -> Array:
        return np.asarray(self.total / self.rows, FLOAT32)

    @property
    def elements(self) -> int:
        return self.rows and self.rows * len(self.low)

    def add(self, rows: Array, hidden: Array | None = None) -> None:
        """Add one sample's values, with channels along the second axis.

        The `hidden` rows are its padding, which may hold anything.
        """
        from qwright.kernels.compiled.histogram import count

        rows = rows.astype(FLOAT32, copy=False)
        low, high = rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)
        if not np.isfinite([low, high]).all():
            rows = finite(rows)
            low, high = rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)
        if not self.rows:
            self.low, self.high = low, high
            self.total, self.energy = np.zeros((2, len(low)), FLOAT64)
            self._counts = np.zeros((len(low), 2 * _BINS), FLOAT32)
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self._slide_to(int(_bin_of(np.maximum(high, -low).max())) + 1 - _BINS)
        laid_out = rows.T[np.newaxis] if rows.T.flags.c_contiguous else rows[..., np.newaxis]
        counts = self._counts.reshape(len(low), 2, _BINS)
        count(np.ascontiguousarray(laid_out), _SHIFT, self._first_bin, counts)
        if not self._is_image:
            rows = without_outlier_rows(rows)
            self.total = self.total + rows.sum(axis=0, dtype=FLOAT64)
        is_huge = self.peak.max() > _HUGE
        self.energy += np.einsum("rc,rc->c", rows, rows, dtype=FLOAT64 if is_huge else None)
        if self._block_size:
            peaks = np.abs(rows).reshape(len(rows), -1, self._block_size).max(axis=2)
            self.block_peaks = self.block_peaks + np.square(peaks, dtype=FLOAT64).sum(axis=0)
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
            self.rows, self.block_peaks = (
                self.rows + other.rows,
                self.block_peaks + other.block_peaks,
            )
            self.total = self.total + other.total
            room = _SAMPLES_WITH_EXTREMES - len(self.extremes)
            self.extremes += other.extremes[:room]
            self.run_extremes += other.run_extremes[:room]

    def histogram(self, factors: Array, importance: Array) -> Histogram:
        """Return one for all channels, each divided by its factor and counted by its importance."""
        channel, key = np.nonzero(self._counts)
        place = key % _BINS
        middles = (
            ((place + self._first_bin << _SHIFT) + (1 << _SHIFT - 1)).astype(np.int32).view(FLOAT32)
        )
        values = np.where(key < _BINS, middles, -middles) * (place > 0)
        values = np.clip(values, self.low[channel], self.high[channel]) / factors[channel]
        return _binned(values, self._counts[channel, key] * importance[channel])

    def tail(self, factors: Array, importance: Array, bounds: tuple[float, float]) -> Histogram:
        """Return what as many new samples would add beyond the extremes of each channel."""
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


def _binned(values: Array, weights: Array) -> Histogram:
    keys = values.clip(-_LARGEST, _LARGEST).astype(FLOAT32).view(np.uint32) >> _SHIFT
    totals, moments = np.bincount(keys, weights), np.bincount(keys, weights * values)
    used = totals > 0
    return Histogram(moments[used] / totals[used], totals[used])


def _bin_of(values: Array) -> Array:
    bins: Array = (values.view(np.int32) >> _SHIFT) & (0x7FFFFFFF >> _SHIFT)
    return bins


def finite(rows: Array) -> Array:
    """Return float32 with 0 in place of NaN and infinity: every range holds 0 in any case."""
    rows = rows.astype(FLOAT32, copy=False)
    is_finite = np.isfinite(rows)
    return rows if is_finite.all() else np.where(is_finite, rows, FLOAT32.type(0))


def without_outlier_rows(rows: Array) -> Array:
    """Scale outlier rows down. A language model's first token can outweigh all the others."""
    energy = np.einsum("rc,rc->r", rows, rows, dtype=FLOAT64)
    most = _LARGEST_ROW * np.median(energy)
    if not 0 < most < energy.max():
        return rows
    levelled: Array = rows * np.sqrt(most / np.maximum(energy, most)).astype(FLOAT32)[:, np.newaxis]
    return levelled
