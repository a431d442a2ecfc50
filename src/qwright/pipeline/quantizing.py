"""`quantize`: observe, plan, emit, and measure the error."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.arguments import names, pattern
from qwright.pipeline.capacity import size_warnings
from qwright.pipeline.checking import check_result
from qwright.pipeline.converting import Conversion
from qwright.pipeline.deploying import Deployment
from qwright.pipeline.job import Job, OutputLike, start
from qwright.pipeline.preparing import format_warnings, simplify
from qwright.pipeline.result import Result
from qwright.pipeline.searching import Search, missed, way_out_of
from qwright.pipeline.trials import Outcome, Trials
from qwright.quantization.samples import Samples
from qwright.quantization.search.goal import Goal, Metric
from qwright.quantization.search.ranking import Format, Lab
from qwright.quantization.settings import Settings
from qwright.quantization.workers import using
from qwright.report import Fidelity, Report, SearchReport, Status, counted
from qwright.runtime.data import Data, DataLike, DataOptions
from qwright.targets import target_named
from qwright.verification.verify import NO_FLOOR, OVERFLOWS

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
    goal = Goal.of(min_sqnr, metric, max_size, prefer, verify=verify)
    deployment = Deployment.of(chosen, verify_on, verify=verify, precompile=precompile, soc=soc)
    options = DataOptions(tokenizer, preprocessor, mean, std)
    with start(model, output, data, dim, options=options) as job:
        conversion = Conversion(job, settings, _hold_back(job), verify)
        if to is None and goal.max_bytes is not None:
            conversion.narrow_to_fit(goal.max_bytes)
        conversion.warnings += format_warnings(job.model, conversion.settings)
        if chosen.wants_simple_graph:
            conversion.tidied += simplify(job, chosen, conversion.notes)
        with using(cluster):
            form = conversion.plan(goal)
            outcome, record = _search(conversion, form, goal)
            conversion.carry_out(form, outcome.raised if outcome else {})
        del form  # and with it all that was observed

        draft = job.draft(Skeleton.of(job.model))
        bar = NO_FLOOR if goal.metric and min_sqnr is None else min_sqnr
        verdict = job.verify(draft, Fidelity.LOSSY, bar) if verify else None
        report = job.report("quantize", target, draft, verdict, timed=deployment.is_timed)
        report.changes = conversion.changes + conversion.tidied
        report.declined, report.search = conversion.declined, record
        report.warnings += [*conversion.warnings, *size_warnings(job.model, draft.size, chosen)]
        report.notes += conversion.notes
        if layers:
            job.add_layers(report, draft.skeleton)
        if failure := missed(goal, outcome, draft.size):
            report.verification.status, report.verification.failure = Status.FAILED, failure
        way_out = _way_out(conversion.settings, goal, report)
        decides = verify and not deployment.verifies
        way_out = check_result(job, draft, chosen, report, decides=decides) or way_out
        return job.deliver(deployment.finish(job, draft, report, bar), report, way_out)


def _search(
    conversion: Conversion, form: Format, goal: Goal
) -> tuple[Outcome | None, SearchReport | None]:
    job, samples = conversion.job, conversion.samples
    if not (goal.is_set and (reference := job.reference(optimized=True)).feeds and reference.names):
        return None, None
    build = functools.partial(conversion.trial, form)
    trials = Trials(job, conversion.settings, samples, goal.metric, build)
    feeds = list(samples.fitted(_RANKING_SAMPLES)) if samples else reference.feeds
    lab = Lab(feeds, job.scratch, trials.noise_of)
    return Search(goal, form, trials, lab, conversion.warnings).run()


def _way_out(settings: Settings, goal: Goal, report: Report) -> str:
    if goal.max_bytes is not None and report.after.bytes > goal.max_bytes:
        return "Give a larger --max-size, or a narrower format with --to."
    record = report.verification
    overflows = OVERFLOWS in str(record.failure) or any(e.new_non_finite for e in record.outputs)
    if overflows and settings.half is not None and not settings.has_data:
        return "Give --data, which finds the tensors that overflow and keeps them in float32."
    if record.unchecked:  # --min-sqnr needs a figure for every output
        without = "Leave out --min-sqnr. " * (goal.min_sqnr is not None)
        return f"{without}--keep leaves chosen layers in float."
    if report.search is not None and goal.has_bar:
        way_out = way_out_of(report.search)
    else:
        way_out = "Give --min-sqnr DB, which leaves sensitive layers in float until it is met."
    if not settings.has_data:
        way_out += " With --data, a model is more accurate."
    return way_out


def _hold_back(job: Job) -> Samples | None:
    """Verification then sees only the samples that nothing was fitted to."""
    if job.data is None:
        return None
    samples = Samples(job.data.feeds)
    held_back = len(samples.unseen())
    note = (
        f"Calibrated on {counted(len(job.data.feeds) - held_back, 'sample')}, with {held_back} more"
        " held back to judge."
        if held_back
        else "There were too few samples to hold any back, so the error on new data will be larger."
    )
    job.data = Data(samples.judges(), [*job.data.notes, note])
    return samples
