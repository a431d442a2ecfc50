"""`optimize`: apply the rules, and hold the result to their promise."""

from collections.abc import Iterable, Mapping, Sequence

from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import OutputLike, names, start
from qwright.pipeline.result import Result
from qwright.pipeline.stages import run_stages, verify_stages
from qwright.report import InterfaceChange, progress
from qwright.rewrite.rules import select
from qwright.runtime.data import DataLike, DataOptions
from qwright.targets import target_named


def optimize(
    model: ModelLike,
    output: OutputLike = None,
    *,
    target: str = "onnx",
    allow: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    dim: Mapping[str, int] | None = None,
    opset: int | None = None,
    data: DataLike | None = None,
    tokenizer: str | None = None,
    preprocessor: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    verify: bool = True,
) -> Result:
    """Rewrite a model without changing its results, except by the rules in `allow`.

    Raises `InputError` for bad input, and `VerificationError` if the result fails its check.
    """
    chosen, rules = target_named(target), select(names(allow), names(skip))
    with start(
        model, output, data, dim, opset, options=DataOptions(tokenizer, preprocessor, mean, std)
    ) as job:
        if verify:
            job.reference(optimized=False, inputs_for=job.model)
        progress("Applying the rules")
        stages, history = run_stages(job, rules, chosen)
        draft = job.draft(Skeleton.of(job.model), history.boundaries)
        verdict = verify_stages(job, stages, draft) if verify else None
        report = job.report("optimize", target, draft, verdict)
        report.changes, report.declined = history.changes(), history.declines()
        report.interface = [
            InterfaceChange(
                edge.name,
                "input" if edge.is_input else "output",
                edge.params.storage.name,
                edge.params.scale.astype(float).tolist(),
                edge.params.zero_point.tolist(),
                edge.params.axis,
            )
            for edge in history.boundaries
        ]
        if not history.settled:
            report.warnings.append("The rules were stopped at their limit before they settled.")
        way_out = "Leave out --opset." if job.converts_opset else "Please report this model."
        if (culprit := report.verification.broken_by) is not None:
            option = "leave out --allow" if culprit in names(allow) else "use --skip"
            way_out = f"The first rule to break it was {culprit}: {option} {culprit}."
        return job.deliver(draft, report, way_out)
