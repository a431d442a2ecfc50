"""What `qwright shapes` found."""

from xml.etree.ElementTree import Element

from qwright.report.page.markup import Content, badge, entries, name, names, section, table, tag
from qwright.report.records import Report, TensorInfo
from qwright.report.sentences import type_and_shape


def edges(report: Report) -> Content:
    if report.shapes is None:
        return None
    lists = {"Inputs": report.shapes.inputs, "Outputs": report.shapes.outputs}
    return [section(title, _table(items)) for title, items in lists.items() if items]


def doubts(report: Report) -> Content:
    if report.shapes is None:
        return None
    lists = {
        ("Assumptions", "assumed"): report.shapes.assumptions,
        ("Where shapes are lost", "lost"): report.shapes.lost,
    }
    return [
        section(title, entries((badge(kind, "doubtful"), [f.text, names(f.nodes)]) for f in found))
        for (title, kind), found in lists.items()
        if found
    ]


def tensors(report: Report) -> Element | None:
    if report.shapes is None or not report.shapes.tensors:
        return None
    return section("Tensors", _table(report.shapes.tensors))


def _table(items: list[TensorInfo]) -> Content:
    rows = ([name(tensor.name), tag("code", type_and_shape(tensor))] for tensor in items)
    return table({"Name": "text", "Type and shape": "text"}, rows)
