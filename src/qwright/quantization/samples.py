"""Keep some samples away from the fitting, so that they can judge it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qwright.quantization.settings import PROBING
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed

_ONE_IN, _MOST_UNSEEN, _FEWEST_TO_SPLIT = 8, 32, 4


@dataclass(frozen=True)
class Samples:
    everything: Sequence[Feed]
    made_up: int = 0  # how many at the end are not the user's

    def plus(self, made_up: Feed | None) -> "Samples":
        if made_up is None:
            return self
        return Samples(Spool(itertools.chain(self.everything, [made_up])), self.made_up + 1)

    @property
    def _held_back(self) -> range:
        """Evenly spaced, since data often comes sorted by class or by length."""
        count = len(self.everything) - self.made_up
        if count < _FEWEST_TO_SPLIT:
            return range(0)
        step = min(count, max(_ONE_IN, -(-count // _MOST_UNSEEN)))
        return range(step // 2, count, step)

    def unseen(self) -> list[Feed]:
        return [self.everything[index] for index in self._held_back]

    def is_fitted(self, index: int) -> bool:
        return index not in self._held_back

    def spread(self, count: int) -> list[Feed]:
        total = len(self.everything)
        return [self.everything[i * total // min(count, total)] for i in range(min(count, total))]

    def affordable(self, effort: str, multiply_adds: float) -> list[Feed]:
        """Those to probe with, if all of them would take this much work."""
        most, budget = PROBING[effort]
        return self.spread(
            min(most, max(1, int(budget * len(self.everything) / max(1, multiply_adds))))
        )

    def fitted(self, most: int) -> Iterator[Feed]:
        own = [i for i in range(len(self.everything) - self.made_up) if self.is_fitted(i)]
        count = min(most, len(own))
        return (self.everything[own[i * len(own) // count]] for i in range(count))

    def judges(self) -> list[Feed]:
        return self.unseen() or list(self.everything)
