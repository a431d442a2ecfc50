"""The top of the page: what came of the command, and what to beware of."""

from collections.abc import Iterator
from pathlib import PurePath
from xml.etree.ElementTree import Element

from qwright.report import sentences
from qwright.report.page.markup import Content, badge, entries, name, prose, section, shortened, tag
from qwright.report.page.numbers import decibels
from qwright.report.records import Report, Status

_SIGNS = {"good": "✓", "plain": "i", "doubtful": "!", "bad": "✕"}


def title(report: Report) -> str:
    path = report.before.path
    return f"qwright {report.command}" + (f": {shortened(PurePath(path).name)}" if path else "")


def masthead(command: str, target: str | None = None) -> Element:
    aim = tag("span", f"for {target}") if target else None
    return tag("p", tag("b", "qwright"), f" {command} ", aim, class_="masthead")


def header(report: Report) -> Element:
    conclusion, details = _conclusion(report)
    banner = tag(
        "div",
        tag("span", _SIGNS[conclusion.tone], class_="sign", aria_hidden="true"),
        tag("div", tag("h1", conclusion.text), (tag("p", detail) for detail in details)),
        class_=f"verdict {conclusion.tone}",
    )
    files = [(tag("dt", role), tag("dd", name(path))) for role, path in _files(report) if path]
    return tag(
        "header",
        masthead(report.command, report.target),
        banner,
        tag("dl", files, class_="facts") if files else None,
        entries(_cautions(report), shown=4),
    )


def notes(report: Report) -> Element | None:
    if not report.notes:
        return None
    return section("Notes", entries((badge("note"), prose(text)) for text in report.notes))


def only_looks(report: Report) -> bool:
    """Whether the command neither changed the graph nor ran it."""
    return report.command in ("check", "shapes")


def _conclusion(report: Report) -> tuple[sentences.Conclusion, list[Content]]:
    record, details = report.verification, list(_reasons(report))
    is_cast = any(edge.previous_type for edge in report.interface)
    conclusion = sentences.of_verification(record, is_cast=is_cast)
    if report.shapes is not None:
        conclusion = sentences.of_shapes(report.shapes)
    elif report.command == "check" and report.check is not None:
        conclusion = sentences.of_check(report.check, str(report.target))
    elif record.status is Status.MEASURED and (measured := _worst_output(report)):
        details.append(conclusion.text)
        conclusion = measured
    if record.status is Status.FAILED:  # which `check --strict` makes of a model that is split
        conclusion = conclusion._replace(tone="bad")
    if record.task is not None:
        if record.task.summary and conclusion.tone == "plain":
            details.insert(0, conclusion.text)
            lead = record.task.summary
            conclusion = conclusion._replace(text=f"{lead[0].upper()}{lead[1:]}.")
        elif record.task.summary:
            details.append(f"The task: {record.task.summary}.")
        details.append(prose(sentences.of_task(record.task)))
    details += filter(None, [sentences.advice(record)])
    if record.language is not None:
        details.append(f"{sentences.predictions(record.language, record.task)}.")
    if record.backend is not None and record.outputs:
        details.append(f"The outputs' errors are from {sentences.placement(record.backend)}.")
    if record.on_cpu is not None:
        details.append(sentences.on_cpu(record.on_cpu, is_cast=is_cast))
    if report.precompiled is not None:
        details.append(f"Compiled and loaded back on {sentences.placement(report.precompiled)}.")
    return conclusion, details


def _reasons(report: Report) -> Iterator[Content]:
    record = report.verification
    if record.failure:
        reason = record.failure[0].upper() + record.failure[1:].rstrip(".")
        yield tag("strong", prose(f"{reason}."))
    if record.broken_by:
        yield ["The first rule to break its promise is ", name(record.broken_by), "."]
    if record.status is Status.FAILED and report.command not in ("check", "compare"):
        yield "No model was written."


def _worst_output(report: Report) -> sentences.Conclusion | None:
    outputs, language = report.verification.outputs, report.verification.language
    if all(error.identical for error in outputs):
        return None
    worst = sentences.worst_first(outputs)[0]
    if not sentences.is_sound(worst):
        fault = "does not match the original's" if worst.mismatch else "has NaN or infinite values"
        return sentences.Conclusion(f"An output {fault}.", "bad")
    subject = "The worst output has" if len(outputs) > 1 else "The output has"
    if language is not None:
        worst = sentences.worst_first(outputs, language.output)[0]
        subject = "The logits have"
    return sentences.Conclusion(f"{subject} an SQNR of {decibels(worst.sqnr_db)}.", "plain")


def _files(report: Report) -> Iterator[tuple[str, str | None]]:
    roles = ("A", "B") if report.command == "compare" else ("Read", "Wrote")
    return zip(roles, (report.before.path, report.after.path), strict=True)


def _cautions(report: Report) -> Iterator[tuple[Element, Content]]:
    if only_looks(report):  # its own sections say all of this
        return
    lists = {"not checked": report.verification.unchecked, "warning": report.warnings}
    for kind, texts in lists.items():
        yield from ((badge(kind, "doubtful"), prose(text)) for text in texts)
