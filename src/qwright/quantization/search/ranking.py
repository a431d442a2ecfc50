"""What each format tells the search: the finer ways to run each piece of a model."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from qwright.quantization.samples import Samples
from qwright.quantization.search.twin import Twin
from qwright.report import Change, Decline
from qwright.runtime.session import RunError

RAISED = "it stays in float to reach the goal"

Raised: TypeAlias = Mapping[Hashable, Any]  # the option of each unit that has left the default plan


@dataclass(frozen=True, eq=False)
class Offer:
    """One way to run a unit: a layer, or the few that have to change together."""

    option: object  # which only the format reads
    noise: float  # at the model's outputs
    time: float  # by the target's table
    nbytes: int
    is_float: bool = False
    is_coarse: bool = False  # it keeps the tensors that it is linked by in 8-bit codes


@dataclass(frozen=True, eq=False)
class Link:
    """A tensor between units. It is noisy while any of them is coarse."""

    units: Sequence[Hashable]
    noise: float
    time: float  # to convert it, while some are coarse and some are not
    meets_float: bool = False  # a float operator reads or writes it, whatever the plan


@dataclass(frozen=True)
class Ranking:
    offers: Mapping[Hashable, Sequence[Offer]]  # each unit's first is the default, its last float
    links: Sequence[Link] = field(default_factory=list)
    # Whole plans that are always candidates, by name.
    alternatives: Mapping[str, Mapping[Hashable, Offer]] = field(default_factory=dict)


@dataclass(frozen=True)
class Lab:
    """What a format may use to rank its units."""

    samples: Samples
    scratch: Path
    noise_of: Callable[[Raised], float]  # builds a whole model and runs it
    warnings: list[str]

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Go on without a measurement that the runtime refuses, as it does in an old opset."""
        try:
            yield
        except RunError as error:
            self.warnings.append(f"The layers were ranked without measuring them: {error}.")


class Format(Protocol):
    """A default plan for one model, with all that was observed to make it."""

    def rank(self, lab: Lab) -> Ranking: ...

    def carry_out(self, raised: Raised, twin: Twin) -> tuple[list[Change], list[Decline]]:
        """Edit `twin.model`."""
        ...
