"""A report as one HTML page, which has no script and loads nothing."""

from collections.abc import Mapping, Sequence

from qwright.report.page import (
    depth,
    edits,
    figures,
    histograms,
    parts,
    placement,
    plans,
    shapes,
    verdict,
)
from qwright.report.page.document import SIGNATURE, document
from qwright.report.page.markup import name, section, table, tag
from qwright.report.records import Fidelity, Report
from qwright.report.wording import counted

__all__ = ["SIGNATURE", "render", "render_rules"]

_PARTS = (
    verdict.header,
    figures.before_and_after,
    parts.examples,
    parts.graphs,
    figures.outputs,
    edits.interface,
    depth.error_by_depth,
    depth.worst_layers,
    plans.plans_tried,
    histograms.ranges,
    placement.findings,
    placement.partitions,
    placement.back_end,
    placement.contents,
    shapes.edges,
    shapes.doubts,
    shapes.tensors,
    edits.steps,
    edits.rules_fired,
    edits.rules_declined,
    edits.weights_left_float,
    edits.operators,
    verdict.notes,
)


def render(report: Report) -> str:
    """Each part gives nothing where the report has nothing for it."""
    return document(verdict.title(report), (part(report) for part in _PARTS))


def render_rules(families: Mapping[str, Sequence[tuple[str, Fidelity, str]]]) -> str:
    """Each rule is its name, its class and what it does."""
    columns = {"Rule": "text", "Class": "word", "What it does": "text wide"}
    sections = []
    for family, rules in families.items():
        rows = [(name(rule), edits.fidelity(kind), summary) for rule, kind, summary in rules]
        sections.append(section(family, table(columns, rows, shown=len(rows))))
    count = counted(sum(map(len, families.values())), "rule")
    header = tag("header", verdict.masthead("rules"), tag("h1", count), edits.promises())
    return document("qwright rules", header, sections)
