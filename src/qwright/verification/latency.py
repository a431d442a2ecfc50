"""Latency, from interleaved runs so that a busy machine slows all models alike."""

import statistics
import time
from collections.abc import Callable, Sequence

from qwright.runtime.interruption import interruptibly

_MOST_ROUNDS = 200


def median_milliseconds(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """After a run of each to warm up, take turns for about `seconds`, and at least once."""
    return interruptibly(lambda: _take_turns(runs, seconds))  # once, so that it is not timed


def _take_turns(runs: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    for run in runs:
        run()
    times: list[list[float]] = [[] for _ in runs]
    turns = list(zip(runs, times, strict=True))
    deadline = time.perf_counter() + seconds
    for _ in range(_MOST_ROUNDS):
        for run, taken in turns:
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
        turns.reverse()
        if time.perf_counter() > deadline:
            break
    return [1000 * statistics.median(taken) for taken in times]
