"""The `optimize` command."""

from typing import Annotated

import typer

import qwright
from qwright.cli.options import (
    Allow,
    Data,
    Dims,
    Json,
    LatencyAt,
    Layout,
    Model,
    NoVerify,
    Output,
    PerChannel,
    Precompile,
    Preprocessor,
    Quiet,
    ReportFile,
    Skip,
    Soc,
    State,
    Target,
    TextField,
    Tokenizer,
    Verbose,
    VerifyOn,
    data_options,
    sizes,
)
from qwright.cli.presentation import Presentation


def optimize(
    model: Model,
    output: Output,
    target: Target = "onnx",
    allow: Allow = None,
    skip: Skip = None,
    dim: Dims = None,
    latency_at: LatencyAt = None,
    opset: Annotated[
        int | None, typer.Option(metavar="N", help="Convert the model to this opset first.")
    ] = None,
    data: Data = None,
    tokenizer: Tokenizer = None,
    preprocessor: Preprocessor = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    text_field: TextField = None,
    state: State = None,
    layout: Layout = None,
    no_verify: NoVerify = False,
    verify_on: VerifyOn = "cpu",
    precompile: Precompile = False,
    soc: Soc = None,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Rewrite a model without changing its results."""
    Presentation(json, report, quiet, verbose, [model, output, data, tokenizer, preprocessor]).run(
        lambda: (
            qwright.optimize(
                model,
                output,
                target=target,
                allow=allow or (),
                skip=skip or (),
                dim=sizes(dim),
                latency_at=sizes(latency_at, "--latency-at"),
                opset=opset,
                data=data,
                **data_options(tokenizer, preprocessor, mean, std, text_field, state),
                layout=layout,
                verify=not no_verify,
                verify_on=verify_on,
                precompile=precompile,
                soc=soc,
            ).report
        )
    )
