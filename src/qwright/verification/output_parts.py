"""Split an output where its values differ in scale, so that a loud part cannot hide the rest."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qwright.kernels.formats import Array

_LOUD = 50.0  # a mask's constant is at least this large
_EMPTY_OCTAVES = 3  # between it and the other values
_GAP = 100.0  # in power, between the quietest channel of one part and the loudest of the next
_SMALLEST_SHARE = 1 / 16  # of the channels
_FEWEST_VALUES = 4  # any single value may lie near 0 by chance
# A mean is taken out where what varies about it has less than this share of the power.
_STEADY, _STEADY_CHANNELS = 1e-2, 1e-4
_ONLY_ROUNDING = 1e-11


@dataclass(frozen=True, eq=False)
class OutputParts:
    """Each of the sizes in `loud` begins a part. Smaller values go by their index on `axis`."""

    loud: tuple[float, ...] = ()  # the largest first
    axis: int = -1
    groups: Array | None = None  # the part of each index
    centres: Array | None = None  # what is constant at each index

    @staticmethod
    def of(arrays: Sequence[Array]) -> "OutputParts":
        """Find the parts of an output from some samples, which hold NaN where nothing counts."""
        arrays = [np.atleast_1d(array) for array in arrays if array.size]
        if len({array.ndim for array in arrays}) != 1:
            return OutputParts()
        loud, rank = _loud_sizes(arrays), arrays[0].ndim
        arrays = [
            np.where(np.abs(array) < min(loud, default=np.inf), array, np.nan) for array in arrays
        ]
        axes = [a for a in range(rank) if len({array.shape[a] for array in arrays}) == 1]
        channels = {axis: _Channels.of(arrays, axis) for axis in axes if axis or rank == 1}
        groups = {axis: found.groups() for axis, found in channels.items()}
        # Of axes that part it alike, the last is the likeliest to hold features.
        axis = max(reversed(groups), key=lambda a: groups[a].max(), default=None)
        if axis is None:
            whole = _Channels.of([array.reshape(1, -1) for array in arrays], 0)
            return OutputParts(loud, centres=whole.centres(np.zeros(1, int)))
        parts = OutputParts(loud, axis, centres=channels[axis].centres(groups[axis]))
        return replace(parts, groups=groups[axis]) if groups[axis].any() else parts

    @property
    def count(self) -> int:
        return len(self.loud) + (1 if self.groups is None else int(self.groups.max()) + 1)

    @property
    def is_mixed(self) -> bool:
        return self.count > 1

    def split(
        self, expected: Array, found: Array, kept: Array | None
    ) -> Iterator[tuple[Array, Array]]:
        """Yield both tensors' values in each part, without the places that are not `kept`."""
        if self.count == 1 and self.centres is None and kept is None:
            yield expected, found
            return
        places = np.broadcast_to(True if kept is None else kept, expected.shape)
        for size in self.loud:
            is_loud = np.abs(expected) >= size
            yield expected[places & is_loud], found[places & is_loud]
            places = places & ~is_loud
        if (centres := self._along(self.centres, expected)) is not None:
            expected, found = expected - centres, found - centres
        groups = self._along(self.groups, expected)
        for group in range(self.count - len(self.loud)):
            own = places & ((0 if groups is None else groups) == group)
            yield expected[own], found[own]

    def describe(self, part: int) -> str | None:
        """Say what one part holds, unless that is the whole output as it is."""
        if (group := part - len(self.loud)) < 0:
            return f"the values of {self.loud[part]:.2g} and more in size"
        words = [f"the values under {size:.2g} in size" for size in self.loud[-1:]]
        members = slice(None) if self.groups is None else self.groups == group
        if self.groups is not None:
            indices = np.flatnonzero(self.groups == group)
            is_run = indices[-1] - indices[0] + 1 == len(indices) > 1
            which = f"{indices[0]} to {indices[-1]}" if is_run else f"{len(indices):,} indices"
            words.append(f"{which if len(indices) > 1 else indices[0]} on axis {self.axis}")
        if self.centres is not None and self.centres[members].any():
            words.append("what varies about the mean")
        return ", ".join(words) or None

    def _along(self, by_index: Array | None, array: Array) -> Array | None:
        if by_index is None or len(by_index) == 1:
            return None if by_index is None else by_index.reshape(())
        if array.ndim <= self.axis or array.shape[self.axis] != len(by_index):
            return None
        return by_index.reshape(-1, *[1] * (array.ndim - 1 - self.axis))


def _loud_sizes(arrays: Sequence[Array]) -> tuple[float, ...]:
    """Return the sizes from which values stand apart from all smaller ones, as masked logits do."""
    found: tuple[float, ...] = ()
    counts = np.zeros(2048, np.int64)  # by exponent
    for array in arrays:
        sizes = np.abs(array[np.isfinite(array) & (array != 0)])
        counts += np.bincount(np.frexp(sizes)[1].clip(-1023, 1024) + 1023, minlength=2048)
    for below, above in itertools.pairwise(np.flatnonzero(counts)):
        start = math.ldexp(1, int(above) - 1024)
        is_apart = above - below > _EMPTY_OCTAVES and counts[:above].sum() >= _FEWEST_VALUES
        if is_apart and 2 * start > _LOUD:
            found = (start / 2, *found)
    return found


@dataclass(frozen=True)
class _Channels:
    """Sums over all samples, for each index of one axis."""

    count: Array
    nonzero: Array
    total: Array
    energy: Array

    @staticmethod
    def of(arrays: Sequence[Array], axis: int) -> "_Channels":
        sums = np.zeros((4, arrays[0].shape[axis]))
        for array in arrays:
            others = tuple(a for a in range(array.ndim) if a != axis)
            counts = ~np.isnan(array)
            values = np.where(counts, array, 0).astype(np.float64)
            with np.errstate(over="ignore"):
                sums += [x.sum(axis=others) for x in (counts, values != 0, values, values**2)]
        return _Channels(*sums)

    def groups(self) -> Array:
        """Return each index's part, the loudest first. A few stray or dead channels form none."""
        power = self.energy / np.maximum(self.count, 1)
        order = np.argsort(-power, kind="stable")
        order = order[power[order] > 0]
        groups = np.zeros(len(power), int)
        gaps = 1 + np.flatnonzero(power[order[:-1]] > _GAP * power[order[1:]])
        for start, stop in itertools.pairwise([*gaps, len(order)]):
            members = order[start:stop]
            is_active = self.nonzero[members].sum() >= max(
                _FEWEST_VALUES, self.count[members].sum() / 2
            )
            is_at_an_end = len(members) in (members.max() + 1, len(power) - members.min())
            if is_active and (is_at_an_end or len(members) >= _SMALLEST_SHARE * len(power)):
                groups[order[start:]] += 1
        return groups

    def centres(self, groups: Array) -> Array | None:
        """Return the means that dwarf what varies about them, of each part or of each index."""
        centres = np.zeros(len(groups))
        for group in range(groups.max() + 1):
            own = groups == group
            count, total, energy = self.count[own], self.total[own], self.energy[own].sum()
            options = (
                (total / np.maximum(count, 1), count.min(), _STEADY_CHANNELS),
                (total.sum() / max(count.sum(), 1), count.sum(), _STEADY),
            )
            for means, values, share in options:
                varying = energy - (means * total).sum()
                if values >= _FEWEST_VALUES and _ONLY_ROUNDING * energy < varying < share * energy:
                    centres[own] = means
                    break
        return centres if centres.any() else None
