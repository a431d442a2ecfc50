"""A language model's speed on a prompt and in decoding, with no other model in memory."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from qwright.report import ModelSummary
from qwright.runtime.decoder import Decoder
from qwright.runtime.interruption import interruptibly
from qwright.runtime.session import Feed, RunError, Session
from qwright.verification.latency import Median, has_run_enough, take_turns

Run: TypeAlias = Callable[[Feed], Mapping[str, Any]]

THREADS = 1
PROMPT_TOKENS = 64
NO_CACHE_NOTE = "Where there is no KV cache, a step of decoding was timed as a run on one token."
_MOST_STEPS = 32


@dataclass(frozen=True)
class Speed:
    rows: int
    tokens: int  # of the prompt, in all rows
    prompt_ms: Sequence[float]  # for each run
    step_ms: Sequence[float]  # for each step of decoding
    refusal: str | None = None  # why there are no steps

    def enter(self, summary: ModelSummary, notes: list[str]) -> None:
        if self.refusal and (note := f"Decoding was not timed: {self.refusal}.") not in notes:
            notes.append(note)
        rate = Median.of(self.prompt_ms).inverse(1000 * self.tokens)
        summary.prompt_tokens_per_second, summary.prompt_interval = rate
        if self.step_ms:
            rate = Median.of(self.step_ms).inverse(1000 * self.rows)
            summary.decoding_tokens_per_second, summary.decoding_interval = rate


def runner(file: Path) -> Run:
    """The model as it is timed. It leaves memory with the last reference to what this returns."""
    return Session(file, optimized=True, threads=THREADS).run


def speed_of(run: Run, decoder: Decoder, prompt: Feed, seconds: float) -> Speed:
    """Spends about `seconds` on the prompt and as long on decoding, beyond a run of each."""
    outputs: dict[str, Any] = {}
    (prompt_ms,) = take_turns([lambda: outputs.update(run(prompt))], seconds)
    ids = prompt[decoder.ids]
    try:
        steps = interruptibly(lambda: _enough(_steps(run, decoder, prompt, outputs), seconds))
    except RunError as error:  # it takes no step of this form, or its context is full
        return Speed(len(ids), ids.size, prompt_ms, (), str(error))
    return Speed(len(ids), ids.size, prompt_ms, steps)


def decodes_without_context(decoder: Decoder) -> bool:
    """Whether the figure for decoding needs `NO_CACHE_NOTE`."""
    return not decoder.cache and not decoder.has_fixed_length


def _steps(run: Run, decoder: Decoder, feed: Feed, outputs: Mapping[str, Any]) -> Iterator[float]:
    """Yield the milliseconds that each step takes."""
    for _ in range(1 + _MOST_STEPS):
        feed = decoder.following(feed, outputs) if decoder.cache else decoder.shortened(feed, 1)
        start = time.perf_counter()
        outputs = run(feed)
        yield 1000 * (time.perf_counter() - start)


def _enough(steps: Iterator[float], seconds: float) -> list[float]:
    next(steps)  # warms up the kernels for one token
    times = []
    for taken in steps:
        times.append(taken)
        if has_run_enough(len(times), sum(times) / 1000, seconds):
            break
    return times
