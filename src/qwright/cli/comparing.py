"""The `compare` command."""

from typing import Annotated

import typer

import qwright
from qwright.cli.options import (
    MODEL_HELP,
    Data,
    Json,
    LatencyAt,
    Layers,
    PerChannel,
    Preprocessor,
    Quiet,
    ReportFile,
    State,
    Target,
    Task,
    TextField,
    Tokenizer,
    Verbose,
    VerifyOn,
    data_options,
    sizes,
)
from qwright.cli.presentation import Presentation


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=f"The reference. {MODEL_HELP}")],
    b: Annotated[str, typer.Argument(metavar="B", help="The model to measure against it.")],
    layers: Layers = False,
    latency_at: LatencyAt = None,
    target: Target = "cpu",
    verify_on: VerifyOn = "cpu",
    data: Data = None,
    task: Task = None,
    tokenizer: Tokenizer = None,
    preprocessor: Preprocessor = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    text_field: TextField = None,
    state: State = None,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Show two models' size, error and latency side by side."""
    shown = Presentation(json, report, quiet, verbose, [a, b, data, tokenizer, preprocessor])
    shown.run(
        lambda: qwright.compare(
            a,
            b,
            data=data,
            task=task,
            **data_options(tokenizer, preprocessor, mean, std, text_field, state),
            target=target,
            latency_at=sizes(latency_at, "--latency-at"),
            verify_on=verify_on,
            layers=layers or shown.wants_page,
        )
    )
