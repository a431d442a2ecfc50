"""The layers that the error comes from, on one screen."""

import math
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from qwright.cli.text import printable, table
from qwright.report import LayerError, LayerReport, counted
from qwright.report.sentences import keep_option

_NAME_WIDTH = 34  # which leaves room for the figures in 80 columns


def layer_parts(found: LayerReport, rows: int | None) -> Iterator[RenderableType]:
    """The worst first. With all rows, the layers that add no error follow in their own order."""
    order = found.worst[:rows] if rows else dict.fromkeys([*found.worst, *range(len(found.layers))])
    if order:
        yield _table([found.layers[index] for index in order], is_cut=rows is not None)
    yield Text(_summary(found, hides=len(order) < len(found.layers)), "dim")
    if found.keep is not None:
        yield Text.assemble("Most help: ", (keep_option(found.keep), "bold"))


def _table(layers: list[LayerError], *, is_cut: bool) -> Table:
    columns: dict[str, list[float | None]] = {
        "outputs": [layer.output_db for layer in layers],
        "own": [layer.own_db for layer in layers],
        "inherited": [layer.inherited_db for layer in layers],
        "clipping": [layer.clipping_db for layer in layers],
        "rounding": [layer.rounding_db for layer in layers],
    }
    columns = {name: own for name, own in columns.items() if any(db is not None for db in own)}
    grid = table("layer (SQNR in dB)", *columns, right=range(1, 1 + len(columns)))
    for column in grid.columns[1:]:
        column.no_wrap = True
    width = _NAME_WIDTH + (0 if "clipping" in columns else 20)
    for layer, *figures in zip(layers, *columns.values(), strict=True):
        name = layer.node if layer.operator in layer.node else f"{layer.node} ({layer.operator})"
        name = printable(name)
        if is_cut and len(name) > width:
            name = "..." + name[3 - width :]
        grid.add_row(name, *map(_figure, figures))
    return grid


def _figure(db: float | None) -> str:
    return "" if db is None else "none" if db == math.inf else f"{db:.1f}"


def _summary(found: LayerReport, *, hides: bool) -> str:
    if not found.layers:
        return "No float tensor has a twin in the other model, so no layer was compared."
    noisy = f"{len(found.worst):,}" if found.worst else "none"
    text = f"Error arises in {noisy} of {counted(len(found.layers), 'layer')}"
    text += f", on {counted(found.samples, 'sample')}" + " (-v shows all)" * hides
    return (
        f"{text}. {counted(found.unmatched, 'tensor')} had no twin."
        if found.unmatched
        else f"{text}."
    )
