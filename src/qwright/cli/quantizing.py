"""The `quantize` command."""

from typing import Annotated

import typer

import qwright
from qwright.cli.options import (
    Allow,
    Data,
    Dims,
    EvalData,
    Json,
    LatencyAt,
    Layers,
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
    Task,
    TextField,
    Tokenizer,
    Verbose,
    VerifyOn,
    data_options,
    sizes,
)
from qwright.cli.presentation import Presentation


def quantize(
    model: Model,
    output: Output,
    target: Target = "cpu",
    to: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="int8 (default), int4, int2, fp16, bf16 or int4,fp16."),
    ] = None,
    min_sqnr: Annotated[
        float | None, typer.Option(metavar="DB", help="Find the fastest plan that has this SQNR.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The same for the task's agreement, from 0 to 1."),
    ] = None,
    max_size: Annotated[
        float | None, typer.Option(metavar="MB", help="Find the most accurate plan that fits.")
    ] = None,
    prefer: Annotated[
        str, typer.Option(metavar="WHAT", help="speed or size, among the plans that meet a goal.")
    ] = "speed",
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX", help="Leave matching nodes in float. Repeatable."),
    ] = None,
    allow: Allow = None,
    skip: Skip = None,
    dim: Dims = None,
    latency_at: LatencyAt = None,
    data: Data = None,
    eval_data: EvalData = None,
    task: Task = None,
    tokenizer: Tokenizer = None,
    preprocessor: Preprocessor = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    text_field: TextField = None,
    state: State = None,
    layout: Layout = None,
    activations: Annotated[
        str | None, typer.Option(metavar="TYPE", help="uint8, int8, uint16 or int16.")
    ] = None,
    ranges: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="static or dynamic, in place of a choice for each layer."
        ),
    ] = None,
    calibration: Annotated[
        str, typer.Option(metavar="METHOD", help="search, minmax or percentile.")
    ] = "search",
    reduce_range: Annotated[
        bool,
        typer.Option("--reduce-range", help="Use 7-bit weights, which no x86 kernel overflows."),
    ] = False,
    effort: Annotated[
        str,
        typer.Option(
            metavar="LEVEL", help="low, normal or high. low is far quicker, and less accurate."
        ),
    ] = "normal",
    weight_only: Annotated[
        bool, typer.Option("--weight-only", help="int8 weights in blocks, as int4 has them.")
    ] = False,
    block_size: Annotated[
        int | None, typer.Option(metavar="N", help="Weights that share a scale. Default: 32.")
    ] = None,
    symmetric: Annotated[
        bool, typer.Option("--symmetric", help="Blocks without zero points.")
    ] = False,
    accuracy_level: Annotated[
        int | None, typer.Option(metavar="N", help="Of MatMulNBits: 1 is float32, 4 is int8.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the work over a Dask cluster.")
    ] = None,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Neither read nor write cached statistics.")
    ] = False,
    no_verify: NoVerify = False,
    verify_on: VerifyOn = "cpu",
    precompile: Precompile = False,
    soc: Soc = None,
    layers: Layers = False,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Store weights in fewer bits, and measure the error."""
    shown = Presentation(
        json, report, quiet, verbose, [model, output, data, eval_data, tokenizer, preprocessor]
    )
    shown.run(
        lambda: (
            qwright.quantize(
                model,
                output,
                target=target,
                to=to,
                min_sqnr=min_sqnr,
                max_size=max_size,
                prefer=prefer,
                keep=keep or (),
                allow=allow or (),
                skip=skip or (),
                dim=sizes(dim),
                latency_at=sizes(latency_at, "--latency-at"),
                data=data,
                eval_data=eval_data,
                task=task,
                min_agreement=min_agreement,
                **data_options(tokenizer, preprocessor, mean, std, text_field, state),
                layout=layout,
                activations=activations,
                ranges=ranges,
                calibration=calibration,
                reduce_range=reduce_range,
                effort=effort,
                weight_only=weight_only,
                block_size=block_size,
                symmetric=symmetric,
                accuracy_level=accuracy_level,
                cluster=cluster,
                cache=not no_cache,
                layers=layers or shown.wants_page,
                verify=not no_verify,
                verify_on=verify_on,
                precompile=precompile,
                soc=soc,
            ).report
        )
    )
