"""Text for a terminal. Names come from models, so nothing in them may act as markup."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from qwright.report.sentences import Conclusion, printable

__all__ = ["concluded", "console", "printable", "table"]

_STYLES = {"good": "bold green", "plain": "bold", "doubtful": "bold yellow", "bad": "bold red"}


def concluded(conclusion: Conclusion) -> Text:
    return Text(conclusion.text, _STYLES[conclusion.tone])


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with status 1


def console(*, stderr: bool = False) -> Console:
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def table(*headers: str, right: range = range(0)) -> Table:
    """A table without rules. The columns in `right` hold numbers."""
    grid = Table(box=None, pad_edge=False, show_header=any(headers), header_style="dim")
    for index, header in enumerate(headers):
        grid.add_column(header, justify="right" if index in right else "left", overflow="fold")
    return grid
