"""`optimize`: apply the rules, and hold the result to their promise."""

import functools
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.hub import names_folder
from qwright.graph.load import ModelLike
from qwright.graph.opset import opset_of
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.arguments import data_options, latency_sizes, names
from qwright.pipeline.capacity import size_warnings
from qwright.pipeline.checking import check_result
from qwright.pipeline.deploying import Deployment
from qwright.pipeline.folders.layouts import Layout
from qwright.pipeline.folders.verbs import rewrite_folder
from qwright.pipeline.job import Job, OutputLike, start
from qwright.pipeline.result import Result
from qwright.pipeline.stages import run_stages, verify_stages
from qwright.pipeline.timing import time_result
from qwright.pipeline.workload import set_sizes
from qwright.report import InputError, InterfaceChange, progress
from qwright.rewrite.driver import rewrite
from qwright.rewrite.packing import SEQUENCE_LOOP_OPSET
from qwright.rewrite.rule import Rule
from qwright.rewrite.rules import select
from qwright.runtime.data import DataLike, DataOptions
from qwright.shapes.fixing import open_dims
from qwright.targets import Target, target_named

_FUSIONS: tuple[str, ...] = (
    "fuse-gelu",
    "fuse-layer-norm",
    "fuse-quantized-gelu",
    "fuse-quantized-layer-norm",
)
_HAS_EVERY_FUSION = 20


def rules_for(
    target: Target, allow: str | Iterable[str] = (), skip: str | Iterable[str] = ()
) -> list[Rule]:
    return select(names(allow), names(skip), target)


def require_fixed_shapes(model: ir.Model, target: Target) -> None:
    if target.needs_fixed_shapes and (dims := open_dims(model)):
        options = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in dims)
        raise InputError(
            f"The {target.name} target runs only fixed shapes, and the inputs have dynamic dims."
            f" Give each a size: {options}"
        )


def _raise_opset(job: Job, request: "_Request") -> list[str]:
    """Raise it for the rules that the user or the target cannot do without. Returns notes.

    A target that runs only units lacks some of the parts that exporters spell out.
    """
    target, own = request.target, opset_of(job.model)
    tried = [rule for rule in request.rules if rule.name in _FUSIONS]
    needed = _FUSIONS if target.quantizes_every_tensor and own < _HAS_EVERY_FUSION else ()
    if not needed and own < SEQUENCE_LOOP_OPSET:
        tried = list(request.rules)
        needed = tuple(x.name for x in tried if x.waits and x.name in request.allowed)
    if not needed or not (wanted := rewrite(job.load(), tried, target).opset_for(needed)):
        return []
    job.opset = wanted
    job.model = job.load()
    return [f"The opset was raised from {own} to {wanted} for fused operators."]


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
    verify_on: str = "cpu",
    precompile: bool = False,
    soc: str | int | None = None,
    text_field: str | Iterable[str] = (),
    state: Mapping[str, str] | None = None,
    layout: str | None = None,
    latency_at: Mapping[str, int] | None = None,
) -> Result:
    """Rewrite a model without changing its results, except by the rules in `allow`.

    Raises `InputError` for bad input, and `VerificationError` if the result fails its check.
    """
    chosen = target_named(target)
    rules = rules_for(chosen, allow, skip)
    deployment = Deployment.of(chosen, verify_on, verify=verify, precompile=precompile, soc=soc)
    options = data_options(tokenizer, preprocessor, mean, std, text_field, state)
    sizes = latency_sizes(latency_at)
    request = _Request(chosen, rules, names(allow), opset, options, verify, deployment)
    if names_folder(model) or layout is not None:
        one = functools.partial(_optimize_file, request)
        return rewrite_folder(model, output, Layout(layout), one, dim, data, options, sizes)
    return _optimize_file(request, model, output, dim=dim, data=data, latency_at=sizes)


@dataclass(frozen=True)
class _Request:
    target: Target
    rules: Sequence[Rule]
    allowed: Sequence[str]
    opset: int | None
    options: DataOptions
    verify: bool
    deployment: Deployment


def _optimize_file(
    request: _Request,
    model: ModelLike,
    output: OutputLike,
    *,
    dim: Mapping[str, int] | None,
    data: DataLike | None,
    latency_at: Mapping[str, int],
) -> Result:
    chosen, rules, opset = request.target, request.rules, request.opset
    verify, deployment = request.verify, request.deployment
    with start(model, output, data, dim, opset, options=request.options) as job:
        require_fixed_shapes(job.model, chosen)
        set_sizes(job, latency_at, is_timed=verify and deployment.is_timed)
        notes = _raise_opset(job, request) if opset is None else []
        if verify:
            job.reference(optimized=False, inputs_for=job.model)
        progress("Applying the rules")
        stages, history = run_stages(job, rules, chosen)
        draft = job.draft(Skeleton.of(job.model), history.boundaries)
        verdict = verify_stages(job, stages, draft) if verify else None
        report = job.report("optimize", chosen.name, draft, verdict)
        if deployment.is_timed:
            time_result(job, report, draft)
        report.changes, report.declined = history.changes(), history.declines()
        report.notes += [*notes, *history.offers]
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
        report.warnings += size_warnings(job.model, draft.size, chosen)
        if not history.settled:
            report.warnings.append("The rules were stopped at their limit before they settled.")
        way_out = "Leave out --opset." if job.converts_opset else "Please report this model."
        way_out = "Give the model's own opset as --opset." if notes else way_out
        if (culprit := report.verification.broken_by) is not None:
            option = "leave out --allow" if culprit in request.allowed else "use --skip"
            way_out = f"The first rule to break it was {culprit}: {option} {culprit}."
        decides = verify and not deployment.verifies
        way_out = check_result(job, draft, chosen, report, decides=decides) or way_out
        return job.deliver(deployment.finish(job, draft, report), report, way_out)
