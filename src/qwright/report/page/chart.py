"""Charts in inline SVG.

Places are percentages of the plot, so a chart fits any width while its text keeps its size.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from qwright.report.page.axes import Axis
from qwright.report.page.markup import Content, tag

Point = tuple[float, float]


def percent(value: float) -> str:
    return f"{round(value, 2):g}%"


def tooltip(text: str | None) -> Element | None:
    return None if text is None else tag("title", text)


@dataclass(frozen=True)
class Chart:
    """Its methods take values on the axes, and a class that the style sheet draws."""

    x: Axis
    y: Axis

    def place(self, point: Point) -> Point:
        return self.x.at(point[0]), 100 - self.y.at(point[1])

    def line(self, start: Point, end: Point, style: str, tip: str | None = None) -> Element:
        x1, y1, x2, y2 = map(percent, (*self.place(start), *self.place(end)))
        return tag("line", tooltip(tip), x1=x1, y1=y1, x2=x2, y2=y2, class_=style)

    def level(self, y: float, style: str, tip: str | None = None) -> Element:
        return self.line((self.x.start, y), (self.x.stop, y), style, tip)

    def upright(self, x: float, style: str, tip: str | None = None) -> Element:
        return self.line((x, self.y.start), (x, self.y.stop), style, tip)

    def box(self, corner: Point, opposite: Point, style: str, tip: str | None = None) -> Element:
        (x1, y1), (x2, y2) = self.place(corner), self.place(opposite)
        x, y, width, height = map(percent, (min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)))
        return tag("rect", tooltip(tip), x=x, y=y, width=width, height=height, class_=style)

    def band(self, left: float, right: float, style: str, tip: str | None = None) -> Element:
        return self.box((left, self.y.start), (right, self.y.stop), style, tip)

    def curve(self, points: Iterable[Point], style: str, tip: str | None = None) -> Element:
        places = " ".join(f"{x:.2f},{y:.2f}" for x, y in map(self.place, points))
        line = tag("polyline", tooltip(tip), points=places, class_=style)
        return tag("svg", line, viewBox="0 0 100 100", preserveAspectRatio="none")

    def pin(self, point: Point, *shapes: Content, tip: str | None = None) -> Element:
        """Shapes whose sizes are pixels, around a point."""
        x, y = map(percent, self.place(point))
        return tag("svg", tag("g", tooltip(tip), *shapes), x=x, y=y)

    def drawn(self, description: str, *marks: Content, key: Content = None) -> Element:
        grid = [self.level(value, "grid") for value in self.y.ticks]
        for value, text in self.y.ticks.items():
            y = percent(100 - self.y.at(value))
            grid.append(tag("text", text, x=-8, y=y, dy=4, text_anchor="end"))
        for value, text in self.x.ticks.items():
            label = tag("text", text, y=19, text_anchor="middle")
            grid.append(self.pin((value, self.y.start), tag("line", y2=5, class_="axis"), label))
        grid.append(self.level(self.y.start, "axis"))
        plot = tag("svg", grid, *marks, role="img", aria_label=description)
        is_wide = max(map(len, self.y.ticks.values()), default=0) > 4
        return tag(
            "figure",
            tag("div", tag("span", self.y.label), key, class_="y-label"),
            tag("div", plot, class_="plot"),
            tag("div", self.x.label, class_="x-label"),
            class_="chart" + " wide-ticks" * is_wide,
        )


def dot(style: str, radius: float = 4.5) -> Element:
    return tag("circle", r=radius, class_=style)


def cross() -> Element:
    return tag("path", d="M-4 -4L4 4M4 -4L-4 4", class_="cross")


def stroke(style: str) -> Element:
    return tag("line", x1=-10, x2=10, class_=style)


def patch(style: str) -> Element:
    return tag("rect", x=-5, y=-5, width=10, height=10, class_=style)


def legend(keys: Mapping[str, Content]) -> Element:
    """Each meaning beside its shape."""
    items = (
        tag("li", tag("svg", shape, viewBox="-10 -10 20 20", aria_hidden="true"), meaning)
        for meaning, shape in keys.items()
        if shape is not None
    )
    return tag("ul", items, class_="legend")


def strip(parts: Sequence[tuple[float, str, str]], whole: float, style: str = "") -> Element:
    """A horizontal bar. Each part has a size, a class and a tooltip."""
    boxes, left = [], 0.0
    for size, kind, tip in parts:
        width = 100 * (size / whole) if whole > 0 and size > 0 else 0
        place = {"x": percent(left), "width": percent(max(width, 0.3) if width else 0)}
        boxes.append(tag("rect", tooltip(tip), **place, height="100%", class_=kind))
        left += width
    return tag("svg", boxes, class_=f"strip {style}".rstrip(), aria_hidden="true")
