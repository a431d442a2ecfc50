"""The `run` command."""

from typing import Annotated

import typer

import qwright
from qwright.cli.options import (
    Data,
    EvalData,
    Json,
    Layers,
    NoVerify,
    PerChannel,
    Preprocessor,
    Quiet,
    ReportFile,
    State,
    Task,
    TextField,
    Tokenizer,
    Verbose,
    data_options,
)
from qwright.cli.presentation import Presentation
from qwright.report import Report


def run(
    recipe: Annotated[
        str, typer.Argument(metavar="RECIPE", help="A .toml recipe, or an Olive workflow.")
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="OUT", help="In place of the recipe's output."),
    ] = None,
    data: Data = None,
    eval_data: EvalData = None,
    task: Task = None,
    tokenizer: Tokenizer = None,
    preprocessor: Preprocessor = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    text_field: TextField = None,
    state: State = None,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Neither read nor write the cache of steps.")
    ] = False,
    no_verify: NoVerify = False,
    verify_on: Annotated[
        str | None, typer.Option(metavar="WHERE", help="cpu or target, in place of the recipe's.")
    ] = None,
    layers: Layers = False,
    json: Json = False,
    report: ReportFile = None,
    quiet: Quiet = False,
    verbose: Verbose = False,
) -> None:
    """Take a recipe's steps, and verify the result."""
    named = [recipe, output, data, eval_data, tokenizer, preprocessor]
    shown = Presentation(json, report, quiet, verbose, named)

    def verb() -> Report:
        if report is not None:  # the recipe names files of its own
            from qwright.pipeline.recipes.recipe import load_recipe
            from qwright.pipeline.recipes.running import inputs_of, outputs_of

            loaded = load_recipe(recipe, output, data, {}, eval_data)
            shown.keep_report_off([loaded.document.model, *inputs_of(loaded), *outputs_of(loaded)])
        return qwright.run(
            recipe,
            output,
            data=data,
            eval_data=eval_data,
            task=task,
            **data_options(tokenizer, preprocessor, mean, std, text_field, state),
            verify=not no_verify,
            verify_on=verify_on,
            cache=not no_cache,
            layers=layers or shown.wants_page,
        ).report

    shown.run(verb)
