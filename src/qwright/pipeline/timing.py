"""Time an original and its result on this machine's CPU, and enter the figures in a report."""

import functools
from collections.abc import Callable, Sequence

from qwright.report import ModelSummary, Report, progress
from qwright.runtime.decoder import Decoder
from qwright.runtime.session import Feed, RunError
from qwright.verification.latency import median_milliseconds
from qwright.verification.reference import Reference
from qwright.verification.speed import (
    NO_CACHE_NOTE,
    PROMPT_TOKENS,
    Run,
    Speed,
    decodes_without_context,
    speed_of,
)

TIMED_UP_TO = 1 << 30  # bytes. Timing in turns holds both models in memory.
_SLOWER = 1.1  # past the noise of a short measurement
_SLOWER_APART = 1.3  # and of two that did not take turns

Loader = Callable[[], tuple[Run, Callable[[Feed], Feed]]]
"""Loads a model. With it comes what turns the original's feed into its own."""


def time_both(
    report: Report,
    reference: Reference,
    loaders: Sequence[Loader],
    decoders: Sequence[Decoder | None],
    seconds: float,
) -> None:
    """Language models and big ones are loaded one at a time. Others take turns."""
    if not reference.feeds:
        return
    progress("Timing both models")
    feed, summaries = reference.feeds[0], (report.before, report.after)

    def loaded(load: Loader) -> Callable[[], object]:
        run, convert = load()
        return functools.partial(run, convert(feed))

    def time_decoder(load: Loader, decoder: Decoder, prompt: Feed) -> Speed:
        run, convert = load()
        return speed_of(run, decoder, convert(prompt), seconds / 2)

    try:
        if reference.causal and len(known := list(filter(None, decoders))) == 2:
            prompt = known[0].shortened(feed, PROMPT_TOKENS)
            for load, decoder, summary in zip(loaders, known, summaries, strict=True):
                time_decoder(load, decoder, prompt).enter(summary, report.notes)
            report.notes += [NO_CACHE_NOTE] * any(map(decodes_without_context, known))
        elif max(summary.bytes for summary in summaries) > TIMED_UP_TO:
            for load, summary in zip(loaders, summaries, strict=True):
                (summary.latency_ms,) = median_milliseconds([loaded(load)], seconds / 2)
        else:
            times = median_milliseconds(list(map(loaded, loaders)), seconds)
            report.before.latency_ms, report.after.latency_ms = times
    except RunError as error:  # as for bfloat16, which runs only as its twin
        report.notes.append(f"The models were not timed: {error}.")


def slowdown_warnings(report: Report) -> list[str]:
    def milliseconds(model: ModelSummary) -> dict[str, float | None]:
        if model.prompt_tokens_per_second is None:
            return {"here": model.latency_ms}
        rate = model.decoding_tokens_per_second
        return {"on a prompt here": model.latency_ms, "to decode here": rate and 1000 / rate}

    before, after = milliseconds(report.before), milliseconds(report.after)
    bar = _SLOWER if "here" in before else _SLOWER_APART
    return [
        f"The result takes {new / old:.2f} times as long {where}."
        for where, old in before.items()
        if old and (new := after.get(where)) and new > bar * old and new - old > 0.05
    ]
