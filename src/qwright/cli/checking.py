"""The `check` command."""

from typing import Annotated

import typer

import qwright
from qwright.cli.options import Dims, Json, Model, Quiet, ReportFile, Target, Verbose, sizes
from qwright.cli.presentation import Presentation
from qwright.report import Report, VerificationError


def check(
    model: Model,
    target: Target = "cpu",
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit 1 if any node falls back to the CPU.")
    ] = False,
    dim: Dims = None,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Show what a model holds, what will run where, and why."""

    def verb() -> Report:
        found = qwright.check(model, target=target, strict=strict, dim=sizes(dim))
        if (failure := found.verification.failure) is not None:
            raise VerificationError(f"The check failed: {failure}.", found)
        return found

    Presentation(json, report, quiet, verbose, [model]).run(verb)
