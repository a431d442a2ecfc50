"""The innermost loop: a run of elements, in vectors as wide as what is left of it allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numba.core import cgutils

from qwright.kernels.compiled.lanes import Lanes, Place

WIDTHS = (32, 8, 1)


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
        shared = read(Place(self.builder, self.first_parameter, 1))
        return lambda place: shared.pick([0] * place.width)
