"""The plans that a search tried."""

from collections.abc import Iterator

from rich.console import RenderableType

from qwright.cli.text import printable, table
from qwright.report import SearchReport, byte_size, sentences


def search_parts(search: SearchReport, rows: int | None) -> Iterator[RenderableType]:
    yield printable(f"search: {sentences.of_search(search)}")
    if rows is None:
        grid = table("raised", "agreement", "SQNR", "size", "latency", "", right=range(5))
        for trial in sorted(search.trials, key=lambda trial: trial.raised):
            outcome = "chosen" if trial.chosen else "" if trial.meets_goal else "falls short"
            grid.add_row(
                f"{trial.raised:,}",
                "" if trial.agreement is None else f"{trial.agreement:.1%}",
                f"{trial.sqnr_db:.1f} dB",
                byte_size(trial.bytes),
                f"{trial.latency_ms:,.2f} ms" if trial.latency_ms else "",
                ": ".join(filter(None, (outcome, trial.name))),
            )
        yield grid
