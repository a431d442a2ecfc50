"""Find the lowest rung of a ladder that is good enough, in few trials."""

import math
from collections.abc import Callable, Sequence

from qwright.quantization.allocation.ladder import Rung

_NEAR = 0.01  # of the model's time or size in float: a gain that is not worth another trial


def lowest_rung(rungs: Sequence[Rung], shortfall: Callable[[int], float]) -> int | None:
    """`shortfall` tries a rung, and gives the dB that it lacks: 0 or less if it is good enough.

    Only its sign is known where it is infinite. Rung 0 is known to fall short.
    """
    low, high, top = 0, None, len(rungs) - 1
    stride, halves = 1, False
    while high is None and low < top:
        guess = _first_with(rungs, _predicted(rungs[low]) + shortfall(low), low, top)
        if not math.isfinite(shortfall(low)):
            guess = (low + top + 1) // 2
        guess = min(max(guess, low + stride), top)
        low, high = (low, guess) if shortfall(guess) <= 0 else (guess, None)
        stride *= 2  # predictions that keep falling short must not cost a trial for each rung
    if high is None:
        return None
    while high - low > 1 and rungs[high].cost - rungs[low + 1].cost > _NEAR:
        lacking, spare, width = shortfall(low), -shortfall(high), high - low
        guess = (low + high) // 2
        if lacking > 0 and math.isfinite(lacking + spare) and not halves:
            start, stop = _predicted(rungs[low]), _predicted(rungs[high])
            between = start + (stop - start) * lacking / (lacking + spare)
            guess = _first_with(rungs, between, low, high - 1)
        low, high = (low, guess) if shortfall(guess) <= 0 else (guess, high)
        halves = not halves and 2 * (high - low) > width
    return high


def _predicted(rung: Rung) -> float:
    return -10 * math.log10(rung.loss)


def _first_with(rungs: Sequence[Rung], decibels: float, after: int, last: int) -> int:
    return next((i for i in range(after + 1, last) if _predicted(rungs[i]) >= decibels), last)
