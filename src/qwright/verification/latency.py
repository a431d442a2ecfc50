"""Latency and its interval, from runs in turns so that a busy machine slows all models alike."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qwright.runtime.interruption import interruptibly
from qwright.verification.estimates import student

_MOST_ROUNDS = 200
_ENOUGH_ROUNDS = 6  # the fewest whose extremes hold their median at 95%
_OVERTIME = 5  # times the allotted time, which a slow model may take to reach those
_STRETCHES = 12


class Median(NamedTuple):
    value: float
    interval: list[float] | None  # at 95%. One run has none.

    @staticmethod
    def of(values: Sequence[float]) -> "Median":
        """Estimate the median of positive values, given in the order in which they were measured.

        A burst of other work slows many runs in a row, so a stretch of runs counts as one.
        """
        value = float(np.median(values))
        if len(values) < 2:
            return Median(value, None)
        stretches = np.array_split(np.asarray(values), min(len(values), _STRETCHES))
        low, high = _bounds(sorted(float(np.median(stretch)) for stretch in stretches))
        return Median(value, [min(low, value), max(high, value)])

    def inverse(self, numerator: float) -> "Median":
        """Return `numerator` over this, such as a rate from a time."""
        bounds = self.interval and [numerator / bound for bound in reversed(self.interval)]
        return Median(numerator / self.value, bounds)


def ratio_of(before: Sequence[float], after: Sequence[float], *, in_turns: bool) -> Median:
    """Return `after` over `before`. Runs in turns are paired, which cancels the machine's drift."""
    if in_turns:
        return Median.of([new / old for old, new in zip(before, after, strict=True)])
    old, new = Median.of(before), Median.of(after)
    if old.interval is None or new.interval is None:
        return Median(new.value / old.value, None)
    bounds = [new.interval[0] / old.interval[1], new.interval[1] / old.interval[0]]
    return Median(new.value / old.value, bounds)


def take_turns(runs: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Warm each up, run them in turns for about `seconds`, and return each one's times in ms."""
    return interruptibly(lambda: _take_turns(runs, seconds))  # once, so that it is not timed


def has_run_enough(rounds: int, spent: float, seconds: float) -> bool:
    return spent > seconds * (1 if rounds >= _ENOUGH_ROUNDS else _OVERTIME)


def _take_turns(runs: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    for run in runs:
        run()
    times: list[list[float]] = [[] for _ in runs]
    begun = time.perf_counter()
    # The order stays: a model that ran twice in a row would find its weights in the cache.
    for rounds in range(1, _MOST_ROUNDS + 1):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(1000 * (time.perf_counter() - start))
        if has_run_enough(rounds, time.perf_counter() - begun, seconds):
            break
    return times


def _bounds(ordered: Sequence[float]) -> tuple[float, float]:
    """Return the sign test's interval or, from too few values for that, Student's on their logs."""
    if (count := len(ordered)) < _ENOUGH_ROUNDS:
        logs = np.log(ordered)
        half = student(count - 1) * logs.std(ddof=1) / math.sqrt(count)
        return math.exp(logs.mean() - half), math.exp(logs.mean() + half)
    tails = np.cumsum([math.comb(count, below) / 2**count for below in range(count)])
    left_out = int((tails <= 0.025).sum()) - 1  # at each end
    return ordered[left_out], ordered[-1 - left_out]
