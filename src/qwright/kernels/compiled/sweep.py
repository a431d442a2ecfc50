"""The innermost loop: a run of elements, in vectors as wide as what is left of it allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from qwright.kernels.compiled.lanes import WIDEST, Lanes, Place

WIDTHS = (WIDEST, 8, 1)
_ACCUMULATOR_WIDTH = _SHARED_WIDTH = 8


class _Repeated(Place):
    """One element, in every lane before it is decoded.

    Decoded alone, it is merged into a used register, and each run then waits for the one before.
    """

    def load(self, array: Any, bits: int) -> Lanes:
        return Place(self.builder, self.index, 1).load(array, bits).pick([0] * self.width)


@dataclass(frozen=True)
class Sweep:
    """`count` elements from `start` on, which share a parameter or, `by_row`, have one each."""

    builder: Any
    by_row: bool
    start: Any
    count: Any
    first_parameter: Any

    def __iter__(self) -> Iterator[Place]:
        """Emit a loop for each width. What the caller emits meanwhile is that loop's body."""
        builder, number = self.builder, self.count.type
        done = number(0)
        for width in WIDTHS:
            whole = builder.and_(self.count, number(-width))
            with cgutils.for_range_slice(builder, done, whole, number(width)) as (offset, _):
                yield Place(builder, builder.add(self.start, offset), width)
            done = whole

    def parameter_of(self, place: Place) -> Place:
        offset = self.builder.sub(place.index, self.start)
        return Place(self.builder, self.builder.add(self.first_parameter, offset), place.width)

    def parameter(self, read: Callable[[Place], Lanes]) -> Callable[[Place], Lanes]:
        """A parameter for each place. One that the run shares is read once, before the loops."""
        if self.by_row:
            return lambda place: read(self.parameter_of(place))
        shared = read(_Repeated(self.builder, self.first_parameter, _SHARED_WIDTH))
        return lambda place: shared.pick([lane % shared.width for lane in range(place.width)])


class Accumulator:
    """Combines values into the parameter that they belong to, in an array of 32-bit `element`."""

    def __init__(
        self,
        sweep: Sweep,
        array: Any,
        element: Any,
        combine: Callable[[Lanes, Lanes], Lanes],
        identity: float,
    ) -> None:
        self._sweep, self._array, self._element = sweep, array, element
        self._combine, self._identity = combine, identity
        start = ir.VectorType(element, _ACCUMULATOR_WIDTH)([element(identity)] * _ACCUMULATOR_WIDTH)
        self._running = cgutils.alloca_once_value(sweep.builder, start)

    def add(self, place: Place, values: Lanes) -> None:
        if self._sweep.by_row:
            self._merge(self._sweep.parameter_of(place), values)
            return
        total = self._combine(self._so_far(), self._folded(values, _ACCUMULATOR_WIDTH))
        place.builder.store(total.value, self._running)

    def finish(self) -> None:
        if not self._sweep.by_row:
            shared = Place(self._sweep.builder, self._sweep.first_parameter, 1)
            self._merge(shared, self._folded(self._so_far(), 1))

    def _so_far(self) -> Lanes:
        return Lanes(self._sweep.builder, self._sweep.builder.load(self._running))

    def _folded(self, values: Lanes, width: int) -> Lanes:
        while values.width > width:
            half = values.width // 2
            values = self._combine(values.pick(range(half)), values.pick(range(half, 2 * half)))
        return values.pick([min(lane, values.width) for lane in range(width)], self._identity)

    def _merge(self, place: Place, values: Lanes) -> None:
        stored = place.load(self._array, 32).cast("bitcast", self._element)
        place.store(self._array, self._combine(stored, values))
