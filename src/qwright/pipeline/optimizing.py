"""`optimize`: apply the rules, and hold the result to their promise."""

import bisect
from collections.abc import Iterable, Mapping, Sequence

from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import Job, OutputLike, names, start
from qwright.pipeline.result import Result
from qwright.report import Status, progress
from qwright.rewrite.driver import History, rewrite
from qwright.rewrite.rule import Rule
from qwright.rewrite.rules import select
from qwright.runtime.data import DataLike
from qwright.targets import Target, target_named


def optimize(
    model: ModelLike,
    output: OutputLike = None,
    *,
    target: str = "onnx",
    allow: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    dim: Mapping[str, int] | None = None,
    data: DataLike | None = None,
    verify: bool = True,
) -> Result:
    """Rewrite a model without changing its results, except by the rules in `allow`.

    Raises `InputError` for bad input, and `VerificationError` if the result fails its check.
    """
    chosen, rules = target_named(target), select(names(allow), names(skip))
    with start(model, output, data, dim) as job:
        if verify:
            job.reference(optimized=False, inputs_for=job.model)
        progress("Applying the rules")
        history = rewrite(job.model, rules, chosen)
        draft = job.draft(Skeleton.of(job.model))
        verdict = job.verify(draft, history.promise()) if verify else None
        report = job.report("optimize", target, draft, verdict)
        report.changes, report.declined = history.changes(), history.declines()
        if not history.settled:
            report.warnings.append("The rules were stopped at their limit before they settled.")
        way_out = "Please report this model."
        record = report.verification
        if record.status is Status.FAILED and (
            culprit := _first_to_fail(job, rules, chosen, history)
        ):
            record.broken_by = culprit.name
            way_out = f"The first rule to break it was {culprit.name}: use --skip {culprit.name}."
        return job.deliver(draft, report, way_out)


def _first_to_fail(
    job: Job, rules: Sequence[Rule], target: Target, history: History
) -> Rule | None:
    """Replay ever shorter or longer beginnings of the run, to find the edit that broke it."""

    def fails(firings: int) -> bool:
        progress(f"Looking for the rule that broke it, after {firings} of {len(history.fired)}")
        model = job.load()
        promise = rewrite(model, rules, target, limit=firings).promise()
        draft = job.draft(Skeleton.of(model))
        verdict = job.verify(draft, promise)
        draft.discard()
        return verdict.record.status is Status.FAILED

    firings = bisect.bisect_left(range(len(history.fired)), True, key=fails)
    return history.fired[firings - 1] if firings else None
