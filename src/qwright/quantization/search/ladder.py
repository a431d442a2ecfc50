"""Put every step towards float in one order: the most noise removed for its cost comes first."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from qwright.quantization.search.ranking import Link, Offer, Raised, Ranking

PREFERENCES = ("speed", "size")
BOTH = "speed and size"  # which the default plan stands for, and so its repair
# What time and bytes count for, share against share.
_PRICES = {"speed": (1, 0.05), "size": (0.05, 1), BOTH: (1, 1)}
_UNKNOWN = 1e-4  # of the mean unit's noise: no prediction rules out that a unit does some harm

_Move: TypeAlias = tuple[tuple[Hashable, Offer], ...]


@dataclass(frozen=True)
class Rung:
    """A plan, as the table and the ranking foresee it."""

    move: _Move  # from the rung below
    noise: float
    time_share: float  # of all units in float
    growth: int  # bytes, over the default plan
    cost: float  # over the default plan's, in the preferred kind


class Ladder:
    """Rung 0 is the default plan. The top one is the last that quantizes anything and fits."""

    def __init__(self, ranking: Ranking, prefer: str, room: float = math.inf) -> None:
        offers = ranking.offers
        self._taken = {unit: own[0] for unit, own in offers.items()}
        self._links: dict[Hashable, list[Link]] = defaultdict(list)
        for link in ranking.links:
            for unit in link.units:
                self._links[unit].append(link)
        self._all_time = sum(own[-1].time for own in offers.values()) or 1
        all_bytes = sum(own[-1].nbytes for own in offers.values()) or 1
        time, size = _PRICES[prefer]
        self._prices = time / self._all_time, size / all_bytes
        self._floor = 0.0
        self._floor = _UNKNOWN * (self._totals(self._taken)[0] or 1) / max(1, len(offers))
        noise, spent, _ = self._totals(self._taken)
        self.rungs = [Rung((), noise, spent / self._all_time, 0, 0)]
        self.alternatives = {
            name: self._above(self.rungs[0], step)
            for name, step in ranking.alternatives.items()
            if not all((self._taken | dict(step))[unit].is_float for unit in offers)
        }
        self._build(list(_moves(ranking)), room)
        self.rungs[1:] = _without_detours(self.rungs[1:])

    def raised(self, rung: int) -> Raised:
        return {unit: o.option for below in self.rungs[: rung + 1] for unit, o in below.move}

    def _build(self, moves: list[_Move], room: float) -> None:
        near: dict[Hashable, dict[_Move, None]] = defaultdict(dict)  # whose worth a unit bears on
        for move in moves:
            for unit, _ in move:
                for other in (unit, *(u for link in self._links[unit] for u in link.units)):
                    near[other][move] = None
        worth = {move: self._worth(move) for move in moves}
        quantized = sum(not offer.is_float for offer in self._taken.values())
        while worth and worth[best := max(worth, key=worth.__getitem__)][0]:
            del worth[best]
            step, last = self._finer(best), self.rungs[-1]
            rung, floated = self._above(last, step), sum(o.is_float for o in step.values())
            if floated == quantized or rung.growth > room:
                continue
            quantized -= floated
            self._taken |= step
            self.rungs.append(rung)
            for move in (move for unit in step for move in near[unit] if move in worth):
                worth[move] = self._worth(move)

    def _above(self, last: Rung, step: Mapping[Hashable, Offer]) -> Rung:
        noise, time, nbytes = self._difference(step)
        return Rung(
            tuple(step.items()),
            max(last.noise + noise, self._floor),
            last.time_share + time / self._all_time,
            last.growth + nbytes,
            last.cost + self._cost(time, nbytes),
        )

    def _finer(self, move: _Move) -> dict[Hashable, Offer]:
        """The part of a move that is still a step up."""

        def fineness(offer: Offer) -> tuple[bool, bool, float]:
            return offer.is_float, not offer.is_coarse, -offer.noise

        return {unit: new for unit, new in move if fineness(new) > fineness(self._taken[unit])}

    def _worth(self, move: _Move) -> tuple[bool, bool, float]:
        """Moves that remove noise and cost nothing come first, the one that saves most leading."""
        noise, time, nbytes = self._difference(self._finer(move))
        cost = self._cost(time, nbytes)
        return noise < 0, cost < 0, -cost if cost < 0 else -noise / max(cost, 1e-9)

    def _cost(self, time: float, nbytes: int) -> float:
        return self._prices[0] * time + self._prices[1] * nbytes

    def _difference(self, step: Mapping[Hashable, Offer]) -> tuple[float, float, int]:
        old, new = self._totals({unit: self._taken[unit] for unit in step}), self._totals(step)
        return new[0] - old[0], new[1] - old[1], new[2] - old[2]

    def _totals(self, some: Mapping[Hashable, Offer]) -> tuple[float, float, int]:
        """The noise, time and bytes of these units and their links."""
        noise = sum(offer.noise + self._floor for offer in some.values() if not offer.is_float)
        time = sum(offer.time for offer in some.values())
        for link in dict.fromkeys(link for unit in some for link in self._links[unit]):
            coarse = [some.get(unit, self._taken[unit]).is_coarse for unit in link.units]
            noise += link.noise * any(coarse)
            time += link.time * (any(coarse) and (link.meets_float or not all(coarse)))
        return noise, time, sum(offer.nbytes for offer in some.values())


def _without_detours(rungs: Sequence[Rung]) -> list[Rung]:
    """Conversions can make a rung cost more than one above it, which is then the better."""
    kept: list[Rung] = []
    for rung in reversed(rungs):
        if kept and rung.cost >= kept[-1].cost:
            kept[-1] = replace(kept[-1], move=rung.move + kept[-1].move)
        else:
            kept.append(rung)
    return kept[::-1]


def _moves(ranking: Ranking) -> Iterator[_Move]:
    """Each unit alone, and all the units around a tensor together."""
    offers = ranking.offers
    yield from (((unit, offer),) for unit, own in offers.items() for offer in own[1:])
    for link in ranking.links:
        coarse = [unit for unit in link.units if offers[unit][0].is_coarse]
        for place in (1, -1):
            yield tuple((unit, offers[unit][place]) for unit in coarse)
