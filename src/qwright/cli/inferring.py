"""The `shapes` command."""

from typing import Annotated

import typer

import qwright
from qwright.cli.options import (
    Dims,
    Json,
    Model,
    Quiet,
    ReportFile,
    Verbose,
    sizes,
)
from qwright.cli.presentation import Presentation


def shapes(
    model: Model,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="Write the annotated model here."),
    ] = None,
    dim: Dims = None,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Infer the type and symbolic shape of every tensor."""
    Presentation(json, report, quiet, verbose, [model, output]).run(
        lambda: qwright.infer_shapes(model, output, dim=sizes(dim)).report
    )
