"""Size, speed and the error of each output."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from qwright.report import sentences
from qwright.report.page.chart import strip
from qwright.report.page.markup import Content, badge, folded, name, note, section, table, tag
from qwright.report.page.numbers import decibels, figure, is_finite, milliseconds
from qwright.report.page.verdict import only_looks
from qwright.report.records import OutputError, Report, Verification
from qwright.report.speeds import Figures, speeds
from qwright.report.wording import byte_size, counted

_TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass
class _Pair:
    title: str
    before: float | None
    after: float | None
    written: Callable[[float], str]
    less: str
    more: str
    speed: Figures | None = None

    def change(self) -> str:
        old, new = self.before, self.after
        if not (is_finite(old) and is_finite(new) and old > 0 and new > 0):
            return figure(None)
        if self.speed is not None:
            if (bounds := self.speed.ratio_interval) and bounds[0] <= 1 <= bounds[1]:
                return "No clear difference"
            old, new = 1, self.speed.ratio or new / old
        factor, word = max(old, new) / min(old, new), self.less if new < old else self.more
        if factor >= 2:
            return f"{figure(factor, ',.1f')}{_TIMES} {word}"
        if old == new:
            return "No change"
        if self.speed is not None:  # "20% faster" can be read in two ways
            return "About the same" if factor < 1.02 else f"{factor:.2f}{_TIMES} {word}"
        part = abs(new - old) / old
        return "About the same" if part < 0.001 else f"{part:.1%} {word}"

    def intervals(self, labels: tuple[str, str]) -> str | None:
        if self.speed is None or not any(self.speed.intervals):
            return None
        spans = [
            f"{label} {' to '.join(map(self.written, bounds))}"
            for label, bounds in zip(labels, self.speed.intervals, strict=True)
            if bounds
        ]
        if bounds := self.speed.ratio_interval:
            spans.append(f"ratio {' to '.join(figure(bound, '.2f') for bound in bounds)}")
        return f"At 95%: {'; '.join(spans)}."


def sides(report: Report) -> tuple[str, str]:
    return ("A", "B") if report.command == "compare" else ("Before", "After")


def before_and_after(report: Report) -> Element | None:
    if only_looks(report):
        return None
    pairs = [pair for pair in _pairs(report) if (pair.before, pair.after) != (None, None)]
    threads = next((pair.speed.threads for pair in pairs if pair.speed), None)
    timed = [sentences.of_timing(report.timing)] if report.timing else []
    timed += [f"ONNX Runtime ran on the CPU, on {counted(threads, 'thread')}."] if threads else []
    return section(
        "B against A" if report.command == "compare" else "Before and after",
        tag("div", (_card(pair, sides(report)) for pair in pairs), class_="cards"),
        note(" ".join(timed)) if timed else None,
        note(runtime) if (runtime := sentences.of_runtime(report)) else None,
    )


def _pairs(report: Report) -> Iterator[_Pair]:
    old, new = report.before, report.after
    yield _Pair("Size", old.bytes, new.bytes, lambda n: byte_size(int(n)), "smaller", "larger")
    for speed in speeds(report):
        if speed.phase:
            title = f"{speed.phase.capitalize()}, tokens a second"
            yield _Pair(
                title, *speed.values, lambda n: figure(n, ",.1f"), "slower", "faster", speed
            )
        else:
            yield _Pair("Latency", *speed.values, milliseconds, "faster", "slower", speed)
    if (language := report.verification.language) is not None:
        both = language.perplexity_before, language.perplexity_after
        yield _Pair("Perplexity", *both, lambda n: figure(n, ",.2f"), "lower", "higher")
    yield _Pair("Nodes", old.nodes, new.nodes, lambda n: f"{n:,}", "fewer", "more")


def _card(pair: _Pair, labels: tuple[str, str]) -> Element:
    values = pair.before, pair.after
    longest = max(filter(is_finite, values), default=0)
    bars = []
    for label, value, style in zip(labels, values, ("old", "new"), strict=True):
        text = figure(None) if value is None else pair.written(value)
        bar = strip([(value if is_finite(value) else 0, style, f"{label}: {text}")], longest)
        bars.append([tag("span", label), bar, tag("span", text, class_="number")])
    return tag(
        "div",
        tag("h3", pair.title),
        tag("p", pair.change(), class_="big"),
        tag("div", bars, class_="bars"),
        note(spans) if (spans := pair.intervals(labels)) else None,
        class_="card",
    )


def outputs(report: Report) -> Element | None:
    record, first = report.verification, report.verification.on_cpu
    if all(error.identical for error in record.outputs) and not (first and first.outputs):
        return None
    where = f", on {record.backend.description}" if record.backend else ""
    return section(
        "Outputs",
        note(f"SQNR is the original output's power over that of the error{where}. More is better."),
        _errors(record),
        folded("The same on the CPU", _errors(first)) if first and first.outputs else None,
    )


def _errors(record: Verification) -> Content:
    logits = record.language.output if record.language else None
    figures = "SQNR", "At 95%", "Cosine", "Largest error"
    columns = {"Output": "text", **dict.fromkeys(figures, "number")}
    return table(columns, map(_error, sentences.worst_first(record.outputs, logits)), shown=5)


def _error(error: OutputError) -> list[Content]:
    subject: list[Content] = [name(error.name)]
    if error.new_non_finite:
        subject += [" ", badge(f"{error.new_non_finite:,} new NaN or infinite", "bad")]
    if error.mismatch:
        return [[subject, " ", badge("mismatch", "bad"), " ", error.mismatch], *[None] * 4]
    if error.identical:
        return [subject, "identical", None, None, None]
    cosine, largest = figure(error.cosine, ".5f"), figure(error.max_abs_error)
    if compared := sentences.of_comparison(error):
        subject.append(f" ({compared})")
    return [subject, decibels(error.sqnr_db), sentences.sqnr_interval(error), cosine, largest]
