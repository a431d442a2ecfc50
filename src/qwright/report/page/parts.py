"""A folder's graphs, and what a model that generates wrote before and after."""

from xml.etree.ElementTree import Element

from qwright.report import sentences
from qwright.report.page.markup import badge, name, section, table
from qwright.report.records import Report
from qwright.report.wording import byte_size


def graphs(report: Report) -> Element | None:
    if len(report.parts) < 2:
        return None
    if report.command == "check":
        verdicts = (
            (
                name(str(x.before.path)),
                byte_size(x.before.bytes),
                sentences.of_check(x.check, str(x.target)).text,
            )
            for x in report.parts
            if x.check
        )
        return section(
            "Graphs", table({"File": "text", "Size": "number", "Check": "text wide"}, verdicts)
        )
    sides = ("A", "B") if report.command == "compare" else ("Before", "After")
    columns = {"File": "text", **dict.fromkeys((*sides, "Nodes"), "number")}
    rows = (
        (
            name(str(x.after.path)),
            byte_size(x.before.bytes),
            byte_size(x.after.bytes),
            f"{x.after.nodes:,}",
        )
        for x in report.parts
    )
    return section("Graphs", table(columns, rows))


def examples(report: Report) -> Element | None:
    task = report.verification.task
    if task is None or not task.examples:
        return None
    sides = ("A", "B") if report.command == "compare" else ("Original", "Result")
    has_prompts = any(example.prompt for example in task.examples)
    columns = dict.fromkeys(("Prompt", *sides)[not has_prompts :], "text wide")
    rows = (
        (x.prompt, x.original, badge("identical", "good") if x.result == x.original else x.result)
        for x in task.examples
    )
    return section("Greedy outputs", table(columns, (row[not has_prompts :] for row in rows)))
