"""`quantize`: observe, plan, emit, and measure the error."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from qwright.graph.cache import Cache
from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.arguments import names, pattern
from qwright.pipeline.capacity import size_warnings
from qwright.pipeline.checking import check_result
from qwright.pipeline.converting import Conversion
from qwright.pipeline.deploying import Deployment
from qwright.pipeline.job import Job, OutputLike, start
from qwright.pipeline.result import Result
from qwright.pipeline.sampling import calibration_samples, divide, widen_intervals
from qwright.pipeline.searching import Search, missed, way_out_of
from qwright.pipeline.trials import Outcome, Trials
from qwright.quantization.allocation.goal import Goal, Metric
from qwright.quantization.allocation.ranking import Ranking
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.leftovers import leftover_warnings
from qwright.quantization.quantizer import Quantizer, SearchContext
from qwright.quantization.samples import Samples
from qwright.quantization.settings import Settings
from qwright.quantization.workers import using
from qwright.report import Change, Fidelity, InputError, Report, SearchReport, Status
from qwright.runtime.data import DataLike, DataOptions
from qwright.targets import target_named
from qwright.verification.bar import Bar
from qwright.verification.verify import OVERFLOWS

_RANKING_SAMPLES = 8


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
) -> Result:
    """Store weights in fewer bits, in the forms that the target runs fastest.

    Raises `InputError` for bad input or when there is nothing to convert, and `VerificationError`
    if the result fails its check.
    """
    patterns = [pattern("--keep", text) for text in names(keep)]
    chosen, formats = target_named(target), "int8" if to is None else to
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
    )
    has_data = data is not None or eval_data is not None
    goal = Goal.of(
        min_sqnr, min_agreement, metric, max_size, prefer, verify=verify, has_data=has_data
    )
    deployment = Deployment.of(chosen, verify_on, verify=verify, precompile=precompile, soc=soc)
    options = DataOptions(tokenizer, preprocessor, mean, std)
    shared = Cache.of_user() if cache and data is not None else None
    with start(model, output, data, dim, options=options, task=task) as job:
        fitted = divide(job, job.read(eval_data, options, "--eval-data"))
        tries_plans = goal.is_set or (verify and has_data)
        samples = None
        if fitted is not None:
            samples = calibration_samples(job, fitted, effort, tries_plans=tries_plans)
        if min_agreement is not None:
            _require_agreement(job)
        statistics = StatisticsCache(job.scratch, shared, outlives_scratch=output is None)
        conversion = Conversion(job, settings, samples, statistics, verify)
        conversion.prepare()
        if to is None and goal.max_bytes is not None:
            conversion.narrow_to_fit(goal.max_bytes)
        bits = conversion.settings.bits
        bar = Bar(min_sqnr, min_agreement, metric is not None, bits, not goal.is_set)
        with using(cluster):
            quantizer = conversion.quantizer(goal)
            found = _search(conversion, quantizer, goal, bar) if tries_plans else (None, None)
            conversion.carry_out(quantizer, found[0].upgrades if found[0] else {})
        del quantizer  # and with it all that was observed
        return _deliver(conversion, goal, bar, deployment, *found, layers=layers)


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
    report = job.report("quantize", target.name, draft, verdict, timed=deployment.is_timed)
    if outcome is not None and outcome.fitted is not None and job.calibration is not None:
        widen_intervals(report.verification, outcome.fitted)
    counts = Counter[tuple[str, Fidelity]]()
    for change in conversion.prepared:
        counts[change.rule, change.fidelity] += change.count
    report.changes = conversion.changes + [Change(*kind, n) for kind, n in counts.most_common()]
    report.declined, report.search = conversion.declined, search
    report.weights_left_float, shared = conversion.left_float, conversion.cache.shared
    report.warnings += [
        *conversion.warnings,
        *leftover_warnings(conversion.left_float, report.before.bytes, draft.size),
        *size_warnings(job.model, draft.size, target),
        *(shared.warnings if shared else ()),
    ]
    report.notes += conversion.notes
    if layers:
        job.add_layers(report, draft.skeleton)
    if failure := missed(goal, outcome, draft.size):
        report.verification.status, report.verification.failure = Status.FAILED, failure
    way_out = _way_out(conversion.settings, goal, report)
    decides = verify and not deployment.verifies
    way_out = check_result(job, draft, target, report, decides=decides) or way_out
    return job.deliver(deployment.finish(job, draft, report, bar), report, way_out)


def _require_agreement(job: Job) -> None:
    reference = job.reference(optimized=True)
    if reference.feeds and not reference.judge.task.outputs:
        raise InputError(
            "--min-agreement needs a task, and this model's is tensor, which has no agreement."
            " Name one with --task, or give --min-sqnr."
        )


def _search(
    conversion: Conversion, quantizer: Quantizer, goal: Goal, bar: Bar
) -> tuple[Outcome | None, SearchReport | None]:
    job, warnings = conversion.job, conversion.warnings
    judging = job.reference(optimized=True)
    if not (judging.feeds and judging.names) or judging.is_meaningless:
        return None, None
    build = functools.partial(conversion.trial, quantizer)
    trials = Trials(job, conversion.settings, goal.metric, build, warnings)

    def rank() -> Ranking:
        """Samples that only judge have no part in it, so generated ones may have to serve."""
        own = job.calibration or (job.run_original(None, optimized=True) if job.data else judging)
        samples = Samples(own.feeds, own.judge).spread(_RANKING_SAMPLES)
        loss_of = functools.partial(trials.loss_on, own)
        return quantizer.rank(SearchContext(samples, loss_of, warnings))

    return Search(goal, bar, rank, trials, warnings, conversion.notes).run()


def _way_out(settings: Settings, goal: Goal, report: Report) -> str:
    if goal.max_bytes is not None and report.after.bytes > goal.max_bytes:
        return "Give a larger --max-size, or a narrower format with --to."
    record = report.verification
    overflows = OVERFLOWS in str(record.failure) or any(e.new_non_finite for e in record.outputs)
    if overflows and settings.half is not None and not settings.has_data:
        return "Give --data, which finds the tensors that overflow and keeps them in float32."
    if goal.min_agreement is not None and record.task and record.task.agreement is None:
        return "Give more samples, or more telling ones."
    if record.unchecked:  # --min-sqnr needs a figure for every output
        without = "Leave out --min-sqnr. " * (goal.min_sqnr is not None)
        return f"{without}--keep leaves chosen layers in float."
    if report.search is not None and (goal.has_bar or not goal.is_set):
        way_out = way_out_of(report.search)
    else:
        way_out = "Give --min-sqnr DB, which leaves sensitive layers in float until it is met."
    if not settings.has_data:
        way_out += " With --data, a model is more accurate."
    return way_out
