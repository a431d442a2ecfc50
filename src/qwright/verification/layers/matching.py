"""Find each tensor's twin: by its name if names mean the same in both models, or by its values."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qwright.kernels.formats import FLOAT32, Array
from qwright.verification.layers.noise import counted_places
from qwright.verification.layers.points import Point
from qwright.verification.layers.side import Side
from qwright.verification.layers.twins import Pair, Twin
from qwright.verification.layers.vetting import is_doubtful, vetted

_SKETCH = 1024  # elements by which a tensor is known
_FEWEST = 8  # elements in which a likeness is no accident
_FARTHEST = 0.5  # cost, which is mostly 1 less the correlation
_ROUNDS, _SHORTLIST, _POLLED, _BLOCK = 4, 4, 64, 256


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    values: Array


Sketches = Mapping[Point, Sketch]


def match(pair: Pair) -> dict[str, Twin]:
    """On the first sample.

    Behind a bad layer the two models' values part ways. So each round runs the original's nodes on
    the twins known so far, and looks for what those give.
    """
    ours = _sketches(pair.original, pair.points.values())
    theirs = _sketches(pair.result, pair.result.points)
    named = _by_name(ours, theirs)
    taken = {twin.result for twin in named.values()}
    free = {point: sketch for point, sketch in theirs.items() if point not in taken}
    plain = list(_likenesses({p: s for p, s in ours.items() if p.tail not in named}, free))
    twins = named | _assigned(plain)
    for rounds_left in reversed(range(_ROUNDS)):
        local, doubted = {}, set()
        for _, name, array in pair.local_values(twins, pair.points, [0]):
            if name not in named and array.size:
                local[pair.points[name]] = _sketch(pair.points[name], array)
            if name in twins and is_doubtful(pair, twins[name], array):
                doubted.add(name)
        local = {point: local[point] for point in ours if point in local}
        better = named | _assigned([*plain, *_likenesses(local, free)])
        if not rounds_left or _partners(better) == _partners(twins):
            break
        twins = better
    return vetted(pair, {name: twins[name] for name in pair.points if name in twins}, doubted)


def _partners(twins: Mapping[str, Twin]) -> dict[str, Point]:
    return {name: twin.result for name, twin in twins.items()}


def _sketches(side: Side, points: Iterable[Point]) -> dict[Point, Sketch]:
    arrays = ((point, side.real(point, 0)) for point in points)
    return {p: _sketch(p, array) for p, array in arrays if array is not None and array.size}


def _sketch(point: Point, array: Array) -> Sketch:
    values = array.ravel()[_places(array.size)]
    if (places := counted_places(point, values)) is not None:
        values = np.where(places, values, 0)
    return Sketch(array.shape, values.astype(FLOAT32))


@functools.lru_cache(maxsize=64)
def _places(size: int) -> Array:
    return np.random.default_rng(0).choice(size, min(size, _SKETCH), replace=False)


def _by_name(ours: Sketches, theirs: Sketches) -> dict[str, Twin]:
    """Only the outputs, if values say that the inner names were given anew, like `t1` and `t2`."""
    known = {name: point for point in theirs for name in point.names}
    twins = {}
    for point, sketch in ours.items():
        other = next((known[name] for name in point.names if name in known), None)
        if other is not None and theirs[other].shape == sketch.shape:
            twins[point.tail] = Twin(point, other, is_named=True)
    votes = 0
    for twin in list(twins.values())[:: len(twins) // _POLLED + 1]:
        sketch = ours[twin.original]
        rivals = [point for point in theirs if theirs[point].shape == sketch.shape]
        costs = _costs(_Stack([sketch]), _Stack([theirs[point] for point in rivals]))[0]
        if costs.min() < _FARTHEST / 10:
            votes += 1 if costs[rivals.index(twin.result)] < 10 * costs.min() + 1e-4 else -1
    return {
        name: twin
        for name, twin in twins.items()
        if votes >= 0 or twin.original.values[-1].is_graph_output()
    }


class _Stack:
    def __init__(self, sketches: Sequence[Sketch]) -> None:
        rows = np.stack([sketch.values for sketch in sketches]).astype(np.float64)
        self.mean = rows.mean(axis=1)
        rows -= self.mean[:, np.newaxis]
        self.spread = rows.std(axis=1)
        self.unit = np.nan_to_num(rows / self.spread[:, np.newaxis]).astype(FLOAT32)


def _costs(ours: _Stack, theirs: _Stack) -> Array:
    """A wrong scale costs little, since that is just what a bad layer may have."""
    correlation = ours.unit @ theirs.unit.T / ours.unit.shape[1]
    a, b = ours.spread[:, np.newaxis], theirs.spread
    squared = (ours.mean[:, np.newaxis] - theirs.mean) ** 2 + (a - b) ** 2
    apart = np.nan_to_num(squared / (squared + a * b), nan=1)
    costs: Array = np.maximum(1 - correlation, 0) + 0.1 * apart
    return costs


def _likenesses(ours: Sketches, theirs: Sketches) -> Iterator[tuple[float, Point, Point]]:
    groups: dict[tuple[int, ...], tuple[list[Point], list[Point]]] = defaultdict(lambda: ([], []))
    for side, sketches in enumerate((ours, theirs)):
        for point, sketch in sketches.items():
            if sketch.values.size >= _FEWEST:
                groups[sketch.shape][side].append(point)
    for points, rivals in groups.values():
        if not points or not rivals:
            continue
        stack = _Stack([theirs[point] for point in rivals])
        operators = np.array([point.operator for point in rivals])
        for start in range(0, len(points), _BLOCK):
            block = points[start : start + _BLOCK]
            for point, row in zip(
                block, _costs(_Stack([ours[p] for p in block]), stack), strict=True
            ):
                near = np.flatnonzero(row < _FARTHEST)
                costs = np.where(operators[near] == point.operator, row[near], 2 * row[near] + 1e-5)
                for index in np.argsort(costs, kind="stable")[:_SHORTLIST]:
                    yield float(costs[index]), point, rivals[near[index]]


def _assigned(likenesses: Sequence[tuple[float, Point, Point]]) -> dict[str, Twin]:
    """The likest pairs go first, so that a tensor without a twin cannot take its neighbour's."""
    twins, taken = dict[str, Twin](), set[Point]()
    for _, point, other in sorted(likenesses, key=lambda likeness: likeness[0]):
        if point.tail not in twins and other not in taken:
            twins[point.tail] = Twin(point, other)
            taken.add(other)
    return twins
