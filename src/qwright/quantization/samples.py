"""The samples that a plan is fitted to. Those that judge it never enter this package."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from qwright.quantization.settings import PROBING
from qwright.runtime.holding_back import spread
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed
from qwright.verification.judge import Judge


@dataclass(frozen=True)
class Samples:
    feeds: Sequence[Feed]
    judge: Judge = field(default_factory=Judge)  # made from these samples alone

    def plus(self, made_up: Feed | None) -> "Samples":
        if made_up is None:
            return self
        return replace(self, feeds=Spool(itertools.chain(self.feeds, [made_up])))

    def spread(self, count: int) -> "Samples":
        """Return up to `count` of them, evenly spaced."""
        return replace(self, feeds=[self.feeds[i] for i in spread(len(self.feeds), count)])

    def affordable(self, effort: str, multiply_adds: float) -> "Samples":
        """Return the samples for sensitivity probes, given the work of probing all of them."""
        most, budget = PROBING[effort]
        return self.spread(min(most, max(1, int(budget * len(self.feeds) / max(1, multiply_adds)))))
