"""A language model's speed on a prompt and in decoding, with no other model in memory."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from qwright.report import ModelSummary
from qwright.runtime.decoder import Decoder
from qwright.runtime.interruption import interruptibly
from qwright.runtime.session import Feed, RunError, Session
from qwright.verification.latency import median_milliseconds

Run: TypeAlias = Callable[[Feed], Mapping[str, Any]]

PROMPT_TOKENS = 64
NO_CACHE_NOTE = "Where there is no KV cache, a step of decoding was timed as a run on one token."
_MOST_STEPS = 32


@dataclass(frozen=True)
class Speed:
    prompt_ms: float
    prompt_tokens_per_second: float
    decoding_tokens_per_second: float | None
    refusal: str | None = None  # why there is no figure for decoding

    def enter(self, summary: ModelSummary, notes: list[str]) -> None:
        if self.refusal and (note := f"Decoding was not timed: {self.refusal}.") not in notes:
            notes.append(note)
        summary.latency_ms = self.prompt_ms
        summary.prompt_tokens_per_second = self.prompt_tokens_per_second
        summary.decoding_tokens_per_second = self.decoding_tokens_per_second


def runner(file: Path) -> Run:
    """The model as it is timed. It leaves memory with the last reference to what this returns."""
    return Session(file, optimized=True, threads=1).run


def speed_of(run: Run, decoder: Decoder, prompt: Feed, seconds: float) -> Speed:
    """Spends about `seconds` on the prompt and as long on decoding, beyond a run of each."""
    outputs: dict[str, Any] = {}
    (prompt_ms,) = median_milliseconds([lambda: outputs.update(run(prompt))], seconds)
    ids = prompt[decoder.ids]
    try:
        step = interruptibly(lambda: _median_step(_steps(run, decoder, prompt, outputs), seconds))
    except RunError as error:  # it takes no step of this form, or its context is full
        return Speed(prompt_ms, 1000 * ids.size / prompt_ms, None, str(error))
    return Speed(prompt_ms, 1000 * ids.size / prompt_ms, len(ids) / step)


def decodes_without_context(decoder: Decoder) -> bool:
    """Whether the figure for decoding needs `NO_CACHE_NOTE`."""
    return not decoder.cache and not decoder.has_fixed_length


def _steps(run: Run, decoder: Decoder, feed: Feed, outputs: Mapping[str, Any]) -> Iterator[float]:
    """The seconds that each step takes."""
    for _ in range(1 + _MOST_STEPS):
        feed = decoder.following(feed, outputs) if decoder.cache else decoder.shortened(feed, 1)
        start = time.perf_counter()
        outputs = run(feed)
        yield time.perf_counter() - start


def _median_step(steps: Iterator[float], seconds: float) -> float:
    next(steps)  # warms up the kernels for one token
    times = []
    for taken in steps:
        times.append(taken)
        if sum(times) > seconds:
            break
    return statistics.median(times)
