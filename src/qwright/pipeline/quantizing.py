"""`quantize`: observe, plan, emit, and measure the error."""

from collections.abc import Iterable, Mapping, Sequence

from qwright.graph.hub import names_folder
from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.arguments import data_options, latency_sizes, names, pattern
from qwright.pipeline.checking import check_result
from qwright.pipeline.converting import Conversion
from qwright.pipeline.deploying import Deployment
from qwright.pipeline.folders.layouts import Layout
from qwright.pipeline.folders.quantizing import quantize_folder
from qwright.pipeline.job import OutputLike, start
from qwright.pipeline.optimizing import rules_for
from qwright.pipeline.planning import Planner, Request, way_out
from qwright.pipeline.result import Result
from qwright.pipeline.sampling import divide, widen_intervals
from qwright.pipeline.searching import missed
from qwright.pipeline.timing import time_result
from qwright.pipeline.trials import Outcome
from qwright.pipeline.workload import set_sizes
from qwright.quantization.allocation.goal import Goal, Metric
from qwright.quantization.settings import Settings
from qwright.quantization.workers import using
from qwright.report import Fidelity, InputError, SearchReport, Status
from qwright.runtime.data import DataLike
from qwright.targets import Target, target_named
from qwright.verification.bar import Bar

_CHANGE_THE_FORMAT = ("lower-qdq", "raise-qoperators")


def quantize(
    model: ModelLike,
    output: OutputLike = None,
    *,
    target: str = "cpu",
    to: str | None = None,
    min_sqnr: float | None = None,
    max_size: float | None = None,
    prefer: str = "speed",
    metric: tuple[Metric, float] | None = None,
    keep: str | Iterable[str] = (),
    dim: Mapping[str, int] | None = None,
    data: DataLike | None = None,
    tokenizer: str | None = None,
    preprocessor: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    activations: str | None = None,
    ranges: str | None = None,
    calibration: str = "search",
    reduce_range: bool = False,
    effort: str = "normal",
    weight_only: bool = False,
    block_size: int | None = None,
    symmetric: bool = False,
    accuracy_level: int | None = None,
    verify: bool = True,
    verify_on: str = "cpu",
    precompile: bool = False,
    soc: str | int | None = None,
    cluster: str | None = None,
    layers: bool = False,
    task: str | None = None,
    min_agreement: float | None = None,
    eval_data: DataLike | None = None,
    cache: bool = True,
    text_field: str | Iterable[str] = (),
    state: Mapping[str, str] | None = None,
    layout: str | None = None,
    allow: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    latency_at: Mapping[str, int] | None = None,
) -> Result:
    """Store weights in fewer bits, in the forms that the target runs fastest.

    Raises `InputError` for bad input or when there is nothing to convert, and `VerificationError`
    if the result fails its check.
    """
    patterns = [pattern("--keep", text) for text in names(keep)]
    chosen, formats = target_named(target), "int8" if to is None else to
    allowed, skipped = names(allow), names(skip)
    _check_rules(chosen, allowed, skipped)
    settings = Settings(
        chosen,
        patterns,
        data is not None,
        activations or "uint8",
        ranges,
        calibration,
        reduce_range,
        effort,
        formats,
        weight_only or (chosen.quantizes_only_weights and "int8" in formats.lower()),
        block_size,
        symmetric,
        accuracy_level,
        mixes_widths=activations is None,
        has_size_goal=max_size is not None,
        allow=allowed,
        skip=skipped,
        latency_at=latency_sizes(latency_at),
    )
    has_data = data is not None or eval_data is not None
    goal = Goal.of(
        min_sqnr, min_agreement, metric, max_size, prefer, verify=verify, has_data=has_data
    )
    deployment = Deployment.of(chosen, verify_on, verify=verify, precompile=precompile, soc=soc)
    options = data_options(tokenizer, preprocessor, mean, std, text_field, state)
    request = Request(settings, goal, verify, cache, cluster, may_narrow=to is None)

    def quantize_file(
        model: ModelLike,
        output: OutputLike,
        request: Request,
        dim: Mapping[str, int] | None,
        data: DataLike | None,
        eval_data: DataLike | None,
    ) -> Result:
        with start(model, output, data, dim, options=options, task=task) as job:
            fitted = divide(job, job.read(eval_data, options, "--eval-data"))
            set_sizes(job, request.settings.latency_at, is_timed=verify and deployment.is_timed)
            with using(cluster):
                planner = Planner(job, fitted, request, outlives_scratch=output is None)
                found, conversion, bar = (
                    planner.search(request.goal),
                    planner.conversion,
                    planner.bar,
                )
                conversion.carry_out(planner.quantizer, found[0].upgrades if found[0] else {})
            del planner  # and with it all that was observed
            return _deliver(conversion, request.goal, bar, deployment, *found, layers=layers)

    if not names_folder(model) and layout is None:
        return quantize_file(model, output, request, dim, data, eval_data)
    return quantize_folder(
        model,
        output,
        Layout(layout),
        request,
        quantize_file,
        dim=dim,
        data=data,
        eval_data=eval_data,
        options=options,
        task=task,
        is_deployed=deployment.backend is not None,
    )


def _check_rules(target: Target, allow: Sequence[str], skip: Sequence[str]) -> None:
    """Refuse unknown rules, and those that only make sense on the quantized result."""
    for rule in rules_for(target, allow, skip):
        if rule.name in allow and (rule.changes_interface or rule.name in _CHANGE_THE_FORMAT):
            what = "inputs and outputs" if rule.changes_interface else "format"
            raise InputError(
                f"The rule '{rule.name}' changes a quantized model's {what}. Leave it out, and run"
                f" `qwright optimize --allow {rule.name}` afterwards."
            )


def _deliver(
    conversion: Conversion,
    goal: Goal,
    bar: Bar,
    deployment: Deployment,
    outcome: Outcome | None,
    search: SearchReport | None,
    *,
    layers: bool,
) -> Result:
    """Verify the converted model, report on it, and write it if it passes."""
    job, target, verify = conversion.job, conversion.settings.target, conversion.verify
    draft = job.draft(Skeleton.of(job.model))
    verdict = job.verify(draft, Fidelity.LOSSY, bar) if verify else None
    report = job.report("quantize", target.name, draft, verdict)
    if deployment.is_timed:
        time_result(job, report, draft)
    if outcome is not None and outcome.fitted is not None and job.calibration is not None:
        widen_intervals(report.verification, outcome.fitted)
    conversion.enter(report, draft)
    report.search = search
    if layers:
        job.add_layers(report, draft.skeleton)
    if failure := missed(goal, outcome, draft.size):
        report.verification.status, report.verification.failure = Status.FAILED, failure
    advice = way_out(conversion.settings, goal, report)
    decides = verify and not deployment.verifies
    advice = check_result(job, draft, target, report, decides=decides) or advice
    return job.deliver(deployment.finish(job, draft, report, bar), report, advice)
