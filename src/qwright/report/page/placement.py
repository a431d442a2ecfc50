"""What a model holds, and where its nodes run."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element

from qwright.report import sentences
from qwright.report.page.chart import legend, patch, strip
from qwright.report.page.markup import (
    Content,
    badge,
    command,
    entries,
    name,
    names,
    note,
    prose,
    section,
    table,
    tag,
)
from qwright.report.page.numbers import share
from qwright.report.problems import GRAVE, described, fallen
from qwright.report.records import Problem, Report
from qwright.report.wording import byte_size, counted, listed

_LEAST_SHARE = 0.012  # of the nodes. Smaller partitions would be too thin to see, and share a part.


def findings(report: Report) -> Element | None:
    if report.check is None or not report.check.findings:
        return None
    grave_first = sorted(report.check.findings, key=lambda problem: problem.effect not in GRAVE)
    return section(f"Findings for {report.target}", entries(map(_problem, grave_first)))


def _problem(problem: Problem) -> tuple[Element, Content]:
    label = badge(
        problem.effect.replace("-", " "), "bad" if problem.effect in GRAVE else "doubtful"
    )
    text = f"{described(problem).rstrip('.')}." + " This holds on any target." * problem.everywhere
    mend = tag("div", "Mend: ", command(problem.mend), class_="aside") if problem.mend else None
    return label, [prose(text), names(problem.nodes), mend]


def partitions(report: Report) -> Element | None:
    found, target = report.check, str(report.target)
    if found is None or not (found.partitions or found.fallbacks):
        return None
    sizes, left = sorted(found.partitions, reverse=True), fallen(found)
    total = sum(sizes) + left
    big = [n for n in sizes if n >= _LEAST_SHARE * total]
    parts = [(n, "new", f"A partition of {counted(n, 'node')}") for n in big]
    if small := sizes[len(big) :]:
        tip = f"{counted(len(small), 'small partition')}, with {counted(sum(small), 'node')}"
        parts.append((sum(small), "own", tip))
    parts.append((left, "fallen", f"{counted(left, 'node')} on the CPU"))
    key = {
        f"{counted(sum(sizes), 'node')} on {target}": patch("new") if sizes else None,
        f"{sum(small):,} of them in {counted(len(small), 'small partition')}": (
            patch("own") if small else None
        ),
        f"{left:,} on the CPU": patch("fallen") if left else None,
    }
    largest = f"Nodes in each, the largest first: {listed(f'{n:,}' for n in sizes)}."
    return section(
        "Partitions",
        note(
            sentences.of_check(found, target).text + " " if report.command != "check" else None,
            largest if len(sizes) > 1 else None,
        ),
        strip(parts, total, "tall"),
        legend(key),
        entries(map(_problem, found.fallbacks), shown=6),
    )


def back_end(report: Report) -> Element | None:
    """What the back end itself did, which `partitions` only foresees."""
    run = report.verification.backend or report.precompiled
    if run is None or not run.fallback:
        return None
    return section(
        "Left to the CPU by the back end",
        note(f"As reported by {sentences.placement(run)}."),
        ranking("Operator", "Nodes", {op: (n, f"{n:,}") for op, n in run.fallback.items()}),
    )


def contents(report: Report) -> Element | None:
    found = report.check
    if found is None:
        return None
    arithmetic = f"{counted(found.multiply_adds, 'multiply-add')}"
    arithmetic += f", {share(found.quantized_share)} quantized"
    if found.weight_only_share:
        arithmetic += f", {share(found.weight_only_share)} with only the weight quantized"
    facts = {
        "Size": byte_size(report.after.bytes),
        "Nodes": f"{found.nodes:,} once constants are folded",
        "Arithmetic": arithmetic,
    }
    stored = {kind: (size, byte_size(size)) for kind, size in found.bytes_by_type.items()}
    return section(
        "Contents",
        tag("dl", ([tag("dt", k), tag("dd", v)] for k, v in facts.items()), class_="facts"),
        ranking("Stored as", "Size", stored),
    )


def ranking(subject: str, measure: str, amounts: Mapping[str, tuple[int, str]]) -> Content:
    """Each amount comes with its text."""
    total = sum(amount for amount, _ in amounts.values())
    rows = (
        (name(key), strip([(amount, "new", share(amount / max(total, 1)))], total), text)
        for key, (amount, text) in sorted(amounts.items(), key=lambda item: -item[1][0])
    )
    return table({subject: "text", "Share": "text", measure: "number"}, rows)
