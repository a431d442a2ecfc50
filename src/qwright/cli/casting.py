"""The `cast-io` command."""

from typing import Annotated

import typer

import qwright
from qwright.cli.options import (
    Data,
    Json,
    Model,
    NoVerify,
    Output,
    PerChannel,
    Preprocessor,
    Quiet,
    ReportFile,
    State,
    TextField,
    Tokenizer,
    Verbose,
    data_options,
)
from qwright.cli.presentation import Presentation


def cast_io(
    model: Model,
    output: Output,
    source: Annotated[
        str, typer.Option("--from", metavar="TYPE", help="Change those of this type.")
    ] = "float16",
    to: Annotated[str, typer.Option(metavar="TYPE", help="Give them this type.")] = "float32",
    match: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Only where this finds the name. Default: all."),
    ] = None,
    data: Data = None,
    tokenizer: Tokenizer = None,
    preprocessor: Preprocessor = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    text_field: TextField = None,
    state: State = None,
    no_verify: NoVerify = False,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Change the type of a model's inputs and outputs."""
    Presentation(json, report, quiet, verbose, [model, output, data, tokenizer, preprocessor]).run(
        lambda: (
            qwright.cast_io(
                model,
                output,
                source=source,
                to=to,
                match=match,
                data=data,
                **data_options(tokenizer, preprocessor, mean, std, text_field, state),
                verify=not no_verify,
            ).report
        )
    )
