"""The page as a tree. A string can only become text, so no name can act as markup."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias
from xml.etree.ElementTree import Element

from qwright.report.sentences import printable

Content: TypeAlias = "Element | str | Iterable[Content] | None"

_LONGEST_NAME = 120
_SHOWN, _LEAST_FOLDED = 10, 3  # a fold takes a line itself


def tag(kind: str, /, *content: Content, **attributes: str | float | None) -> Element:
    """`class_` is `class`, and `aria_label` is `aria-label`."""
    element = Element(kind)
    for key, value in attributes.items():
        if value is not None:
            text = printable(value) if isinstance(value, str) else f"{round(value, 2):g}"
            element.set(key.rstrip("_").replace("_", "-"), text)
    _fill(element, content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str) and len(element):
        element[-1].tail = (element[-1].tail or "") + printable(content)
    elif isinstance(content, str):
        element.text = (element.text or "") + printable(content)
    else:
        for part in content or ():
            _fill(element, part)


def shortened(text: str) -> str:
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[-half:]}"


def name(text: str) -> Element:
    """A name from a model. A very long one is whole only in its tooltip."""
    short = shortened(text)
    return tag("code", short, title=None if short == text else text)


def names(texts: Sequence[str]) -> Element | None:
    if len(texts) <= 1:
        return tag("div", name(texts[0]), class_="names") if texts else None
    summary = tag("summary", name(texts[0]), f" and {len(texts) - 1:,} more")
    rest = tag("ul", (tag("li", name(text)) for text in texts[1:]))
    return tag("details", summary, rest, class_="names")


def command(text: str) -> Element:
    """Something to copy, and so never shortened."""
    return tag("code", text, class_="command")


def prose(text: str) -> Content:
    """A message, whose commands stand between backticks."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return text
    return [command(part) if index % 2 else part for index, part in enumerate(parts)]


def badge(text: str, tone: str = "plain") -> Element:
    return tag("span", text, class_=f"badge {tone}")


def note(*content: Content) -> Element:
    return tag("p", *content, class_="note")


def section(title: str, *content: Content) -> Element:
    return tag("section", tag("h2", title), *content)


def folded(summary: str, *content: Content) -> Element:
    return tag("details", tag("summary", summary), *content, class_="fold")


def split(parts: list[Element], shown: int = _SHOWN) -> tuple[list[Element], list[Element]]:
    """Those to show, and those to fold."""
    return (parts, []) if len(parts) < shown + _LEAST_FOLDED else (parts[:shown], parts[shown:])


def entries(items: Iterable[tuple[Element, Content]], shown: int = _SHOWN) -> Content:
    """A list with a badge before each item."""
    first, rest = split([tag("li", label, " ", tag("div", body)) for label, body in items], shown)
    return [
        tag("ul", first, class_="entries") if first else None,
        folded(f"{len(rest):,} more", tag("ul", rest, class_="entries")) if rest else None,
    ]


def table(
    columns: dict[str, str], rows: Iterable[Sequence[Content]], shown: int = _SHOWN
) -> Content:
    """`columns` gives each heading a class: `text` (or `text wide`), `word`, `number`, `rank`."""

    def line(row: Sequence[Content]) -> Element:
        cells = zip(columns.items(), row, strict=True)
        return tag("tr", (tag("td", c, class_=kind, data_label=h) for (h, kind), c in cells))

    def grid(lines: list[Element]) -> Element:
        headings = (tag("th", heading, class_=kind) for heading, kind in columns.items())
        layout = "stacks" if len(columns) > 3 or "text wide" in columns.values() else None
        return tag("table", tag("thead", tag("tr", headings)), tag("tbody", lines), class_=layout)

    first, rest = split(list(map(line, rows)), shown)
    return [
        grid(first) if first else None,
        folded(f"{len(rest):,} more", grid(rest)) if rest else None,
    ]
