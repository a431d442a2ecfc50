"""The plans that the search tried: accuracy against cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

from qwright.report.page.axes import Axis, axis_over
from qwright.report.page.chart import Chart, Point, dot, legend, stroke
from qwright.report.page.markup import Content, badge, folded, note, section, table, tag
from qwright.report.page.numbers import decibels, figure, is_finite, milliseconds, share
from qwright.report.records import Report, SearchReport, Trial
from qwright.report.wording import byte_size, counted


@dataclass
class _Measure:
    label: str
    values: list[float]  # one for each trial
    goal: float | None = None


def plans_tried(report: Report) -> Element | None:
    search = report.search
    if search is None or not search.trials:
        return None
    tried = f"{counted(len(search.trials), 'plan')}, on {counted(search.samples, 'sample')}"
    tried += " on the CPU." if report.verification.backend else "."
    met = any(trial.meets_goal for trial in search.trials)
    return section(
        "Plans tried",
        note(f"{tried} The goal is {_goal(search)}.", " No plan meets it." * (not met)),
        _chart(search),
        folded("Each plan, in the order tried", _table(search.trials)),
    )


def _goal(search: SearchReport) -> str:
    bounds = []
    if search.min_sqnr is not None:
        bounds.append(f"an SQNR of at least {figure(search.min_sqnr, 'g', 'dB')}")
    if search.min_metric is not None:
        bounds.append(f"a metric of at least {figure(search.min_metric, 'g')}")
    if search.min_agreement is not None:
        bounds.append(f"an agreement of at least {share(search.min_agreement)}")
    if search.repairs is not None:
        return f"the cheapest plan above the task's floor: in the default plan {search.repairs}"
    best = "smallest" if search.prefer == "size" else "fastest"
    best = best if bounds else "most accurate"
    if search.max_bytes is not None:
        bounds.append(f"at most {byte_size(search.max_bytes)}")
    return f"the {best} plan" + f" with {' and '.join(bounds)}" * bool(bounds)


def _cost(search: SearchReport) -> _Measure:
    trials = search.trials
    if search.prefer == "size" or search.max_bytes is not None:
        largest = max(trial.bytes for trial in trials)
        units = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
        unit, scale = next((pair for pair in units if largest >= pair[1]), ("bytes", 1))
        limit = None if search.max_bytes is None else search.max_bytes / scale
        return _Measure(f"Size in {unit}", [trial.bytes / scale for trial in trials], limit)
    latencies = [trial.latency_ms for trial in trials if is_finite(trial.latency_ms)]
    if len(latencies) == len(trials):  # one axis cannot hold both kinds of time
        return _Measure("Measured latency in ms", latencies)
    label = "Estimated time, in % of the float layers' time"
    return _Measure(label, [100 * trial.time_share for trial in trials])


def _accuracy(search: SearchReport) -> _Measure:
    metrics = [trial.metric for trial in search.trials if trial.metric is not None]
    if len(metrics) == len(search.trials):
        return _Measure("Your metric", metrics, search.min_metric)
    shares = [100 * trial.agreement for trial in search.trials if trial.agreement is not None]
    if search.min_sqnr is None and len(shares) == len(search.trials):
        return _Measure(
            "Agreement, in %", shares, search.min_agreement and 100 * search.min_agreement
        )
    values = [trial.sqnr_db for trial in search.trials]
    return _Measure("SQNR of the worst output, in dB", values, search.min_sqnr)


def _axis(measure: _Measure) -> Axis:
    """A plan without any error has a tick of its own."""
    axis = axis_over(measure.label, [*measure.values, measure.goal], margin=0.06)
    if math.inf not in measure.values:
        return axis
    beyond = axis.stop + (axis.stop - axis.start) / (len(axis.ticks) - 1)
    return replace(axis, stop=beyond, ticks={**axis.ticks, beyond: "∞"})


def _chart(search: SearchReport) -> Element:
    cost, accuracy = _cost(search), _accuracy(search)
    chart = Chart(_axis(cost), _axis(accuracy))
    points = list(zip(cost.values, accuracy.values, strict=True))
    goals, tip = [], f"The goal is {_goal(search)}."
    if is_finite(accuracy.goal):
        goals.append(chart.level(accuracy.goal, "goal", tip))
    if is_finite(cost.goal):
        goals.append(chart.upright(cost.goal, "goal", tip))
    marks = []
    for index, trial in sorted(enumerate(search.trials), key=lambda item: item[1].chosen):
        shapes = [dot("meets" if trial.meets_goal else "misses")]
        if trial.chosen:
            label = tag("text", "chosen", y=-16, text_anchor="middle", class_="callout")
            shapes += [dot("ring", 9), label]
        marks.append(chart.pin(points[index], shapes, tip=_described(index, trial)))
    key = {
        "meets the goal": dot("meets"),
        "misses it": dot("misses"),
        "goal": stroke("goal") if goals else None,
        "best for the cost": stroke("frontier") if len(points) > 1 else None,
    }
    description = "Each plan's accuracy against its cost. The table below gives the figures."
    frontier = chart.curve(_frontier(points), "frontier")
    return chart.drawn(description, frontier, goals, marks, key=legend(key))


def _frontier(points: list[Point]) -> Iterator[Point]:
    """The plans that no cheaper one beats."""
    best = -math.inf
    for cost, accuracy in sorted(points, key=lambda point: (point[0], -point[1])):
        if accuracy > best:
            best = accuracy
            yield cost, accuracy


def _figures(trial: Trial) -> dict[str, str | None]:
    return {
        "Raised": f"{trial.raised:,}",
        "Size": byte_size(trial.bytes),
        "Time": share(trial.time_share),
        "Latency": None if trial.latency_ms is None else milliseconds(trial.latency_ms),
        "SQNR": decibels(trial.sqnr_db),
        "Agreement": None if trial.agreement is None else share(trial.agreement),
        "Metric": None if trial.metric is None else figure(trial.metric, ".5g"),
    }


def _outcome(trial: Trial) -> str:
    outcome = "meets the goal" if trial.meets_goal else "misses the goal"
    return f"{outcome} ({trial.name})" if trial.name else outcome


def _described(index: int, trial: Trial) -> str:
    figures = ", ".join(f"{what} {text}" for what, text in _figures(trial).items() if text)
    return f"Plan {index + 1}{' is chosen, and' * trial.chosen} {_outcome(trial)}. {figures}"


def _table(trials: list[Trial]) -> Content:
    figures = list(map(_figures, trials))
    headings = [heading for heading in figures[0] if any(row[heading] for row in figures)]
    rows = (
        [
            f"{number:,}",
            [_outcome(trial).capitalize(), " ", badge("chosen", "good") if trial.chosen else None],
            *(row[heading] for heading in headings),
        ]
        for number, (trial, row) in enumerate(zip(trials, figures, strict=True), 1)
    )
    columns = {"#": "rank", "Outcome": "text", **dict.fromkeys(headings, "number narrow")}
    meaning = note(
        "“Raised” counts the layers or tensors with a finer scheme than in the default plan."
        " “Time” is a share of the float layers' time, by the target's table."
    )
    return [table(columns, rows, shown=len(trials)), meaning]
