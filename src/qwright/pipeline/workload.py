"""Choose the sample on which models are timed, and bring it to the sizes of `--latency-at`."""

import contextlib
import math
from collections.abc import Iterable, Sequence

from qwright.pipeline.job import Job
from qwright.pipeline.latency_sizes import (
    Sizes,
    check_sizes,
    dim_names,
    require_symbolic,
    require_within_limits,
    shapes_for,
    spelled,
    with_unnamed_alike,
)
from qwright.report import InputError, progress
from qwright.runtime.generate import Generator
from qwright.runtime.holding_back import spread
from qwright.runtime.isolation import IsolatedSession, may_trap
from qwright.runtime.resizing import resized, shapes_of
from qwright.runtime.session import Feed, RunError, Session
from qwright.runtime.signature import Signature
from qwright.shapes import Shapes
from qwright.verification.limits import Limits, Run
from qwright.verification.reference import Reference
from qwright.verification.workload import Workload, padding_of

TIMED_UP_TO = 1 << 30  # bytes. Timing in turns holds both models in memory.
_MOST_WEIGHED = 63  # samples, among which the typical one is found


def workload_of(job: Job, reference: Reference) -> Workload | None:
    """Return what `set_sizes` prepared, or else a typical one of the reference's samples."""
    if job.workload is not None or not reference.feeds:
        return job.workload
    feeds, signature = reference.feeds, reference.signature
    feed = _typical(feeds, signature) if reference.on_data else feeds[0]
    return Workload(feed, dim_names(job.model), signature, reference.on_users_data)


def set_sizes(job: Job, sizes: Sizes, *, is_timed: bool, fixed_by: str = "--dim") -> None:
    """Check `--latency-at` and, if the result `is_timed`, leave a sample of those sizes in the job.

    Call it before the model is edited. Only a run shows which sizes a model takes, so the original
    runs once.
    """
    if not sizes:
        return
    model, signature = job.model, Signature.of(job.model)
    require_symbolic(sizes, job.source.load(), model, fixed_by)
    check_sizes(sizes, model, signature, job.config)
    if not is_timed:
        return
    progress("Running the original")
    names, alike, shapes = dim_names(model), with_unnamed_alike(sizes, model), Shapes(model)
    limits, run, tried, faults = Limits(model, shapes), _original(job, shapes), [], []
    for sample in _samples(job, signature):
        wanted = shapes_for(alike, shapes_of(sample), model, signature)
        if wanted in tried:
            continue
        tried.append(wanted)
        try:
            require_within_limits(sizes, wanted, model, signature, job.config)
        except InputError as error:  # a shorter guess may fit
            faults.append(str(error))
            continue
        if excess := limits.excess(wanted):
            raise InputError(f"At {spelled(sizes)}, {excess}. Give smaller sizes.")
        try:
            limits.run(run, feed := resized(sample, wanted, signature))
        except RunError as error:
            faults.append(
                f"The original does not run at {spelled(sizes)}: {error}. Give other sizes."
            )
        except TimeoutError:
            raise InputError(
                f"At {spelled(sizes)}, one run takes over {limits.seconds:,.0f} s."
                " Give smaller sizes."
            ) from None
        else:
            job.workload = Workload(feed, names, signature, job.data is not None, tuple(alike))
            return
    if faults:
        raise InputError(faults[0])


def _samples(job: Job, signature: Signature) -> Iterable[Feed]:
    """Return the user's typical sample, or generated ones with guesses for the other sizes."""
    if (data := job.data) is not None and data.stream is not None:
        data = job.in_steps(data.take([0]), most=3)
    if data is not None:
        return [_typical(data.feeds, signature)]
    return Generator(job.model, signature, empty_cache=True).samples(stress=False)[0]


def _original(job: Job, shapes: Shapes) -> Run:
    """A model that is too big to load once more, or that does not load here, is not tried."""
    if not job.is_big:
        kind = IsolatedSession if may_trap(job.model, lambda: shapes) else Session
        with contextlib.suppress(RunError):
            return kind(job.original, optimized=True).run
    return dict


def _typical(feeds: Sequence[Feed], signature: Signature) -> Feed:
    """Return the median sample by size, in which padding does not count."""

    def size(index: int) -> tuple[float, int]:
        feed = feeds[index]
        elements = sum(map(math.prod, shapes_of(feed).values()))
        real, total = padding_of(feed, signature) or (1, 1)
        return elements * real / total, elements

    indices = sorted(spread(len(feeds), _MOST_WEIGHED), key=size)
    return feeds[indices[len(indices) // 2]]
