"""Time an original and its result on this machine's CPU, and enter the figures in a report."""

import functools
from collections.abc import Callable, Sequence

from qwright.graph.boundary import across
from qwright.graph.save import Draft
from qwright.pipeline.job import Job
from qwright.pipeline.workload import TIMED_UP_TO, workload_of
from qwright.report import Report, Status, progress
from qwright.runtime.backends import BACKENDS
from qwright.runtime.decoder import Decoder
from qwright.runtime.session import Feed, RunError
from qwright.verification.latency import Median, ratio_of, take_turns
from qwright.verification.speed import (
    NO_CACHE_NOTE,
    Run,
    decodes_without_context,
    runner,
    speeds_of,
)
from qwright.verification.workload import Workload

# A warning needs the ratio's whole interval above these, for the noise that no interval shows.
_SLOWER = 1.05  # two sessions of one model differ by where their memory lies
_SLOWER_APART = 1.25  # and the machine's load may change between two that do not take turns
_LEAST_MS = 0.05  # of a difference, under which the call's own cost decides

TOO_BIG_TO_TIME = (
    "The original was never loaded whole, and so not timed. `qwright compare` does that."
)

Loader = Callable[[], tuple[Run, Callable[[Feed], Feed]]]
"""Loads a model. With it comes what turns the original's feed into its own."""


def time_result(job: Job, report: Report, draft: Draft) -> None:
    """Time a result that was verified against its original, and warn if it is slower."""
    if job.latest_reference is None or report.verification.status is Status.FAILED:
        return
    job, edges = job.step_by_step, draft.boundaries
    reference = job.first_reference or job.reference(optimized=True)
    if reference.ran_in_parts and job.workload is None:
        report.notes += [TOO_BIG_TO_TIME] * bool(reference.causal)
        return
    is_wanted = reference.causal or job.workload or report.before.bytes <= TIMED_UP_TO
    if not (is_wanted and reference.feeds and (workload := workload_of(job, reference))):
        return

    def result() -> tuple[Run, Callable[[Feed], Feed]]:
        run, taken = runner(draft.written()), functools.partial(across, inputs=True)
        if not reference.causal:
            return run, functools.partial(taken, boundaries=edges)
        # Decoding feeds the outputs back, so both ends have the original's types.
        return lambda feed: across(run(taken(feed, edges)), edges, inputs=False), dict

    loaders = lambda: (runner(job.original), dict), result
    decoders = [reference.decoder] * 2 if reference.causal else []
    time_both(report, workload, loaders, decoders, seconds=1)
    if report.target not in BACKENDS:  # whose speed the CPU's does not foretell
        report.warnings += slowdown_warnings(report)


def time_both(
    report: Report,
    workload: Workload,
    loaders: Sequence[Loader],
    decoders: Sequence[Decoder | None],
    seconds: float,
) -> None:
    """Time two models in turns, or one at a time if they are big. With decoders, steps too."""
    in_turns = max(report.before.bytes, report.after.bytes) <= TIMED_UP_TO
    progress("Timing both models")
    try:
        if len(known := list(filter(None, decoders))) == 2:
            _time_decoders(report, workload.as_prompt(known[0]), loaders, known, seconds, in_turns)
        else:
            _time_runs(report, workload, loaders, seconds, in_turns)
    except RunError as error:  # as for bfloat16, which runs only as its twin
        report.notes.append(f"The models were not timed: {error}.")


def _time_runs(
    report: Report, workload: Workload, loaders: Sequence[Loader], seconds: float, in_turns: bool
) -> None:
    def loaded(load: Loader) -> Callable[[], object]:
        run, convert = load()
        return functools.partial(run, convert(workload.feed))

    if in_turns:
        before, after = take_turns(list(map(loaded, loaders)), seconds)
    else:
        before, after = (take_turns([loaded(load)], seconds / 2)[0] for load in loaders)
    _enter(report, workload, before, after, in_turns=in_turns)


def _time_decoders(
    report: Report,
    prompt: Workload,
    loaders: Sequence[Loader],
    decoders: Sequence[Decoder],
    seconds: float,
    in_turns: bool,
) -> None:
    def loaded(load: Loader, decoder: Decoder) -> tuple[Run, Decoder, Feed]:
        run, convert = load()
        return run, decoder, convert(prompt.feed)

    if in_turns:
        old, new = speeds_of(list(map(loaded, loaders, decoders)), seconds)
    else:
        pairs = zip(loaders, decoders, strict=True)
        old, new = (speeds_of([loaded(*pair)], seconds / 2)[0] for pair in pairs)
    _enter(report, prompt, old.prompt_ms, new.prompt_ms, in_turns=in_turns)
    old.enter(report.before, report.notes)
    new.enter(report.after, report.notes)
    if report.timing is not None and old.step_ms and new.step_ms:
        ratio = ratio_of(old.step_ms, new.step_ms, in_turns=in_turns)
        report.timing.decoding_ratio, report.timing.decoding_ratio_interval = ratio
    report.notes += [NO_CACHE_NOTE] * any(map(decodes_without_context, decoders))


def _enter(
    report: Report,
    workload: Workload,
    before: Sequence[float],
    after: Sequence[float],
    *,
    in_turns: bool,
) -> None:
    for summary, times in ((report.before, before), (report.after, after)):
        summary.latency_ms, summary.latency_interval_ms = Median.of(times)
    ratio = ratio_of(before, after, in_turns=in_turns)
    report.timing = workload.record(ratio, min(len(before), len(after)), in_turns=in_turns)


def slowdown_warnings(report: Report) -> list[str]:
    """Warn only of a slowdown that lies beyond the noise."""
    if (timing := report.timing) is None:
        return []
    before, bar = report.before, _SLOWER if timing.in_turns else _SLOWER_APART
    where = "here" if before.prompt_tokens_per_second is None else "on a prompt here"
    phases = [(where, before.latency_ms, timing.ratio, timing.ratio_interval)]
    if timing.decoding_ratio and (rate := before.decoding_tokens_per_second):
        bounds = timing.decoding_ratio_interval
        phases.append(("to decode here", 1000 / rate, timing.decoding_ratio, bounds))
    return [
        f"The result takes {ratio:.2f} times as long {where} ({bounds[0]:.2f} to {bounds[1]:.2f})."
        for where, old, ratio, bounds in phases
        if old and bounds and bounds[0] > bar and old * (ratio - 1) > _LEAST_MS
    ]
