"""The worst tensors' values, beside the ranges that their quantizers cover."""

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from qwright.report.layers import TensorHistogram
from qwright.report.page.axes import Axis, axis_within
from qwright.report.page.chart import Chart, Point, legend, patch, stroke
from qwright.report.page.markup import Content, folded, name, note, section, split, tag
from qwright.report.page.numbers import figure, is_finite, share
from qwright.report.records import Report

_MOST_BINS = 128
_FLOOR = -0.5  # of the logarithm, so that a bin with one value shows
_THOUSANDS = ("", "k", "M", "G", "T", "P", "E")

_Bin = tuple[float, float, int]  # from, to, and how many values


def ranges(report: Report) -> Element | None:
    if report.layers is None or not report.layers.histograms:
        return None
    first, rest = split(list(map(_card, report.layers.histograms)), shown=4)
    key: dict[str, Content] = {
        "values in range": patch("kept"),
        "chosen range": [patch("covered"), stroke("edge")],
        "clipped values": patch("clipped"),
    }
    return section(
        "Ranges of the worst tensors",
        note("The original's values. What lies outside a quantizer's range is clipped to it."),
        legend(key),
        tag("div", first, class_="cards pairs"),
        folded(f"{len(rest):,} more", tag("div", rest, class_="cards pairs")) if rest else None,
    )


def _card(histogram: TensorHistogram) -> Element:
    if histogram.low is None and histogram.high is None:
        caption = "Its range is found at run time."
    else:
        clipped = share(histogram.clipped_share) if histogram.clipped_share else "Nothing"
        caption = (
            f"Range {figure(histogram.low)} to {figure(histogram.high)}. {clipped} is clipped."
        )
    can_draw = any(histogram.counts) and is_finite(histogram.stop - histogram.start)
    return tag(
        "div",
        tag("h3", name(histogram.tensor)),
        tag("p", caption, class_="aside"),
        _chart(histogram, caption) if can_draw else note("It has no finite values to draw."),
        class_="card",
    )


def _chart(histogram: TensorHistogram, caption: str) -> Element:
    bins, ends = list(_bins(histogram)), (histogram.low, histogram.high)
    x = axis_within("Value", (histogram.start, histogram.stop, *ends), steps=6, margin=0.03)
    chart = Chart(x, _counts_axis(max(count for _, _, count in bins)))
    low = histogram.low if is_finite(histogram.low) else -math.inf
    high = histogram.high if is_finite(histogram.high) else math.inf
    if not histogram.clipped_share:  # a bin may reach further than its values do
        parts = [(-math.inf, math.inf, "kept", "Values in range")]
    else:
        tip = f"Clipped: {share(histogram.clipped_share)} of the values, on both sides together"
        parts = [
            (low, high, "kept", "Values in range"),
            (-math.inf, math.nextafter(low, -math.inf), "clipped", tip),
            (math.nextafter(high, math.inf), math.inf, "clipped", tip),
        ]
    return chart.drawn(
        f"A histogram. {caption}",
        chart.band(low, high, "covered", caption) if any(map(is_finite, ends)) else None,
        (
            chart.curve(outline, style, tip)
            for left, right, style, tip in parts
            for outline in _outlines(bins, left, right)
        ),
        (chart.upright(end, "edge", figure(end, ".6g")) for end in ends if is_finite(end)),
    )


def _bins(histogram: TensorHistogram) -> Iterator[_Bin]:
    counts, start = histogram.counts, histogram.start
    size, width = math.ceil(len(counts) / _MOST_BINS), (histogram.stop - start) / len(counts)
    for first in range(0, len(counts), size):
        group = counts[first : first + size]
        yield start + first * width, start + (first + len(group)) * width, sum(group)


def _counts_axis(most: int) -> Axis:
    top = max(math.log10(most), 1)
    ticks: dict[float, str] = {
        power: f"{10 ** (power % 3)}{_THOUSANDS[power // 3]}"
        for power in range(0, math.floor(top) + 1, math.ceil(top / 4))
    }
    return Axis("Count, on a log scale", _FLOOR, top + 0.2, ticks)


def _outlines(bins: list[_Bin], left: float, right: float) -> list[list[Point]]:
    """Bars that touch make one shape, which is never thinner than its own line."""
    shapes: list[list[Point]] = []
    for start, stop, count in bins:
        start, stop = max(start, left), min(stop, right)
        if count and start <= stop:
            height = math.log10(count)
            if shapes and shapes[-1][-1][0] == start:
                shapes[-1].pop()
            else:
                shapes.append([(start, _FLOOR)])
            shapes[-1] += [(start, height), (stop, height), (stop, _FLOOR)]
    return shapes
