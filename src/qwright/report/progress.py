"""Say how far long work has come. The command line shows it beside a spinner."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_SETTLING_SECONDS = 3  # before which the pace says little

progress = logging.getLogger("qwright.progress").info
"""Say which step has begun."""


class Progress:
    """A step whose amount of work is known, in any unit."""

    def __init__(self, step: str, total: float) -> None:
        self._step, self._total, self._done, self._start = step, total, 0.0, time.monotonic()
        progress(step)

    def advance(self, work: float = 1) -> None:
        self._done += work
        share, spent = min(self._done / (self._total or 1), 1), time.monotonic() - self._start
        text = f"{self._step}: {share:.0%}"
        if spent > _SETTLING_SECONDS and 0 < share < 1:
            text += f", about {_duration(spent / share - spent)} left in this step"
        progress(text)

    def counting(self, items: Iterable[Item], work: float = 1) -> Iterator[Item]:
        """Yield the items, each of which took this much work."""
        for item in items:
            self.advance(work)
            yield item


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
