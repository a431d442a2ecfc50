"""The commands and their options. Only what `--help` needs is imported before one runs."""

import io
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import qwright
from qwright.cli import checking, comparing, quantizing, recipes
from qwright.cli.options import (
    Data,
    Dims,
    Json,
    Model,
    NoVerify,
    Output,
    PerChannel,
    Precompile,
    Preprocessor,
    Quiet,
    ReportFile,
    Soc,
    Target,
    Tokenizer,
    Verbose,
    VerifyOn,
    data_options,
    sizes,
)
from qwright.cli.running import BAD_INPUT, Presentation, print_error


class _Commands(TyperGroup):
    def main(self, *args: Any, **options: Any) -> Any:
        """A usage error is one line, like every other."""
        options["standalone_mode"] = False
        try:
            sys.exit(super().main(*args, **options))
        except typer.TyperException as error:
            print_error(f"{error.format_message().rstrip('.')}. See --help.".replace("?.", "?"))
            sys.exit(BAD_INPUT)


app = typer.Typer(
    cls=_Commands,
    help="Make ONNX models smaller and faster, and prove that they still work.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"qwright {qwright.__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(BAD_INPUT)


@app.command()
def optimize(
    model: Model,
    output: Output,
    target: Target = "onnx",
    allow: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Also apply this rule. Repeatable.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="Do not apply this rule. Repeatable.")
    ] = None,
    dim: Dims = None,
    opset: Annotated[
        int | None, typer.Option(metavar="N", help="Convert the model to this opset first.")
    ] = None,
    data: Data = None,
    tokenizer: Tokenizer = None,
    preprocessor: Preprocessor = None,
    mean: PerChannel = None,
    std: PerChannel = None,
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
    Presentation(json, report, quiet, verbose, [model, output, data]).run(
        lambda: (
            qwright.optimize(
                model,
                output,
                target=target,
                allow=allow or (),
                skip=skip or (),
                dim=sizes(dim),
                opset=opset,
                data=data,
                **data_options(tokenizer, preprocessor, mean, std),
                verify=not no_verify,
                verify_on=verify_on,
                precompile=precompile,
                soc=soc,
            ).report
        )
    )


app.command()(quantizing.quantize)


@app.command("cast-io")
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
    no_verify: NoVerify = False,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Change the type of a model's inputs and outputs."""
    Presentation(json, report, quiet, verbose, [model, output, data]).run(
        lambda: (
            qwright.cast_io(
                model,
                output,
                source=source,
                to=to,
                match=match,
                data=data,
                **data_options(tokenizer, preprocessor, mean, std),
                verify=not no_verify,
            ).report
        )
    )


@app.command()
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


app.command()(checking.check)


app.command()(comparing.compare)


app.command()(recipes.run)


@app.command()
def rules(
    json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False,
    report: ReportFile = None,
) -> None:
    """List every rule, its class and what it does."""
    from qwright.cli.rule_list import print_rules

    print_rules(as_json=json, report_file=report)


def main() -> None:
    # As an exception, a request to stop removes the drafts and gives the cursor back.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit its encoding
    app(prog_name="qwright")
