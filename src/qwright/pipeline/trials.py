"""Build the model of one plan, and measure it."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import Job
from qwright.pipeline.timing import TIMED_UP_TO
from qwright.quantization.samples import Samples
from qwright.quantization.search.bench import Bench, Score, score
from qwright.quantization.search.goal import Metric
from qwright.quantization.search.ranking import Raised
from qwright.quantization.settings import Settings
from qwright.report import InputError, progress
from qwright.runtime.emulation import narrows, rounding_twin
from qwright.runtime.portable import Portable
from qwright.runtime.session import RunError
from qwright.verification.latency import median_milliseconds
from qwright.verification.speed import runner

_MOST_SAMPLES = {"low": 16, "normal": 64, "high": 256}
_RANKING_SAMPLES = 4
_BROKEN = Score(-math.inf, -math.inf)


@dataclass(frozen=True)
class Outcome:
    raised: Raised
    nbytes: int
    score: Score  # on the samples that the search may learn from
    held_back_db: float  # as verification will find it
    metric: float | None
    latency_ms: float | None

    @property
    def judged_db(self) -> float:
        return min(self.score.cautious_db, self.held_back_db)


class Trials:
    def __init__(
        self,
        job: Job,
        settings: Settings,
        samples: Samples | None,
        metric: Metric | None,
        build: Callable[[Raised], Skeleton],
    ) -> None:
        self._job, self._metric, self._build = job, metric, build
        reference = job.reference(optimized=True)
        self.feeds = reference.feeds
        bench = functools.partial(Bench, job.original, reference.names)
        self._held_back = self._bench = bench(self.feeds)
        if samples is not None and samples.unseen():
            self._bench = bench(samples.fitted(_MOST_SAMPLES[settings.effort]))
        # This machine's CPU says nothing of a back end's time, or of 16-bit floats'.
        self._is_timed = not (settings.target.partitions or settings.half)
        self._count = 0

    @property
    def sample_count(self) -> int:
        return sum(map(len, {self._bench, self._held_back}))

    def size_of(self, raised: Raised) -> int:
        return self._job.draft(self._build(raised)).size

    def noise_of(self, raised: Raised) -> float:
        """Noise over signal, on a few samples."""
        with contextlib.closing(self._portable(self._build(raised))) as model:
            return float(10 ** (-max(_score(self._bench, model, _RANKING_SAMPLES).sqnr_db, 0) / 10))

    def outcome_of(self, raised: Raised) -> Outcome:
        self._count += 1
        draft = self._job.draft(self._build(raised))
        progress(f"Trying plan {self._count}")
        with contextlib.closing(self._portable(draft.skeleton)) as model:
            found = _score(self._bench, model)
            held_back = found if self._held_back is self._bench else _score(self._held_back, model)
            metric = self._users_figure(self._metric, model) if self._metric else None
        return Outcome(raised, draft.size, found, held_back.sqnr_db, metric, self._latency(draft))

    def _portable(self, skeleton: Skeleton) -> Portable:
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

    def _latency(self, draft: Draft) -> float | None:
        if not self._is_timed or draft.size > TIMED_UP_TO:
            return None
        try:
            run = functools.partial(runner(draft.written()), self.feeds[0])
            return median_milliseconds([run], seconds=0.1)[0]
        except RunError:
            return None
        finally:
            draft.discard()


def _score(bench: Bench, model: Portable, count: int | None = None) -> Score:
    try:
        return score(bench.energies(model, count))
    except RunError:  # which verification explains, if this plan is the one that is left
        return _BROKEN
