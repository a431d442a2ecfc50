"""`check`: what a model holds, what will run where, and why."""

from collections.abc import Mapping
from dataclasses import replace

from qwright.graph.load import ModelLike
from qwright.graph.save import Draft
from qwright.pipeline.job import start
from qwright.report import CheckReport, Problem, Report, Status, Verification, counted, progress
from qwright.report.problems import GRAVE, check_warnings, described, fallen
from qwright.shapes import annotate
from qwright.targets import Target, target_named
from qwright.verification.checking import check_model


def check(
    model: ModelLike,
    *,
    target: str = "cpu",
    strict: bool = False,
    dim: Mapping[str, int] | None = None,
) -> Report:
    """Nothing is run. The report's `verification.failure` says why a model does not pass.

    It does not if it would fail to load or be wrong or, with `strict`, if any node falls back.
    """
    chosen = target_named(target)
    with start(model, None, None, dim) as job:
        progress(f"Holding the model against the {target} table")
        annotate(job.load())  # raises for a model that no target can run
        found, before = check_model(job.model, chosen), job.summary()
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


def check_result(draft: Draft, target: Target, report: Report, *, decides: bool) -> str | None:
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
    if not (grave and decides) or record.failure is not None:
        return None
    record.status, record.failure = Status.FAILED, _accusation("the result", grave[0], target)
    return f"Write it with --no-verify, and `qwright check --target {target.name}` lists the nodes."
