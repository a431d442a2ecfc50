"""`quantize`: observe, plan, emit, and measure the error."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from qwright.graph.load import ModelLike
from qwright.graph.opset import opset_of
from qwright.graph.skeleton import Skeleton
from qwright.graph.store import WeightStore
from qwright.pipeline.job import Job, OutputLike, names, start
from qwright.pipeline.result import Result
from qwright.quantization.blocked.calibrate import calibrate_blocks
from qwright.quantization.blocked.widths import choose_widths
from qwright.quantization.calibrate import calibrate
from qwright.quantization.emit import emit, opset_needed
from qwright.quantization.plan import Plan, make_plan, matches
from qwright.quantization.samples import Samples
from qwright.quantization.settings import Settings
from qwright.report import Fidelity, InputError, counted, progress
from qwright.rewrite.driver import rewrite
from qwright.rewrite.editor import Editor
from qwright.rewrite.rules import select
from qwright.runtime.data import Data, DataLike, DataOptions
from qwright.runtime.session import RunError
from qwright.shapes import with_opset
from qwright.targets import target_named

# With data, these bring convolutions and their neighbours together first, and tidy up afterwards.
_BEFORE = (
    "lift-constant",
    "remove-identity",
    "remove-dead-node",
    "fold-constants",
    "fold-batch-norm",
    "fold-scale-or-shift",
    "fold-pad",
)
_AFTER = (
    "drop-relu-before-quantize",
    "drop-clip-before-quantize",
    "fold-scale-or-shift",
    "merge-equal-initializers",
)


def quantize(
    model: ModelLike,
    output: OutputLike = None,
    *,
    target: str = "cpu",
    to: str = "int8",
    min_sqnr: float | None = None,
    keep: str | Iterable[str] = (),
    dim: Mapping[str, int] | None = None,
    data: DataLike | None = None,
    tokenizer: str | None = None,
    preprocessor: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    activations: str = "uint8",
    ranges: str | None = None,
    calibration: str = "search",
    reduce_range: bool = False,
    effort: str = "normal",
    weight_only: bool = False,
    block_size: int | None = None,
    symmetric: bool = False,
    accuracy_level: int | None = None,
    verify: bool = True,
) -> Result:
    """Store weights in fewer bits, in the forms that the target runs fastest.

    Raises `InputError` for bad input or when there is nothing to convert, and `VerificationError`
    if the result fails its check.
    """
    patterns = [_pattern(text) for text in names(keep)]
    settings = Settings(
        target_named(target),
        patterns,
        data is not None,
        activations,
        ranges,
        calibration,
        reduce_range,
        effort,
        to,
        weight_only,
        block_size,
        symmetric,
        accuracy_level,
    )
    if min_sqnr is not None and not (verify and math.isfinite(min_sqnr)):
        raise InputError("--min-sqnr takes a finite number of dB, and needs verification on.")
    with start(
        model, output, data, dim, options=DataOptions(tokenizer, preprocessor, mean, std)
    ) as job:
        samples = _hold_back(job)
        plan, notes = _first_plan(job, settings)
        # The new weights are kept as they are made, and then copied into the draft.
        widest = choose_widths(plan) if settings.blocks else plan
        job.require_room(2 * widest.result_bytes(), verify=verify)
        store = WeightStore(job.destination and job.scratch)
        if verify:
            job.reference(optimized=True)
        warnings = _warnings(plan, patterns)
        plan = _refine(plan, job, settings, samples, store)
        changes, declined = plan.changes(), plan.declines()
        emit(plan, Editor(job.model, settings.target), settings, store)
        del plan  # it holds every layer's moments
        if samples is not None and not settings.blocks:
            _apply(_AFTER, job, settings)
        draft = job.draft(Skeleton.of(job.model))
        verdict = job.verify(draft, Fidelity.LOSSY, min_sqnr) if verify else None
        report = job.report("quantize", target, draft, verdict)
        report.changes, report.declined = changes, declined
        report.warnings += warnings
        report.notes += notes
        way_out = "Leave sensitive layers in float with --keep, or set another bar with --min-sqnr."
        return job.deliver(draft, report, way_out)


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


def _first_plan(job: Job, settings: Settings) -> tuple[Plan, list[str]]:
    progress("Planning")
    plan, notes = make_plan(job.model, settings), []
    if plan.converted() and (opset := opset_of(job.model)) < (
        needed := opset_needed(plan, settings)
    ):
        notes.append(f"The opset was raised from {opset} to {needed} for the integer operators.")
        job.model = with_opset(job.model, needed)
    if tidies := settings.has_data and not settings.blocks:
        _apply(_BEFORE, job, settings)
    if notes or tidies:
        plan = make_plan(job.model, settings)
    if not plan.converted():
        raise _nothing_to_convert(plan)
    return plan, notes


def _refine(
    plan: Plan, job: Job, settings: Settings, samples: Samples | None, store: WeightStore
) -> Plan:
    if samples is None:
        return choose_widths(plan) if settings.blocks else plan
    try:
        if settings.blocks:
            return calibrate_blocks(plan, job.model, settings, samples, job.scratch, store)
        return calibrate(plan, job.model, settings, samples, job.scratch)
    except RunError as error:
        raise InputError(
            f"The model does not run on the data here, so it cannot be calibrated: {error}."
            " Check the data, or leave out --data."
        ) from error


def _apply(rules: Sequence[str], job: Job, settings: Settings) -> None:
    rewrite(job.model, [rule for rule in select() if rule.name in rules], settings.target)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(
            f"--keep '{text}' is not a regular expression: {error}. Escape special characters."
        ) from error


def _nothing_to_convert(plan: Plan) -> InputError:
    if not plan.choices:
        return InputError(
            "There is nothing to quantize: no MatMul, Gemm or Gather has a constant float weight."
            " If the model is quantized already, `qwright optimize` may still speed it up."
        )
    main = plan.declines()[0]
    return InputError(
        f"There is nothing to quantize. In {counted(len(main.nodes), 'layer')}, such as"
        f" '{main.nodes[0]}', {main.reason}."
    )


def _warnings(plan: Plan, keep: list[re.Pattern[str]]) -> list[str]:
    warnings = [
        f"--keep '{pattern.pattern}' matches no layer."
        for pattern in keep
        if not any(matches(pattern, choice.layer) for choice in plan.choices)
    ]
    if (share := plan.share_needing_data()) > 0.5:
        warnings.append(
            f"Convolutions hold {share:.0%} of the weights and stay in float: they only run faster"
            " with ranges measured on samples, so --data is the way to quantize them."
        )
    return warnings
