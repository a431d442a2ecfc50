"""The application. Only what `--help` needs is imported before one runs."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import qwright
from qwright.cli import casting, checking, comparing, inferring, optimizing, quantizing, recipes
from qwright.cli.options import (
    ReportFile,
)
from qwright.cli.panels import CommandWithPanels
from qwright.cli.presentation import BAD_INPUT, print_error
from qwright.cli.supervisor import exit_on_signals, supervised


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


app.command()(optimizing.optimize)
app.command(cls=CommandWithPanels)(quantizing.quantize)
app.command("cast-io")(casting.cast_io)
app.command()(inferring.shapes)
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
    exit_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit its encoding
    app(prog_name="qwright")


def supervised_main() -> None:
    """The program's entry point. It forks, so a program with work of its own calls `main`."""
    supervised(main)
