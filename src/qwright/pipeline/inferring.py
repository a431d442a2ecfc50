"""`infer_shapes`: annotate every tensor with its type and symbolic shape."""

from collections.abc import Mapping

from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import OutputLike, start
from qwright.pipeline.result import Result
from qwright.report import progress
from qwright.shapes import annotate


def infer_shapes(
    model: ModelLike, output: OutputLike = None, *, dim: Mapping[str, int] | None = None
) -> Result:
    """Nothing is run and no weight is read. Raises `InputError` for a model that cannot run."""
    with start(model, output, None, dim) as job:
        progress("Inferring shapes")
        findings, notes = annotate(job.model)
        draft = job.draft(Skeleton.of(job.model))
        report = job.report("shapes", None, draft, None)
        report.shapes, report.notes = findings, notes
        report.verification.unchecked = ["Annotating changes no value, so nothing was run."]
        return job.deliver(draft, report)
