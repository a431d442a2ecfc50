"""A report's timings, as the pairs that the terminal and the page both show."""

from collections.abc import Iterator
from dataclasses import dataclass

from qwright.report.records import Report

Interval = list[float] | None


@dataclass(frozen=True)
class Figures:
    """Both models' latency in ms or, in a language model's `phase`, their tokens a second."""

    phase: str | None
    threads: int
    values: tuple[float | None, float | None]
    intervals: tuple[Interval, Interval]
    ratio: float | None  # of the second value to the first
    ratio_interval: Interval


def speeds(report: Report) -> Iterator[Figures]:
    old, new, timing = report.before, report.after, report.timing
    threads = timing.threads if timing else 1
    bounds = timing.ratio_interval if timing else None
    if old.prompt_tokens_per_second is None:
        values = old.latency_ms, new.latency_ms
        if values != (None, None):
            intervals = old.latency_interval_ms, new.latency_interval_ms
            ratio = timing.ratio if timing else _ratio(*values)
            yield Figures(None, threads, values, intervals, ratio, bounds)
        return
    values = old.prompt_tokens_per_second, new.prompt_tokens_per_second
    intervals = old.prompt_interval, new.prompt_interval
    ratio = 1 / timing.ratio if timing and timing.ratio else _ratio(*values)
    yield Figures("prompt", threads, values, intervals, ratio, _of_rates(bounds))
    values = old.decoding_tokens_per_second, new.decoding_tokens_per_second
    if values != (None, None):
        intervals = old.decoding_interval, new.decoding_interval
        ratio = 1 / timing.decoding_ratio if timing and timing.decoding_ratio else _ratio(*values)
        bounds = timing.decoding_ratio_interval if timing else None
        yield Figures("decoding", threads, values, intervals, ratio, _of_rates(bounds))


def _ratio(old: float | None, new: float | None) -> float | None:
    return new / old if old and new else None


def _of_rates(of_times: Interval) -> Interval:
    return [1 / bound for bound in reversed(of_times)] if of_times and all(of_times) else None
