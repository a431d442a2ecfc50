"""From a model and its samples to a plan: the default, or the best for a goal."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from qwright.graph.cache import Cache
from qwright.pipeline.converting import Conversion
from qwright.pipeline.job import Job
from qwright.pipeline.own_text import Author, own_text
from qwright.pipeline.sampling import calibration_samples
from qwright.pipeline.searching import Search, way_out_of
from qwright.pipeline.trials import Outcome, Trials
from qwright.quantization.allocation.goal import Goal
from qwright.quantization.allocation.ranking import Ranking
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.quantizer import SearchContext
from qwright.quantization.samples import Samples
from qwright.quantization.settings import Settings
from qwright.report import InputError, Report, SearchReport
from qwright.runtime.data import Data
from qwright.runtime.heap import keep_heap_small
from qwright.verification.bar import Bar
from qwright.verification.verify import OVERFLOWS

_RANKING_SAMPLES = 8
_OWN_TEXT = "the model's own text"


@dataclass(frozen=True)
class Request:
    """The options of `quantize` that hold for every graph of a model."""

    settings: Settings
    goal: Goal
    verify: bool
    cache: bool
    cluster: str | None
    may_narrow: bool  # no format was named, so a size may call for 4 bits

    def within(self, max_bytes: int | None) -> "Request":
        return replace(self, goal=replace(self.goal, max_bytes=max_bytes))

    def at(self, sizes: Mapping[str, int]) -> "Request":
        return replace(self, settings=replace(self.settings, latency_at=sizes))

    def without_data(self) -> "Request":
        return replace(self, settings=replace(self.settings, has_data=False))

    def bar(self, bits: int) -> Bar:
        goal = self.goal
        return Bar(
            goal.min_sqnr, goal.min_agreement, goal.metric is not None, bits, not goal.is_set
        )


class Planner:
    """Prepares `job.model` and observes it on the `fitted` samples. `job.data` only judges."""

    def __init__(
        self,
        job: Job,
        fitted: Data | None,
        request: Request,
        *,
        outlives_scratch: bool,
        author: Author | None = None,
    ) -> None:
        """An `author` names the graphs that write a language model's text, if it has several."""
        settings, goal, samples = request.settings, request.goal, None
        author = author or Author.of(job)
        if job.is_big:
            keep_heap_small()
        shared = Cache.of_user() if request.cache and (fitted or author) else None
        statistics = StatisticsCache(job.scratch, shared, outlives_scratch)
        text = own_text(job, author, fitted, settings, statistics)
        more = text.fitted if fitted else ()
        if text.fitted and fitted is None:
            fitted, settings = Data(text.fitted, name=_OWN_TEXT), replace(settings, has_data=True)
        if settings.has_size_goal or (text.fitted and settings.bits < 8):
            settings = replace(settings, drops_notes=True)
        if text.judging:
            job.data = Data(text.judging, name=_OWN_TEXT, is_own_text=True)
        self._tries_plans = goal.is_set or (request.verify and job.data is not None)
        settings = replace(settings, is_tried=self._tries_plans)
        if fitted is not None:
            samples = calibration_samples(
                job, fitted, settings.effort, tries_plans=self._tries_plans
            ).plus(more)
        if goal.min_agreement is not None:
            _require_agreement(job)
        statistics = statistics if fitted else replace(statistics, shared=None)
        self.conversion = conversion = Conversion(
            job, settings, samples, statistics, request.verify
        )
        conversion.notes += text.notes
        conversion.warnings += text.warnings
        conversion.prepare()
        if request.may_narrow and goal.max_bytes is not None:
            conversion.narrow_to_fit(goal.max_bytes)
        self.bar = request.bar(conversion.settings.bits)
        self.quantizer = conversion.quantizer(goal)

    def search(self, goal: Goal) -> tuple[Outcome | None, SearchReport | None]:
        """Return the chosen plan, or None for the default where no plan can be tried."""
        conversion, quantizer = self.conversion, self.quantizer
        job, warnings = conversion.job, conversion.warnings
        if not self._tries_plans:
            return None, None
        judging = job.reference(optimized=True)
        if not (judging.feeds and judging.names) or judging.is_meaningless:
            return None, None
        build = functools.partial(conversion.trial, quantizer)
        trials = Trials(job, conversion.settings, goal.metric, build, warnings)

        def rank() -> Ranking:
            """Samples that only judge have no part in it, so generated ones may have to serve."""
            own = job.calibration or (
                job.run_original(None, optimized=True) if job.data else judging
            )
            steps = conversion.samples if own.judge.stream else None
            samples = (steps or Samples(own.feeds, own.judge)).spread(_RANKING_SAMPLES)
            loss_of = functools.partial(trials.loss_on, own)
            return quantizer.rank(SearchContext(samples, loss_of, warnings))

        return Search(goal, self.bar, rank, trials, warnings, conversion.notes).run()


def _require_agreement(job: Job) -> None:
    reference = job.reference(optimized=True)
    if reference.feeds and not reference.judge.task.outputs:
        raise InputError(
            "--min-agreement needs a task, and this model's is tensor, which has no agreement."
            " Name one with --task, or give --min-sqnr."
        )


def way_out(settings: Settings, goal: Goal, report: Report) -> str:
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
        advice = way_out_of(report.search)
    else:
        advice = "Give --min-sqnr DB, which leaves sensitive layers in float until it is met."
    if not settings.has_data:
        advice += " With --data, a model is more accurate."
    return advice
