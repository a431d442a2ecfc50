"""Put every step to a higher precision in one order: the most loss removed for its cost first."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from qwright.quantization.allocation.ranking import Link, Offer, Ranking, Upgrades

PREFERENCES = ("speed", "size")
BOTH = "speed and size"  # which the default plan stands for, and so its repair
# What time and bytes count for, share against share.
_PRICES = {"speed": (1, 0.05), "size": (0.05, 1), BOTH: (1, 1)}
_UNKNOWN = 1e-4  # of the mean unit's loss: no prediction rules out that a unit adds some
_MANY_NEIGHBOURS = 32  # past which a step's worth is updated only when its turn comes

_Move: TypeAlias = tuple[tuple[Hashable, Offer], ...]


@dataclass(frozen=True)
class Budget:
    """How far a ladder may climb. Time and bytes are over those of its first rung."""

    prefer: str
    time: float = math.inf
    nbytes: float = math.inf
    enough: float = 0  # a loss that no step which costs anything need go under
    least_gain: float = 0  # the share of the loss that a step must remove
    allows: Callable[[Offer], bool] = lambda _: True
    counts_savings: bool = True  # the conversions that a step does away with pay for it


@dataclass(frozen=True)
class Rung:
    """A plan, as the target's table and the sensitivities predict it."""

    move: _Move  # from the rung below
    loss: float
    time_share: float  # of all units in float
    growth: int  # bytes, over the first rung's
    cost: float  # over the first rung's, in the preferred kind


class _Difference(NamedTuple):
    loss: float
    time: float
    nbytes: int


def allocate(ranking: Ranking, budgets: Iterable[Budget]) -> Upgrades:
    """Return the most accurate plan that these budgets buy, one after the other."""
    upgrades: Upgrades = {}
    for budget in budgets:
        ladder = Ladder(ranking.starting_at(upgrades), budget)
        upgrades = {**upgrades, **ladder.upgrades(len(ladder.rungs) - 1)}
    return upgrades


class Ladder:
    """Rung 0 has each unit's first offer. The top one still quantizes something, and fits."""

    def __init__(self, ranking: Ranking, budget: Budget) -> None:
        offers, self._budget = ranking.offers, budget
        self._taken = {unit: own[0] for unit, own in offers.items()}
        self._links: dict[Hashable, list[Link]] = defaultdict(list)
        for link in ranking.links:
            for unit in link.units:
                self._links[unit].append(link)
        self._coarse = {x: sum(self._taken[u].is_coarse for u in x.units) for x in ranking.links}
        self._all_time = sum(own[-1].time for own in offers.values()) or 1
        all_bytes = sum(own[-1].nbytes for own in offers.values()) or 1
        time, size = _PRICES[budget.prefer]
        self._prices = time / self._all_time, size / all_bytes
        shares = [_share_of(link, count) for link, count in self._coarse.items()]
        shares += [(offer.loss, offer.time) for offer in self._taken.values()]
        loss, spent = sum(share[0] for share in shares), sum(share[1] for share in shares)
        self._floor = _UNKNOWN * (loss or 1) / max(1, len(offers))
        self._quantized = sum(not offer.is_float for offer in self._taken.values())
        self.rungs = [Rung((), loss + self._floor * self._quantized, spent / self._all_time, 0, 0)]
        self.alternatives = {
            name: self._above(self.rungs[0], step)
            for name, step in ranking.alternatives.items()
            if not all(step.get(unit, offer).is_float for unit, offer in self._taken.items())
        }
        moves = (m for m in _moves(ranking) if m and all(budget.allows(new) for _, new in m))
        self._climb(list(moves))
        self.rungs[1:] = _without_detours(self.rungs[1:])

    def upgrades(self, rung: int) -> Upgrades:
        return {unit: new.choices for below in self.rungs[: rung + 1] for unit, new in below.move}

    def _climb(self, moves: Sequence[_Move]) -> None:
        involving: dict[Hashable, list[int]] = defaultdict(list)
        for index, move in enumerate(moves):
            for unit, _ in move:
                involving[unit].append(index)
        queue = sorted((self._priority(move), index) for index, move in enumerate(moves))
        while queue:
            stated, index = heapq.heappop(queue)
            if (priority := self._priority(moves[index])) != stated:
                heapq.heappush(queue, (priority, index))
            elif self._take(step := self._finer(moves[index])):
                links = {x for u in step for x in self._links[u] if len(x.units) < _MANY_NEIGHBOURS}
                near = {*step, *(unit for link in links for unit in link.units)}
                for other in {other for unit in near for other in involving[unit]}:
                    heapq.heappush(queue, (self._priority(moves[other]), other))

    def _take(self, step: Mapping[Hashable, Offer]) -> bool:
        """Add a rung, if the step is worth one and fits the budget."""
        budget, last, gain = self._budget, self.rungs[-1], -self._difference(step).loss
        rung, floated = self._above(last, step), sum(offer.is_float for offer in step.values())
        is_enough = last.loss - self._floor * self._quantized < budget.enough
        if (
            gain <= budget.least_gain * last.loss
            or (is_enough and rung.cost > last.cost)
            or floated == self._quantized
            or rung.growth > budget.nbytes
            or (rung.time_share - self.rungs[0].time_share) * self._all_time > budget.time
        ):
            return False
        self._coarse |= self._coarse_after(step)
        self._taken |= step
        self._quantized -= floated
        self.rungs.append(rung)
        return True

    def _above(self, last: Rung, step: Mapping[Hashable, Offer]) -> Rung:
        change = self._difference(step)
        return Rung(
            tuple(step.items()),
            max(last.loss + change.loss, self._floor),
            last.time_share + change.time / self._all_time,
            last.growth + change.nbytes,
            last.cost + self._cost(change),
        )

    def _finer(self, move: _Move) -> dict[Hashable, Offer]:
        """Return the part of a move that is still a step up."""

        def fineness(offer: Offer) -> tuple[bool, bool, float]:
            return offer.is_float, not offer.is_coarse, -offer.loss

        return {unit: new for unit, new in move if fineness(new) > fineness(self._taken[unit])}

    def _priority(self, move: _Move) -> tuple[bool, bool, float]:
        """Lowest first: moves that remove loss and save cost, then by the loss for the cost."""
        change = self._difference(self._finer(move))
        cost = self._cost(change)
        return change.loss >= 0, cost >= 0, cost if cost < 0 else change.loss / max(cost, 1e-9)

    def _cost(self, change: _Difference) -> float:
        return self._prices[0] * change.time + self._prices[1] * change.nbytes

    def _coarse_after(self, step: Mapping[Hashable, Offer]) -> dict[Link, int]:
        counts: dict[Link, int] = {}
        for unit, new in step.items():
            for link in self._links[unit]:
                before = counts.get(link, self._coarse[link])
                counts[link] = before + new.is_coarse - self._taken[unit].is_coarse
        return counts

    def _difference(self, step: Mapping[Hashable, Offer]) -> _Difference:
        loss, time, nbytes = 0.0, 0.0, 0
        for unit, new in step.items():
            old = self._taken[unit]
            loss += new.loss - old.loss + self._floor * (old.is_float - new.is_float)
            time, nbytes = time + new.time - old.time, nbytes + new.nbytes - old.nbytes
        for link, count in self._coarse_after(step).items():
            before, after = _share_of(link, self._coarse[link]), _share_of(link, count)
            loss, added = loss + after[0] - before[0], after[1] - before[1]
            time += added if self._budget.counts_savings else max(added, 0)
        return _Difference(loss, time, nbytes)


def _share_of(link: Link, coarse: int) -> tuple[float, float]:
    """Return a link's loss and time while this many of its units are coarse."""
    is_converted = coarse and (link.meets_float or coarse < len(link.units))
    return link.loss * bool(coarse), link.time * bool(is_converted)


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
    """Yield each unit's steps alone, and those of all the units around a tensor together."""
    offers = ranking.offers
    yield from (((unit, offer),) for unit, own in offers.items() for offer in own[1:])
    for link in ranking.links:
        coarse = [unit for unit in link.units if offers[unit][0].is_coarse]
        for place in (1, -1) if len(coarse) > 1 else ():
            yield tuple((unit, offers[unit][place]) for unit in coarse)
