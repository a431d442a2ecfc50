"""Build the model of one plan, and measure it."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import Job
from qwright.pipeline.workload import TIMED_UP_TO, workload_of
from qwright.quantization.allocation.goal import Metric
from qwright.quantization.allocation.ranking import Upgrades
from qwright.quantization.settings import Settings
from qwright.quantization.workers import ALL_ROOM, parallel_map
from qwright.report import InputError, progress
from qwright.runtime.emulation import narrows, rounding_twin
from qwright.runtime.heap import trim_heap
from qwright.runtime.portable import Portable
from qwright.runtime.session import Feed, RunError
from qwright.verification.judge import Comparison, Judge, Measurement
from qwright.verification.latency import Median, take_turns
from qwright.verification.reference import Reference
from qwright.verification.speed import runner

_RANKING_SAMPLES = 4


@dataclass(frozen=True, eq=False)
class Outcome:
    """A plan that does not run has no measurement."""

    upgrades: Upgrades
    model: Skeleton
    nbytes: int
    fitted: Measurement | None = None  # on the samples that the search may learn from
    held_back: Measurement | None = None  # as verification will find it
    metric: float | None = None

    @property
    def loss(self) -> float:
        return math.inf if self.fitted is None else self.fitted.loss()


class Trials:
    """Where no samples were fitted to, those that judge are the only ones."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        metric: Metric | None,
        build: Callable[[Upgrades], Skeleton],
        warnings: list[str],
    ) -> None:
        self._job, self._metric, self._build, self._warnings = job, metric, build, warnings
        self._held_back = job.reference(optimized=True)
        self._fitted = job.calibration or self._held_back
        # This machine's CPU says nothing of a back end's time, or of 16-bit floats'.
        self._is_timed = not (settings.target.partitions or settings.half)
        self._count = 0

    @property
    def sample_count(self) -> int:
        return sum(len(reference.feeds) for reference in {self._fitted, self._held_back})

    @property
    def may_only_reject(self) -> bool:
        """Whether all the samples come from --eval-data."""
        return self._fitted is self._held_back and self._held_back.on_data

    def size_of(self, upgrades: Upgrades) -> int:
        return self._job.draft(self._build(upgrades)).size

    def loss_on(self, reference: Reference, upgrades: Upgrades) -> float:
        """Return a plan's loss on a few samples."""
        with contextlib.closing(self._portable(self._build(upgrades))) as model:
            found = self._measure(model, reference.first(_RANKING_SAMPLES))
        return 1 if found is None else min(found.loss(), 1)

    def outcome_of(self, upgrades: Upgrades) -> Outcome:
        self._count += 1
        draft = self._job.draft(self._build(upgrades))
        progress(f"Trying plan {self._count}")
        trim_heap()  # memory peaks as the model loads
        with contextlib.closing(self._portable(draft.skeleton)) as model:
            if (fitted := self._measure(model, self._fitted)) is None:
                return Outcome(upgrades, draft.skeleton, draft.size)
            is_same = self._held_back is self._fitted
            held_back = fitted if is_same else self._measure(model, self._held_back)
            is_unrolled = self._held_back.judge.stream is not None
            as_is = Portable(draft.skeleton, self._job.scratch) if is_unrolled else model
            metric = self._users_figure(self._metric, as_is) if self._metric else None
        return Outcome(upgrades, draft.skeleton, draft.size, fitted, held_back, metric)

    def latency_of(self, outcome: Outcome) -> float | None:
        if not self._is_timed or outcome.nbytes > TIMED_UP_TO or outcome.held_back is None:
            return None
        draft = self._job.runnable(self._job.draft(outcome.model), self._held_back.judge)
        is_unrolled = self._held_back.judge.stream is not None  # and so takes whole recordings
        workload = None if is_unrolled else workload_of(self._job, self._held_back)
        feed = workload.feed if workload else self._held_back.feeds[0]
        try:
            run = functools.partial(runner(draft.written()), feed)
            return Median.of(take_turns([run], seconds=0.1)[0]).value
        finally:
            draft.discard()

    def _measure(self, model: Portable, reference: Reference) -> Measurement | None:
        judge, samples = reference.judge, reference.samples()
        nbytes = ALL_ROOM if self._job.is_big else 4 * reference.sample_bytes
        try:
            found = parallel_map(_compare, samples, model, judge, nbytes=nbytes)
            return judge.measurement(list(found))
        except RunError as error:
            if (
                text := f"A plan was passed over, since it does not run: {error}."
            ) not in self._warnings:
                self._warnings.append(text)
            return None

    def _portable(self, skeleton: Skeleton) -> Portable:
        skeleton = self._job.as_judged(skeleton, self._held_back.judge)
        is_narrow = narrows(self._job.source.skeleton, skeleton)
        return Portable(rounding_twin(skeleton) if is_narrow else skeleton, self._job.scratch)

    def _users_figure(self, metric: Metric, model: Portable) -> float:
        names = [str(value.name) for value in self._job.model.graph.outputs]

        def run(feed: Mapping[str, Any]) -> dict[str, Any]:
            try:
                found, _ = model.run(feed)
            except RunError as error:
                raise InputError(
                    f"The model does not run on the metric's feed: {error}."
                ) from error
            return {name: found[name] for name in names}

        figure = metric(run)
        try:
            return float(figure)
        except (TypeError, ValueError) as error:
            raise InputError(f"The metric must give one number, not {figure!r:.60}.") from error


def _compare(model: Portable, judge: Judge, sample: tuple[Feed, Feed]) -> Comparison:
    feed, expected = sample
    return judge.compare(feed, expected, model.run(feed)[0])
