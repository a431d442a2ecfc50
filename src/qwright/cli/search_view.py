"""The plans that a search tried."""

from collections.abc import Iterator

from rich.console import RenderableType

from qwright.cli.text import table
from qwright.report import SearchReport, byte_size, counted


def search_parts(search: SearchReport, rows: int | None) -> Iterator[RenderableType]:
    default, chosen = search.trials[0], next(trial for trial in search.trials if trial.chosen)
    yield (
        f"search: {counted(len(search.trials), 'plan')} tried, from {default.sqnr_db:.1f} dB to"
        f" {chosen.sqnr_db:.1f} dB on {counted(search.samples, 'sample')}"
    )
    if rows is None:
        grid = table("raised", "SQNR", "size", "latency", "", right=range(4))
        for trial in sorted(search.trials, key=lambda trial: trial.raised):
            grid.add_row(
                f"{trial.raised:,}",
                f"{trial.sqnr_db:.1f} dB",
                byte_size(trial.bytes),
                f"{trial.latency_ms:,.2f} ms" if trial.latency_ms else "",
                "chosen" if trial.chosen else "" if trial.meets_goal else "falls short",
            )
        yield grid
