"""A recipe whose model is a folder. Each step takes the folder that the step before it wrote."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from qwright.graph.placing import scratch_folder
from qwright.graph.publishing import output_folder
from qwright.pipeline.folders.layouts import Layout
from qwright.pipeline.folders.result import FolderResult
from qwright.pipeline.folders.verbs import rewrite_folder
from qwright.pipeline.latency_sizes import Sizes
from qwright.pipeline.recipes.recipe import Recipe, blaming
from qwright.pipeline.recipes.reports import merge_into
from qwright.pipeline.recipes.schema import ExternalData
from qwright.pipeline.recipes.steps import READING, Step, options_of, read_steps
from qwright.pipeline.result import Result
from qwright.report import InputError, NothingToDo, Report, StepRecord
from qwright.runtime.data import repeatable

_APART_NOTE = "Each step was verified against the folder before it. The figures are those of {}."
_SHARED = {*READING, "verify_on", "precompile", "soc", "layers"}


def execute_on_folder(recipe: Recipe, *, cache: bool) -> Result:
    document, steps = recipe.document, read_steps(recipe)
    if document.external_data != ExternalData():
        raise InputError(f"{recipe.path}: a folder keeps its sidecars. Remove [external-data].")
    recipe = replace(recipe, data=repeatable(recipe.data), eval_data=repeatable(recipe.eval_data))
    folder, taken = document.model, list[tuple[Step, Result]]()
    records, warnings = [StepRecord(step.command) for step in steps], []
    with scratch_folder(output_folder(recipe.output)) as scratch:
        for step, record in zip(steps, records, strict=True):
            output = recipe.output if step is steps[-1] else Path(tempfile.mkdtemp(dir=scratch))
            try:
                taken.append((step, _take(recipe, step, folder, output, cache)))
                folder = str(output)
            except InputError as error:
                if not (step.optional and isinstance(error, NothingToDo)):
                    with blaming(f"{recipe.path}, {step}"):
                        raise
                record.skipped = True
                warnings.append(f"The optional {step} did nothing. {error}")
        if not taken:
            raise NothingToDo(f"{recipe.path}: no step found anything to do in {document.model}.")
        if records[-1].skipped:
            taken[-1][1].save(recipe.output)
    report = _report(taken, records, warnings)
    report.after.path = str(recipe.output)
    return FolderResult(report, recipe.output, [str(part.after.path) for part in report.parts])


def _take(recipe: Recipe, step: Step, folder: str, output: Path, cache: bool) -> Result:
    document = recipe.document
    step = step.aiming_at(document.min_agreement).aiming_at(document.min_sqnr, "min_sqnr")
    step = step.with_options(document.model_dump(include=_SHARED))

    def call(model: Any, output: Path, *, dim: Sizes, data: Any, latency_at: Sizes) -> Result:
        own = step.with_options({"dim": dim, "latency_at": latency_at})
        given = model, output, data, recipe.eval_data
        return own.call(*given, verify=document.verify, task=document.task, cache=cache)

    if "layout" in step.options:  # the verb takes a folder itself
        return call(folder, output, dim=step.dim, data=recipe.data, latency_at=step.latency_at)
    return rewrite_folder(
        folder, output, Layout(), call, step.dim, recipe.data, options_of(document), {}
    )


def _report(
    taken: list[tuple[Step, Result]], steps: list[StepRecord], warnings: list[str]
) -> Report:
    reports = [result.report for _, result in taken]
    step, judged = next((x for x in reversed(taken) if x[0].calibrates), taken[-1])
    before, after, timing = reports[0].before, reports[-1].after, reports[0].timing
    if is_chain := len(taken) > 1:  # the two were not timed side by side
        before, after, timing = before.untimed(), after.untimed(), None
    whole = Report(
        "run", reports[-1].target, before, after, judged.report.verification, steps=steps
    )
    whole.timing = timing
    merge_into(whole, reports)
    whole.parts = [
        replace(last, before=first.before.untimed(), after=last.after.untimed(), timing=None)
        if is_chain
        else last
        for first, last in zip(reports[0].parts, reports[-1].parts, strict=True)
    ]
    whole.warnings[:0] = warnings
    whole.notes += [_APART_NOTE.format(step)] * is_chain
    return whole
