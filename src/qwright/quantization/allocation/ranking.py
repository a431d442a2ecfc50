"""What a format tells the allocator: the schemes that each piece of a model may have."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from qwright.quantization.plan import Choice

# The choices of each unit that has left the plan that it started from.
Upgrades: TypeAlias = Mapping[Hashable, Sequence[Choice]]

_RUINOUS = 1e9


@dataclass(frozen=True, eq=False)
class Offer:
    """One way to run a unit: a layer, or the few that have to change together."""

    choices: Sequence[Choice]
    loss: float  # the task's, as predicted
    time: float  # by the target's table
    nbytes: int
    is_float: bool = False
    is_coarse: bool = False  # it keeps the tensors that it is linked by in 8 bits

    def __post_init__(self) -> None:
        _bound_loss(self)


@dataclass(frozen=True, eq=False)
class Link:
    """A tensor between units. It adds its loss while any of them is coarse."""

    units: Sequence[Hashable]
    loss: float
    time: float  # to convert it, while some are coarse and some are not
    meets_float: bool = False  # a float operator reads or writes it, whatever the plan

    def __post_init__(self) -> None:
        _bound_loss(self)


def _bound_loss(priced: Offer | Link) -> None:
    """A prediction that overflowed must still sort, and be subtracted."""
    if not priced.loss < _RUINOUS:
        object.__setattr__(priced, "loss", _RUINOUS)


@dataclass(frozen=True)
class Ranking:
    offers: Mapping[Hashable, Sequence[Offer]]  # each unit starts at its first; its last is float
    links: Sequence[Link] = field(default_factory=list)
    # Whole plans that a search always considers, by name.
    alternatives: Mapping[str, Mapping[Hashable, Offer]] = field(default_factory=dict)

    def starting_at(self, upgrades: Upgrades) -> "Ranking":
        """Return it with each upgraded unit's offer moved to the front."""
        offers = {
            unit: sorted(own, key=lambda offer: offer.choices is not upgrades.get(unit))
            for unit, own in self.offers.items()
        }
        return replace(self, offers=offers)
