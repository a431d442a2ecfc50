"""`check`: what a model holds, what will run where, and why."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

from qwright.graph.boundary import across
from qwright.graph.hub import names_folder
from qwright.graph.load import ModelLike
from qwright.graph.save import Draft
from qwright.pipeline.folders.verbs import check_folder
from qwright.pipeline.job import Job, start
from qwright.report import CheckReport, Problem, Report, Status, Verification, counted, progress
from qwright.report.problems import GRAVE, check_warnings, described, fallen
from qwright.runtime.session import RunError
from qwright.shapes import annotate
from qwright.targets import Target, target_named
from qwright.targets.cpu import CPU
from qwright.verification.checking import check_model
from qwright.verification.checking.loading import load_failure
from qwright.verification.overflow import overflows

_WATCHED_SAMPLES = 8


def check(
    model: ModelLike,
    *,
    target: str = "cpu",
    strict: bool = False,
    dim: Mapping[str, int] | None = None,
) -> Report:
    """Nothing is run. The report's `verification.failure` says why a model does not pass.

    It does not if it would fail to load or be wrong or, with `strict`, if any node falls back.
    For `cpu`, ONNX Runtime itself is asked whether the model loads.
    """
    chosen = target_named(target)
    if names_folder(model):
        return check_folder(model, functools.partial(check, target=target, strict=strict), dim)
    with start(model, None, None, dim) as job:
        progress(f"Holding the model against the {target} table")
        annotate(job.load())  # raises for a model that no target can run
        found, before = check_model(job.model, chosen), job.summary()
        if chosen is CPU and found.verdict != "fails":
            progress("Loading the model in ONNX Runtime")
            if problem := load_failure(job.source.skeleton, lambda x: job.draft(x).written()):
                found = replace(found, verdict="fails", findings=[problem, *found.findings])
    record = Verification(Status.UNCHECKED, unchecked=["Checking runs nothing."])
    if failure := _failure(found, chosen, strict=strict):
        record.status, record.failure = Status.FAILED, failure
    after, warnings = replace(before, path=None), check_warnings(found, target)
    return Report("check", target, before, after, record, warnings=warnings, check=found)


def _failure(found: CheckReport, target: Target, *, strict: bool) -> str | None:
    if grave := [problem for problem in found.findings if problem.effect in GRAVE]:
        return _accusation("the model", grave[0], target)
    if strict and found.fallbacks:
        return f"on {target.name}, the CPU is left {counted(fallen(found), 'node')}"
    return None


def _accusation(subject: str, problem: Problem, target: Target) -> str:
    outcome = "would not run" if problem.effect == "fails" else "would be wrong"
    return f"{subject} {outcome} on {target.name} ({described(problem)})"


def check_result(
    job: Job, draft: Draft, target: Target, report: Report, *, decides: bool
) -> str | None:
    """Add the check of a result to its report. Returns the way out, if that fails it.

    The table `decides` unless verification is off, or the real back end will judge. A fault that
    shows on every target has shown on the CPU too, where it was measured.
    """
    if not target.partitions:
        return None
    report.check = found = check_model(draft.skeleton.model(), target)
    report.warnings += check_warnings(found, target.name)
    grave = [p for p in found.findings if p.effect in GRAVE and not p.everywhere]
    record = report.verification
    if not decides or record.failure is not None:
        return None
    if not grave:
        return _judge_overflow(job, draft, target, report)
    record.status, record.failure = Status.FAILED, _accusation("the result", grave[0], target)
    return f"Write it with --no-verify, and `qwright check --target {target.name}` lists the nodes."


def _judge_overflow(job: Job, draft: Draft, target: Target, report: Report) -> str | None:
    """Only the user's data can fail a result: generated inputs may be unlike any real one."""
    assert report.check is not None
    reference, largest = job.latest_reference, target.largest_float
    if reference is not None and reference.judge.stream is not None:
        reference = job.step_by_step.reference(optimized=True)
    if reference is None or largest is None:
        return None
    feeds = list(itertools.islice(reference.feeds, _WATCHED_SAMPLES if reference.on_data else 2))
    feeds += filter(None, [reference.special])
    on_cpu = {node for problem in report.check.fallbacks for node in problem.nodes}
    converted = (across(feed, draft.boundaries, inputs=True) for feed in feeds)
    try:
        found = overflows(draft.skeleton, largest, on_cpu, converted, job.scratch) if feeds else []
    except RunError as error:
        report.warnings.append(f"Overflow on {target.name} could not be checked: {error}.")
        return None
    if not found:
        return None
    how = (
        f"{target.name} computes float nodes in float16, and {counted(len(found), 'node')} would"
        f" overflow there: '{found[0].node}' reaches {found[0].peak:.3g}"
    )
    way_out = "With --verify-on target, the real back end decides."
    if not reference.on_data:
        report.warnings.append(f"On generated inputs: {how}. {way_out}")
        return None
    report.verification.status, report.verification.failure = Status.FAILED, how
    return f"Keep its values under {largest:,.0f}, or choose another target. {way_out}"
