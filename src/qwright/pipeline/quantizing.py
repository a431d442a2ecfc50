"""`quantize`: observe, plan, emit, and measure the error."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.capacity import size_warnings
from qwright.pipeline.checking import check_result
from qwright.pipeline.converting import Conversion
from qwright.pipeline.deploying import Deployment
from qwright.pipeline.job import Job, OutputLike, names, start
from qwright.pipeline.preparing import format_warnings, simplify
from qwright.pipeline.result import Result
from qwright.quantization.samples import Samples
from qwright.quantization.settings import Settings
from qwright.report import Fidelity, InputError, counted
from qwright.runtime.data import Data, DataLike, DataOptions
from qwright.targets import target_named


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
) -> Result:
    """Store weights in fewer bits, in the forms that the target runs fastest.

    Raises `InputError` for bad input or when there is nothing to convert, and `VerificationError`
    if the result fails its check.
    """
    patterns = [_pattern(text) for text in names(keep)]
    chosen = target_named(target)
    settings = Settings(
        chosen,
        patterns,
        data is not None,
        activations or "uint8",
        ranges,
        calibration,
        reduce_range,
        effort,
        to,
        weight_only or (chosen.quantizes_only_weights and "int8" in to.lower()),
        block_size,
        symmetric,
        accuracy_level,
        mixes_widths=activations is None,
        min_sqnr=min_sqnr,
    )
    if min_sqnr is not None and not (verify and math.isfinite(min_sqnr)):
        raise InputError("--min-sqnr takes a finite number of dB, and needs verification on.")
    deployment = Deployment.of(
        settings.target, verify_on, verify=verify, precompile=precompile, soc=soc
    )
    with start(
        model, output, data, dim, options=DataOptions(tokenizer, preprocessor, mean, std)
    ) as job:
        conversion = Conversion(job, settings, _hold_back(job), verify)
        conversion.warnings += format_warnings(job.model, settings)
        simplified = simplify(job, chosen, conversion.notes) if chosen.wants_simple_graph else []
        if settings.is_whole:
            conversion.to_whole_units()
        elif settings.integer_format:
            conversion.to_integers()
        if settings.float_format:
            conversion.to_halves()
        draft = job.draft(Skeleton.of(job.model))
        verdict = job.verify(draft, Fidelity.LOSSY, min_sqnr) if verify else None
        report = job.report("quantize", target, draft, verdict, timed=deployment.is_timed)
        report.changes, report.declined = conversion.changes + simplified, conversion.declined
        report.warnings += conversion.warnings
        report.warnings += size_warnings(job.model, draft.size, chosen)
        report.notes += conversion.notes
        way_out = "Leave sensitive layers in float with --keep, or set another bar with --min-sqnr."
        if settings.half and data is None:
            way_out = f"Give --data, from which ranges are measured. {way_out}"
        decides = verify and not deployment.verifies
        way_out = check_result(draft, settings.target, report, decides=decides) or way_out
        return job.deliver(deployment.finish(job, draft, report, min_sqnr), report, way_out)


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


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(
            f"--keep '{text}' is not a regular expression: {error}. Escape special characters."
        ) from error
