"""The report on one screen."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from qwright.cli.check_view import check_parts
from qwright.cli.layers_view import layer_parts
from qwright.cli.search_view import search_parts
from qwright.cli.text import concluded, console, printable, table
from qwright.report import (
    InterfaceChange,
    OutputError,
    Report,
    ShapeReport,
    StepRecord,
    byte_size,
    counted,
    listed,
    sentences,
)
from qwright.report.speeds import Figures, speeds

_ROWS = 4  # of each list, unless all are asked for or the screen is too short
_NAME_WIDTH = 28
T = TypeVar("T")


def print_report(report: Report, *, verbose: bool) -> None:
    out = console()
    fitting = (
        rows
        for rows in range(_ROWS, 1, -1)
        if len(out.render_lines(Group(*_parts(report, rows)))) < max(out.height, 24)
    )
    rows = next(fitting, 1) if out.is_terminal or "LINES" in os.environ else _ROWS  # a log has room
    for part in _parts(report, None if verbose else rows):
        out.print(part, soft_wrap=isinstance(part, Text | str))


def print_warnings(report: Report) -> None:
    asked_for = report.verification.promise is not None or report.command == "compare"
    for line in _remarks(report, _ROWS, unchecked=asked_for):
        console(stderr=True).print(line, soft_wrap=True)


def _parts(report: Report, rows: int | None) -> Iterator[RenderableType]:
    if report.shapes is not None:
        yield from _shapes(report.shapes, rows)
        yield from _notes(report, rows)
    elif report.command == "check" and report.check is None:
        for part in report.parts:
            yield Text(printable(str(part.before.path)), "bold")
            yield from _parts(part, rows)
            yield ""
        yield from _notes(report, rows)
    elif report.command == "check" and report.check is not None:
        yield from check_parts(report.check, str(report.target), rows)
    else:
        yield from _outcome(report, rows)
    if report.command != "compare" and report.after.path is not None:
        yield f"Wrote {printable(report.after.path)}"


def _shapes(found: ShapeReport, rows: int | None) -> Iterator[RenderableType]:
    grid = table("", "", "")
    lists = {
        "input": found.inputs,
        "tensor": [] if rows else found.tensors,
        "output": found.outputs,
    }
    for role, tensors in lists.items():
        shown = rows and 2 * rows
        for tensor in tensors[:shown]:
            grid.add_row(role, printable(tensor.name), printable(sentences.type_and_shape(tensor)))
        if more := _more(tensors, shown):
            grid.add_row("", more)
    yield grid
    yield ""
    for kind, findings in {"assumed": found.assumptions, "lost at": found.lost}.items():
        lines = [f"{f.text} ({listed(f.nodes, 1 if rows else 8)})" for f in findings]
        yield from (
            Text.assemble((f"{kind} ", "yellow"), printable(x)) for x in _first(lines, rows)
        )
    yield concluded(sentences.of_shapes(found))


def _notes(report: Report, rows: int | None) -> Iterator[Text]:
    yield from (Text(f"note: {printable(note)}", "dim") for note in _first(report.notes, rows))


def _outcome(report: Report, rows: int | None) -> Iterator[RenderableType]:
    if (task := report.verification.task) is not None:
        yield from [Text(task.summary, "bold")] if task.summary else ()
        yield Text(printable(sentences.of_task(task)), "dim")
    yield _figures(report, is_crowded=rows == 1)
    if report.timing is not None:
        yield Text(printable(sentences.of_timing(report.timing)), "dim")
    if report.verification.outputs and not all(e.identical for e in report.verification.outputs):
        yield ""
        language = report.verification.language
        if language is not None:
            yield sentences.predictions(language, task)
        yield from _errors(report.verification.outputs, language.output if language else None, rows)
    if report.layers is not None:
        yield ""
        yield from layer_parts(report.layers, rows)
    if report.command != "compare":
        yield ""
        yield _changes(report, rows)
    yield ""
    if report.search is not None:
        yield from search_parts(report.search, rows)
    if report.steps:
        yield f"steps: {', '.join(map(_step, report.steps))}"
    yield from map(printable, _interface(report.interface, rows))
    yield from _remarks(report, rows, unchecked=True)
    yield from _notes(report, rows)
    record, is_cast = report.verification, any(edge.previous_type for edge in report.interface)
    if report.precompiled is not None:
        yield f"Compiled and loaded back on {sentences.placement(report.precompiled)}."
    if record.on_cpu is not None:
        yield sentences.on_cpu(record.on_cpu, is_cast=is_cast)
    if record.backend is not None and record.outputs:
        yield f"The errors above are from {sentences.placement(record.backend)}."
    yield concluded(sentences.of_verification(record, is_cast=is_cast))
    yield from filter(None, [sentences.advice(record)])


def _interface(edges: list[InterfaceChange], rows: int | None) -> Iterator[str]:
    """A caller needs each scale. Plain casts share a line, since a KV cache has dozens."""
    casts = defaultdict(list)
    for edge in edges:
        if edge.previous_type is not None:
            casts[edge.role, f"{edge.type}, not {edge.previous_type}"].append(edge.name)
            continue
        along = "" if edge.axis is None else f", along axis {edge.axis}"
        yield (
            f"{edge.role} {edge.name} is now {edge.type}: scale {edge.scale},"
            f" zero point {edge.zero_point}{along}"
        )
    for (role, types), names in casts.items():
        plural, verb = ("s", "are") if len(names) > 1 else ("", "is")
        yield f"{role}{plural} {listed(names, rows or len(names))} {verb} now {types}"


def _step(step: StepRecord) -> str:
    return step.command + (" (skipped)" if step.skipped else " (cached)" * step.cached)


def _figures(report: Report, *, is_crowded: bool) -> Table:
    before, after = report.before, report.after
    sides = ("A", "B") if report.command == "compare" else ("before", "after")
    grid = table("", *sides, "", right=range(1, 4))
    grid.add_row(
        "size",
        byte_size(before.bytes),
        byte_size(after.bytes),
        f"{after.bytes / before.bytes:.2f}x",
    )
    for part in report.parts if len(report.parts) > 1 else ():
        sizes = (byte_size(side.bytes) for side in (part.before, part.after))
        grid.add_row(Text(f"  {printable(str(part.after.path))}", "dim"), *sizes)
    for speed in speeds(report):
        _add_speed(grid, speed, with_intervals=not is_crowded)
    if (language := report.verification.language) is not None:
        _add_pair(grid, "perplexity", language.perplexity_before, language.perplexity_after, ",.2f")
    grid.add_row("nodes", f"{before.nodes:,}", f"{after.nodes:,}")
    if after.min_onnxruntime:
        releases = before.min_onnxruntime, after.min_onnxruntime
        grid.add_row("ONNX Runtime, x86 CPU", *(f"{r}+" if r else "" for r in releases))
    return grid


def _add_speed(grid: Table, speed: Figures, *, with_intervals: bool) -> None:
    name, unit = (f"{speed.phase} tokens/s", "") if speed.phase else ("latency", " ms")
    styles = [",.1f" if speed.phase or (x or 0) >= 10 else ".3f" for x in speed.values]
    figures = (
        f"{x:{style}}{unit}" if x else "" for x, style in zip(speed.values, styles, strict=True)
    )
    ratio = f"{speed.ratio:.2f}x" if speed.ratio else ""
    grid.add_row(f"{name}, {counted(speed.threads, 'thread')}", *figures, ratio)
    if with_intervals and any(speed.intervals):
        # Whole numbers keep four long bounds within a screen's width.
        styles = [
            ",.0f" if (x or 0) >= 100 else s for x, s in zip(speed.values, styles, strict=True)
        ]
        spans = map(sentences.span, [*speed.intervals, speed.ratio_interval], [*styles, ".2f"])
        grid.add_row("  at 95%", *spans, style="dim")


def _add_pair(grid: Table, name: str, old: float | None, new: float | None, style: str) -> None:
    if old or new:
        figures = (format(figure, style) if figure else "" for figure in (old, new))
        grid.add_row(name, *figures, f"{new / old:.2f}x" if old and new else "")


def _errors(
    outputs: list[OutputError], logits: str | None, rows: int | None
) -> list[RenderableType]:
    """The worst first. A language model's logits lead, with only the worst of its cache."""
    grid = table("output", "SQNR", "at 95%", "cosine", "largest error", right=range(1, 5))
    remarks: list[Text] = []
    if rows and logits is not None:
        rows = min(rows, 2)
    for error in sentences.worst_first(outputs, logits)[:rows]:
        name = printable(error.name)
        if rows and len(name) > _NAME_WIDTH:
            name = "..." + name[3 - _NAME_WIDTH :]
        if error.mismatch or error.identical:
            grid.add_row(name, printable(error.mismatch or "identical"))
        elif error.new_non_finite:
            grid.add_row(name, f"{error.new_non_finite:,} new NaN or infinite")
        else:
            sqnr = f"{error.sqnr_db:.1f} dB", sentences.sqnr_interval(error)
            grid.add_row(name, *sqnr, f"{error.cosine:.5f}", f"{error.max_abs_error:.3g}")
            if compared := sentences.of_comparison(error):
                remarks.append(Text(f"{name}: {compared}", "dim"))
    if more := _more(outputs, rows):
        grid.add_row(more)
    return [grid, *remarks]


def _changes(report: Report, rows: int | None) -> Table:
    grid = table("", "", "", right=range(1, 2))
    grid.columns[0].no_wrap = grid.columns[1].no_wrap = True
    for change in report.changes[:rows]:
        grid.add_row("applied", f"{change.count:,}", f"{change.rule} ({change.fidelity})")
    if more := _more(report.changes, rows):
        grid.add_row("", "", more)
    if not report.changes:
        grid.add_row("applied", "0", "no rule found anything to change")
    for decline in report.declined[:rows]:
        is_named = not rows or report.command == "cast-io"  # which declines names that users know
        where = f" ({listed(decline.nodes, 2 if rows else 8)})" * is_named
        text = printable(f"{decline.rule}: {decline.reason}{where}")
        grid.add_row("declined", f"{len(decline.nodes):,}", text)
    if more := _more(report.declined, rows):
        grid.add_row("", "", more)
    for weight in () if rows else report.weights_left_float:
        grid.add_row(
            "in float", byte_size(weight.bytes), printable(f"{weight.name}: {weight.reason}")
        )
    return grid


def _remarks(report: Report, rows: int | None, *, unchecked: bool) -> Iterator[Text]:
    lists = {"warning": report.warnings, "not checked": report.verification.unchecked * unchecked}
    for kind, remarks in lists.items():
        for remark in _first(remarks, rows):
            yield Text.assemble((f"{kind}: ", "yellow"), printable(remark))


def _first(lines: list[str], rows: int | None) -> list[str]:
    """The count of the rest shares a line, so that it takes no room of its own."""
    shown = lines[:rows]
    if more := _more(lines, rows):
        shown[-1] += f" ... {more}"
    return shown


def _more(items: Sequence[T], rows: int | None) -> str:
    hidden = len(items[rows:]) if rows else 0
    return f"and {hidden:,} more (-v shows all)" if hidden else ""
