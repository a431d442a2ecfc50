"""`infer_shapes`: annotate every tensor with its type and symbolic shape."""

from collections.abc import Mapping
from dataclasses import replace

from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import OutputLike, start
from qwright.pipeline.result import Result
from qwright.report import Report, Status, Verification, progress
from qwright.shapes import annotate


def infer_shapes(
    model: ModelLike, output: OutputLike = None, *, dim: Mapping[str, int] | None = None
) -> Result:
    """Nothing is run and no weight is read. Raises `InputError` for a model that cannot run."""
    with start(model, output, None, dim) as job:
        progress("Inferring shapes")
        findings, notes = annotate(job.model)
        before = job.summary()
        not_run = Verification(Status.UNCHECKED, unchecked=["Annotating changes no value."])
        after = replace(before, path=None)
        report = Report("shapes", None, before, after, not_run, notes=notes, shapes=findings)
        if job.destination is None:
            return Result(job.model, report, job.source)
        draft = job.draft(Skeleton.of(job.model))
        after.bytes = draft.size
        return job.deliver(draft, report)
