"""What a command did to the model, and what it declined to do."""

from xml.etree.ElementTree import Element

from qwright.report.page.figures import sides
from qwright.report.page.markup import (
    Content,
    badge,
    folded,
    name,
    names,
    note,
    prose,
    section,
    table,
)
from qwright.report.page.numbers import figure
from qwright.report.page.placement import ranking
from qwright.report.page.verdict import only_looks
from qwright.report.records import Fidelity, InterfaceChange, Report
from qwright.report.wording import byte_size

_TONES = {Fidelity.EXACT: "good", Fidelity.ROUNDING: "plain", Fidelity.LOSSY: "doubtful"}


def fidelity(kind: Fidelity) -> Element:
    return badge(kind.value, _TONES[kind])


def promises() -> Element:
    return note(
        "An exact rule keeps every bit, a rounding rule differs only by float rounding, and a lossy"
        " rule changes what is quantized, or how."
    )


def rules_fired(report: Report) -> Element | None:
    if only_looks(report) or report.command == "compare":
        return None
    if not report.changes:
        return section("Rules fired", note("No rule found anything to change."))
    rows = ((name(c.rule), fidelity(c.fidelity), f"{c.count:,}") for c in report.changes)
    columns = {"Rule": "text", "Class": "word", "Times": "number"}
    return section("Rules fired", promises(), table(columns, rows))


def rules_declined(report: Report) -> Element | None:
    if not report.declined:
        return None
    rows = (
        (name(d.rule), (prose(d.reason), names(d.nodes)), f"{len(d.nodes):,}")
        for d in report.declined
    )
    columns = {"Rule": "text", "Reason": "text wide", "Nodes": "number"}
    return section("Rules declined", table(columns, rows))


def weights_left_float(report: Report) -> Element | None:
    if not report.weights_left_float:
        return None
    rows = ((name(w.name), prose(w.reason), byte_size(w.bytes)) for w in report.weights_left_float)
    columns = {"Weight": "text", "Reason": "text wide", "Size": "number"}
    return section("Weights left in float", table(columns, rows))


def steps(report: Report) -> Element | None:
    if not report.steps:
        return None
    rows = (
        [str(number), name(s.command), "skipped" if s.skipped else "cached" if s.cached else "run"]
        for number, s in enumerate(report.steps, 1)
    )
    return section("Steps", table({"#": "rank", "Command": "text", "Outcome": "number"}, rows))


def interface(report: Report) -> Element | None:
    if not report.interface:
        return None
    rows = ([name(edge.name), edge.role, _new_type(edge)] for edge in report.interface)
    is_scaled = any(edge.previous_type is None for edge in report.interface)
    return section(
        "Changed inputs and outputs",
        note("The real value is ", name("(value - zero point) * scale"), ".")
        if is_scaled
        else None,
        table({"Name": "text", "Role": "word", "Now": "text wide"}, rows),
    )


def _new_type(edge: InterfaceChange) -> Content:
    if edge.previous_type is not None:
        return [name(edge.type), ", not ", name(edge.previous_type)]
    # A caller needs every digit.
    parameters = f"scale {edge.scale}, zero point {edge.zero_point}"
    if edge.axis is None:
        return [name(edge.type), f" with {parameters}"]
    return [name(edge.type), folded(f"Scales along axis {edge.axis}", parameters)]


def operators(report: Report) -> Element | None:
    old, new = report.before.operators, report.after.operators
    if not (old or new):
        return None
    if only_looks(report):
        counts = {operator: (count, f"{count:,}") for operator, count in old.items()}
        return section("Operators", ranking("Operator", "Nodes", counts))
    pairs = [(op, old.get(op, 0), new.get(op, 0)) for op in {*old, *new}]
    pairs.sort(key=lambda pair: (-abs(pair[2] - pair[1]), -pair[2], pair[0]))
    rows = [(name(op), f"{a:,}", f"{b:,}", figure(b - a or None, "+,")) for op, a, b in pairs]
    columns = {"Operator": "text", **dict.fromkeys((*sides(report), "Change"), "number")}
    return section("Operators", table(columns, rows, shown=6))
