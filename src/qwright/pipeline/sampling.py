"""Divide the user's samples between fitting and judging, before anything reads them."""

from dataclasses import replace

import numpy as np

from qwright.pipeline.job import Job
from qwright.quantization.samples import Samples
from qwright.report import Verification, counted
from qwright.runtime.data import Data
from qwright.runtime.generate import with_special_tokens
from qwright.runtime.holding_back import hold_back, overlap_warnings, spread
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, Signature
from qwright.verification.bad_data import BadData, blanks, non_finite_inputs
from qwright.verification.judge import Judge, Measurement
from qwright.verification.reference import EVIDENCE_SAMPLES
from qwright.verification.room import declared_output_bytes
from qwright.verification.tasks import Evidence, Task, task_named

_MOST_TRIED = {"low": 16, "normal": 64, "high": 256}  # by effort: the samples that a plan is run on
_MOST_BYTES = 512 << 20  # of their outputs. Past that, more samples say nothing new.
_STEPS_FITTED = 1024
_TEXTS, _TEXT_SEED = 4, 1000  # other tokens than those that verification draws


def split(data: Data, eval_data: Data | None, signature: Signature) -> tuple[Data, Data]:
    """Return the samples to fit to, and those that judge. A blank one could judge nothing."""

    def can_judge(feed: Feed) -> bool:
        return not (blanks(feed, signature) or non_finite_inputs([feed], signature))

    return hold_back(data, can_judge) if eval_data is None else (data, eval_data)


def divide(job: Job, eval_data: Data | None) -> Data | None:
    """Return the samples to fit to, and leave in `job.data` only those that judge."""
    warnings = [
        f"'{name}' holds NaN or infinity in {counted(count, 'sample')} of {given.name}."
        " What the original makes of those values counts nowhere."
        for given in filter(None, (job.data, eval_data))
        for name, count in non_finite_inputs(given.feeds, job.signature).items()
    ]
    if (data := job.data) is None:
        job.data = eval_data and replace(eval_data, warnings=warnings)
        return None
    fitted, judging = split(data, eval_data, job.signature)
    note = f"Calibrated on {counted(len(fitted.feeds), 'sample')}, "
    if eval_data is not None:
        note += f"and judged on the {len(judging.feeds):,} of --eval-data."
        warnings += overlap_warnings(fitted.feeds, judging.feeds)
    elif fitted is data:
        note = (
            "There were too few samples to hold any back, so the error on new data will be larger."
        )
    else:
        note += f"with {len(judging.feeds):,} more held back to judge."
    notes = list(dict.fromkeys([*data.notes, *judging.notes, note]))
    job.data = replace(judging, notes=notes, warnings=warnings)
    return fitted


def calibration_samples(job: Job, fitted: Data, effort: str, *, tries_plans: bool) -> Samples:
    """Run the original on some of the samples, which shows its task and what a plan must match.

    A big model that is not to be verified is not run for this, and its graph alone must tell.
    """
    if tries_plans or not job.is_big:
        each = max(1, declared_output_bytes(job.model, fitted.feeds[:1]))
        indices = spread(len(fitted.feeds), min(_MOST_TRIED[effort], 1 + _MOST_BYTES // each))
        tried = fitted.take(indices if tries_plans else indices[:EVIDENCE_SAMPLES])
        try:
            job.calibration = job.run_original(tried, optimized=True)
            if fitted.stream is None:
                return Samples(fitted.feeds, job.calibration.judge)
        except BadData as error:
            if tries_plans or job.data is None:
                raise
            job.data.warnings.append(str(error))  # no check rests on it
    if fitted.stream is not None and (steps := job.in_steps(fitted, _STEPS_FITTED)):
        return Samples(steps.feeds, Judge.without_task(job.model))  # the state's error counts too
    evidence = Evidence(job.signature, Judge.without_task(job.model).names)
    task = (task_named(job.task).fit(evidence) or Task()) if job.task else job.choose_task(evidence)
    return Samples(fitted.feeds, Judge.of(evidence, task))


def generated_text(job: Job, *, verify: bool) -> Samples | None:
    """Return random tokens for a text model, which show its outlier channels as real ones do."""
    signature = job.signature
    is_text = signature.inputs_in(InputRole.IDS) and not signature.inputs_in(
        InputRole.ENCODER_STATE
    )
    if not is_text or job.is_big:
        return None
    is_shared = verify and job.data is None
    found = job.reference(optimized=True) if is_shared else job.run_original(None, optimized=True)
    if not found.feeds:
        return None
    first, rng = found.feeds[0], np.random.default_rng(_TEXT_SEED)
    tables = {
        name: signature.inputs[name].table_rows for name in signature.inputs_in(InputRole.IDS)
    }
    feeds = [
        {
            name: rng.integers(rows, size=x.shape).astype(x.dtype)
            if (rows := tables.get(name))
            else x
            for name, x in first.items()
        }
        for _ in range(_TEXTS)
    ]
    return Samples(
        [with_special_tokens(signature, feed) or feed for feed in feeds[:2]] + feeds[2:],
        found.judge,
    )


def widen_intervals(record: Verification, fitted: Measurement) -> None:
    """Lower each SQNR's interval to what the calibration samples allow.

    They flatter a plan, but there are more of them, and one may show a rare, large error.
    """
    others = {output.name: output.error().sqnr_interval_db for output in fitted.outputs}
    for error in record.outputs:
        if error.sqnr_interval_db and (other := others.get(error.name)):
            error.sqnr_interval_db[0] = min(error.sqnr_interval_db[0], other[0])
