"""A language model's speed on a prompt and in decoding."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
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


@dataclass
class Speed:
    rows: int
    tokens: int  # of the prompt, in all rows
    prompt_ms: Sequence[float]  # for each run
    step_ms: list[float] = field(default_factory=list)  # for each step of decoding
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


def speeds_of(models: Sequence[tuple[Run, Decoder, Feed]], seconds: float) -> list[Speed]:
    """Time models in turns: about `seconds` on their prompts, and as long on decoding."""
    outputs: list[dict[str, Any]] = [{} for _ in models]

    def read_prompt(index: int) -> None:
        run, _, prompt = models[index]
        outputs[index].update(run(prompt))

    prompts = take_turns([functools.partial(read_prompt, n) for n in range(len(models))], seconds)
    speeds = [
        Speed(len(prompt[decoder.ids]), prompt[decoder.ids].size, times)
        for (_, decoder, prompt), times in zip(models, prompts, strict=True)
    ]
    steps = [_steps(*model, own) for model, own in zip(models, outputs, strict=True)]
    interruptibly(lambda: _decode_in_turns(speeds, steps, seconds))
    return speeds


def decodes_without_context(decoder: Decoder) -> bool:
    """Whether the figure for decoding needs `NO_CACHE_NOTE`."""
    return not decoder.cache and not decoder.has_fixed_length


def _steps(run: Run, decoder: Decoder, feed: Feed, outputs: Mapping[str, Any]) -> Iterator[float]:
    """Yield the milliseconds that each step takes."""
    while True:
        feed = decoder.following(feed, outputs) if decoder.cache else decoder.shortened(feed, 1)
        start = time.perf_counter()
        outputs = run(feed)
        yield 1000 * (time.perf_counter() - start)


def _decode_in_turns(
    speeds: Sequence[Speed], steps: Sequence[Iterator[float]], seconds: float
) -> None:
    for turn in range(1 + _MOST_STEPS):
        for speed, own in zip(speeds, steps, strict=True):
            try:
                if speed.refusal is None:
                    taken = next(own)
                    speed.step_ms += [taken] * (turn > 0)  # the first warms the kernels up
            except RunError as error:  # it takes no step of this form, or its context is full
                speed.step_ms, speed.refusal = [], str(error)
        if has_run_enough(turn, sum(sum(speed.step_ms) for speed in speeds) / 1000, seconds):
            return
