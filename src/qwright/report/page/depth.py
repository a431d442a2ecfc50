"""The error of each layer, along the model's depth and the worst first."""

import math
from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

from qwright.report.layers import LayerError, LayerReport
from qwright.report.page.axes import Axis, axis_over, round_step
from qwright.report.page.chart import Chart, cross, dot, legend, patch, stroke
from qwright.report.page.markup import (
    Content,
    command,
    folded,
    name,
    note,
    section,
    shortened,
    table,
    tag,
)
from qwright.report.page.numbers import decibels, is_finite
from qwright.report.records import Report
from qwright.report.sentences import keep_option
from qwright.report.wording import counted

_COLUMNS = 200  # each is still a pixel wide on a phone
_SPAN_DB = 60  # below the worst error. Float rounding, at 140 dB, would flatten all that matters.
_NUMBERED = 5


def error_by_depth(report: Report) -> Element | None:
    found = report.layers
    if found is None:
        return None
    basis = f"{counted(len(found.layers), 'layer')}, on {counted(found.samples, 'sample')}"
    basis += " on the CPU." if report.verification.backend else "."
    if found.unmatched:
        basis += f" {counted(found.unmatched, 'tensor')} had no twin in the other model."
    if all(layer.total_db == layer.own_db == math.inf for layer in found.layers):
        verdict = "No layer differs." if found.layers else "No layer could be matched."
        return section("Error along the depth", note(f"{verdict} {basis}"))
    size = math.ceil(len(found.layers) / _COLUMNS)
    if size > 1:
        basis += f" Each bar, and each point of a line, is the worst of {size} layers in a row."
    return section("Error along the depth", note(basis), _chart(found, size))


def _badness(db: float) -> float:
    return math.inf if math.isnan(db) else -db


def _is_broken(layer: LayerError) -> bool:
    return math.inf in (_badness(layer.own_db), _badness(layer.total_db))


def _axes(layers: list[LayerError]) -> Chart:
    count = len(layers)
    step = int(round_step(max(count / 6, 1)))
    ticks: dict[float, str] = {n: f"{n:,}" for n in (1, *range(step, count + 1, step))}
    x = Axis("Layer, in the order in which they run", 0.5, count + 0.5, ticks)
    figures = (db for layer in layers for db in (layer.total_db, layer.own_db, layer.inherited_db))
    values = list(filter(is_finite, figures)) or [0.0]
    worst = min(values)
    best = min(max(values), max(worst, 0) + _SPAN_DB)
    y = axis_over("SQNR in dB: a taller bar is more error", [worst, best + 2], steps=7)
    if max(values) > y.stop:
        y.ticks[y.stop] += "+"
    return Chart(x, replace(y, start=y.stop, stop=y.start))


def _chart(found: LayerReport, size: int) -> Element:
    layers, chart = found.layers, _axes(found.layers)
    bars, targets, crosses, total, inherited = [], [], [], [], []
    for first in range(0, len(layers), size):
        group = layers[first : first + size]
        left, right, middle = first + 0.5, first + len(group) + 0.5, first + (len(group) + 1) / 2
        offset, worst = max(
            enumerate(group), key=lambda item: (_badness(item[1].own_db), _is_broken(item[1]))
        )
        tip = _described(first + offset, worst)
        half = min(0.36 * len(group), 0.02 * len(layers))
        if worst.own_db != math.inf:
            top = min(worst.own_db, chart.y.start - (chart.y.start - chart.y.stop) / 100)
            bars.append(chart.box((middle - half, chart.y.start), (middle + half, top), "own"))
        targets.append(chart.band(left, right, "target", tip))
        total.append((middle, max((layer.total_db for layer in group), key=_badness)))
        inherited.append((middle, max((layer.inherited_db for layer in group), key=_badness)))
    for index, layer in enumerate(layers):
        if _is_broken(layer) and not (index and _is_broken(layers[index - 1])):
            place = index + 1, chart.y.stop
            crosses.append(chart.pin(place, cross(), tip=_described(index, layer)))
    points = [chart.pin(point, dot("point", 2.5)) for point in total if len(total) <= 40]
    key = {
        "own": patch("own"),
        "inherited": stroke("inherited"),
        "total": stroke("total"),
        "NaN or infinite from here": cross() if crosses else None,
    }
    return chart.drawn(
        "Each layer's own, inherited and total error. The tables below give the figures.",
        bars,
        chart.curve(inherited, "inherited"),
        chart.curve(total, "total"),
        points,
        targets,
        crosses,
        _numbers(chart, found),
        key=legend(key),
    )


def _numbers(chart: Chart, found: LayerReport) -> Iterator[Element]:
    """Ranks from the table, above their bars. One that would cover a worse one is left out."""
    taken: list[tuple[float, float]] = []
    for rank, index in enumerate(found.worst[:_NUMBERED], 1):
        layer = found.layers[index]
        point = index + 1, layer.own_db
        x, y = chart.place(point)
        if all(abs(x - other_x) > 4 or abs(y - other_y) > 7 for other_x, other_y in taken):
            taken.append((x, y))
            label = tag("text", str(rank), y=4, text_anchor="middle")
            flag = tag("g", dot("disc", 8), label, class_="flag", transform="translate(0 -13)")
            yield chart.pin(point, flag, tip=_described(index, layer))


def _error(db: float | None) -> str:
    return "none" if db == math.inf else decibels(db)


def _described(index: int, layer: LayerError) -> str:
    return (
        f"Layer {index + 1:,}: own {_error(layer.own_db)}, inherited"
        f" {_error(layer.inherited_db)}, total {_error(layer.total_db)}."
        f" {shortened(layer.operator)} {shortened(layer.node or layer.tensor)}"
    )


def worst_layers(report: Report) -> Element | None:
    found = report.layers
    if found is None or not found.layers:
        return None
    every = folded(
        f"All {counted(len(found.layers), 'layer')} in order",
        _table(found, list(range(len(found.layers))), ranked=False),
    )
    if not found.worst:
        return section("Layers", every)
    advice = None
    if found.keep is not None:
        advice = tag("p", "What would help most: ", _keep(found.keep), class_="advice")
    meaning = note(
        "SQNR, so less is worse. A layer adds its own error, and inherits that of its inputs.",
        " “Outputs” is what its own error alone leaves of the model's outputs."
        * any(found.layers[index].output_db is not None for index in found.worst),
    )
    return section("Worst layers", meaning, advice, _table(found, found.worst, ranked=True), every)


def _keep(pattern: str) -> Element:
    return command(keep_option(pattern))


def _table(found: LayerReport, indices: list[int], *, ranked: bool) -> Content:
    layers = [found.layers[index] for index in indices]
    figures: dict[str, list[float | None]] = {
        "Own": [layer.own_db for layer in layers],
        "Inherited": [layer.inherited_db for layer in layers],
        "Total": [layer.total_db for layer in layers],
        "Clipping": [layer.clipping_db for layer in layers],
        "Rounding": [layer.rounding_db for layer in layers],
        "Outputs": [layer.output_db for layer in layers],
    }
    figures = {h: column for h, column in figures.items() if any(db is not None for db in column)}
    rows = []
    for row, (index, layer) in enumerate(zip(indices, layers, strict=True)):
        about = shortened(layer.operator) + f", layer {index + 1:,}" * ranked
        subject = [
            name(layer.node or layer.tensor),
            tag("div", about, class_="aside"),
            _keep(layer.keep) if ranked and layer.keep else None,
        ]
        number = row + 1 if ranked else index + 1
        rows.append([f"{number:,}", subject, *(_error(dbs[row]) for dbs in figures.values())])
    columns = {"#": "rank", "Layer": "text", **dict.fromkeys(figures, "number narrow")}
    return table(columns, rows, shown=_NUMBERED if ranked else len(rows))
