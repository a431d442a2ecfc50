"""Pair up the elements of two outputs whose length or order may differ."""

from collections.abc import Sequence

import numpy as np

from qwright.kernels.formats import Array

_FAR = 0.1  # of a row's power. Rows that differ by more are different things.
_MOST_ROWS = 4096
_ROUNDS = 4  # in each, the rows that are left pair up
_WINDOW, _HOP, _BANDS = 512, 64, 48
_DETOUR = 1e-3  # of a typical frame's power, so that equal costs keep to the diagonal


def match_rows(expected: Sequence[Array], found: Sequence[Array]) -> tuple[Array, Array]:
    """Return the indices of the rows that are each other's nearest, and near.

    Each array is one output as [rows, features]. Those that are not floats must be equal.
    """
    distance = np.zeros((min(len(expected[0]), _MOST_ROWS), min(len(found[0]), _MOST_ROWS)))
    if not distance.size:
        return np.zeros(0, int), np.zeros(0, int)
    for a, b in zip(expected, found, strict=True):
        a, b = a[:_MOST_ROWS], b[:_MOST_ROWS]
        if a.dtype.kind != "f":
            for x, y in zip(a.T, b.T, strict=True):
                distance[x[:, np.newaxis] != y] = np.inf
            continue
        a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (a, b))
        scale = np.sqrt(np.square(a).mean(axis=0) * a.shape[1])
        scale[scale == 0] = 1
        distance += _squared_distances(a / scale, b / scale) / len(expected)
    # Of equal rows, each takes the one in its own place.
    distance += 1e-12 * np.abs(np.subtract.outer(*map(np.arange, distance.shape)))
    rows, partners = np.arange(len(distance)), np.full(len(distance), -1)
    for _ in range(_ROUNDS):
        nearest = distance.argmin(axis=1)
        is_pair = (distance.argmin(axis=0)[nearest] == rows) & (distance[rows, nearest] < _FAR)
        partners[is_pair] = nearest[is_pair]
        distance[is_pair], distance[:, nearest[is_pair]] = np.inf, np.inf
    rest = np.arange(_MOST_ROWS, min(len(expected[0]), len(found[0])))  # stay in their order
    return np.append(rows[partners >= 0], rest), np.append(partners[partners >= 0], rest)


def warp(expected: Array, found: Array) -> Array:
    """Return the frame of `found` for each frame of `expected`, by dynamic time warping.

    Both are [frames, features]. A frame may be repeated, or one left out.
    """
    even: Array = np.linspace(0, len(found) - 1, len(expected)).round().astype(int)
    if max(len(expected), len(found)) > _MOST_ROWS:
        halves = warp(expected[::2], found[::2])
        doubled = 2 * halves.repeat(2)[: len(even)] + np.arange(len(even)) % 2
        return np.asarray(doubled.clip(max=len(found) - 1))
    a, b = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (expected, found))
    costs, detour = _squared_distances(a, b), _DETOUR * np.square(a).sum(axis=1).mean()
    total, steps = np.full(len(b) + 2, np.inf), np.zeros(costs.shape, np.int8)
    total[2] = costs[0, 0]
    for index in range(1, len(a)):
        options = np.stack([total[2:] + detour, total[1:-1], total[:-2] + detour])
        steps[index] = options.argmin(axis=0)
        total[2:] = options.min(axis=0) + costs[index]
    if total[-1] == np.inf:  # it is over twice as long
        return even
    path = np.full(len(a), len(b) - 1)
    for index in range(len(a) - 1, 0, -1):
        path[index - 1] = path[index] - steps[index, path[index]]
    return path


def aligned_spectra(expected: Array, found: Array) -> tuple[Array, Array]:
    """Return two sounds' magnitude spectra as [frames, bands], the second warped to the first."""
    hop = _HOP * (1 + max(expected.size, found.size) // (_HOP * _MOST_ROWS // 2))
    a, b = _spectrum(expected, hop), _spectrum(found, hop)
    return a, b[warp(np.sqrt(a), np.sqrt(b))]


def edit_distance(expected: Array, found: Array) -> int:
    """Return how many tokens must be inserted, deleted or replaced."""
    places = np.arange(len(found) + 1)
    row = places
    for count, token in enumerate(expected, 1):
        row = np.append(count, np.minimum(row[1:] + 1, row[:-1] + (found != token)))
        row = np.minimum.accumulate(row - places) + places
    return int(row[-1])


def _spectrum(sound: Array, hop: int) -> Array:
    """The bands widen with frequency, as the ear's do."""
    padded = np.pad(sound.astype(np.float32).ravel(), _WINDOW // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[::hop]
    starts = np.unique(np.geomspace(4, _WINDOW // 2 + 4, _BANDS, endpoint=False).astype(int) - 4)
    with np.errstate(all="ignore"):
        power = np.square(np.abs(np.fft.rfft(frames * np.hanning(_WINDOW))))
        return np.sqrt(np.add.reduceat(power, starts, axis=1))


def _squared_distances(a: Array, b: Array) -> Array:
    lengths = np.add.outer(np.square(a).sum(axis=1), np.square(b).sum(axis=1))
    return np.asarray(np.maximum(lengths - 2 * a @ b.T, 0))
