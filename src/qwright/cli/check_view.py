"""What `qwright check` found, on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from qwright.cli.text import concluded, printable, table
from qwright.report import CheckReport, Problem, byte_size, counted, listed
from qwright.report.problems import GRAVE
from qwright.report.sentences import of_check


def check_parts(found: CheckReport, target: str, rows: int | None) -> Iterator[RenderableType]:
    yield _contents(found)
    yield ""
    for problems in (found.findings, found.fallbacks):
        for problem in problems[:rows]:
            yield from _problem(problem, every_node=rows is None)
        if rows and problems[rows:]:
            yield Text(f"and {len(problems) - rows:,} more (-v shows all)", "dim")
    yield concluded(of_check(found, target))


def _contents(found: CheckReport) -> Table:
    grid = table("", "")
    sizes = [f"{byte_size(size)} {name}" for name, size in found.bytes_by_type.items()]
    grid.add_row("stored", listed(sizes, 4) or "nothing")
    shares = f"{found.quantized_share:.0%} quantized"
    if found.weight_only_share:
        shares += f", {found.weight_only_share:.0%} with only the weight quantized"
    grid.add_row("arithmetic", f"{counted(found.multiply_adds, 'multiply-add')}, {shares}")
    grid.add_row("nodes", f"{found.nodes:,} once constants are folded")
    if found.fallbacks:
        grid.add_row("partitions", listed(counted(n, "node") for n in found.partitions) or "none")
    return grid


def _problem(problem: Problem, *, every_node: bool) -> Iterator[Text]:
    count = f"{len(problem.nodes):,} " if problem.nodes else ""
    names = listed(problem.nodes, len(problem.nodes) if every_node else 1)
    yield Text.assemble(
        (f"{problem.effect.replace('-', ' ')}: ", "red" if problem.effect in GRAVE else "yellow"),
        printable(f"{count}{problem.operator}: {problem.reason}"),
        (printable(f" ({names})" if names else ""), "dim"),
    )
    if problem.mend:
        yield Text(printable(f"  mend: {problem.mend}"))
