"""`quantize` on a folder. Graphs that generate together get one plan, and are judged together."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qwright.graph.load import ModelLike
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.checking import check_result
from qwright.pipeline.converting import Conversion
from qwright.pipeline.folders.generative import Route, routes_of
from qwright.pipeline.folders.job import FolderJob, start_folder
from qwright.pipeline.folders.layouts import Layout
from qwright.pipeline.folders.texts import Texts
from qwright.pipeline.folders.verbs import convert_each, feeds_for_each
from qwright.pipeline.job import OutputLike, start
from qwright.pipeline.latency_sizes import Sizes, sizes_by_graph
from qwright.pipeline.own_text import Author
from qwright.pipeline.planning import Planner, Request, way_out
from qwright.pipeline.result import Result
from qwright.pipeline.sampling import divide
from qwright.pipeline.searching import missed
from qwright.pipeline.summary import summary_of
from qwright.pipeline.timing import TOO_BIG_TO_TIME
from qwright.pipeline.trials import Outcome
from qwright.pipeline.workload import set_sizes
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.samples import Samples
from qwright.quantization.workers import using
from qwright.report import InputError, Report, SearchReport, Status, Verification
from qwright.runtime.data import Data, DataLike, DataOptions, repeatable
from qwright.runtime.joining import ENCODER
from qwright.runtime.session import Feed
from qwright.verification.bar import Bar
from qwright.verification.structure import check_structure
from qwright.verification.verify import Verdict

_MOST_TEXTS = {"low": 32, "normal": 128, "high": 512}  # to calibrate on, by effort
_TEXTS_RECORDED = 8
_JOINED = ""  # in place of a file's name
_TRIES_TO_FIT, _SPARE = 3, 0.998


def quantize_folder(
    model: ModelLike,
    output: OutputLike,
    layout: Layout,
    request: Request,
    verb: Callable[..., Result],
    *,
    dim: Mapping[str, int] | None,
    data: DataLike | None,
    eval_data: DataLike | None,
    options: DataOptions,
    task: str | None,
    is_deployed: bool,
) -> Result:
    """`verb` quantizes one graph. It also serves a back end, if the result `is_deployed` to one."""
    settings, data, eval_data = request.settings, repeatable(data), repeatable(eval_data)
    layout = layout.in_format(settings.bits, is_half=settings.half is not None)
    with start_folder(model, output, layout) as job:
        if request.goal.metric is not None and len(job.bundle.graphs) > 1:
            raise InputError("A metric runs one graph. Give one file, or give min_agreement.")
        routes = [] if dim or request.goal.metric else routes_of(job.bundle)
        related = list(dict.fromkeys(file for route in routes for file in route.files))

        others = [file for file in job.bundle.graphs if file not in related]
        texts = Texts.of(job.bundle, routes[0], job.scratch, options, task) if routes else None
        timed_at = _sizes_for_each(job, others, texts, settings.latency_at)

        def for_file(
            file: str, has_data: bool, recorded: Sequence[Feed] | None = None
        ) -> Callable[[Path, Path], Report]:
            own = _share(request, job, summary_of(job.bundle.graphs[file]).bytes)
            own = own.at(timed_at.get(file, {}))
            fitted, judging = (data, eval_data) if has_data else (recorded, None)
            own = own.without_data() if fitted is None else own
            sizes = job.bundle.dims_of(file, dim)
            return lambda a, b: verb(a, b, own, sizes, fitted, judging).report

        convert_each(job, others, for_file, has_data=(data, eval_data) != (None, None))
        if texts is None:
            job.require_a_change()
            return job.deliver(job.report())
        whole = _Whole(job, routes, texts, request.at(timed_at.get(_JOINED, {})), related)
        fitted = whole.generate(data, eval_data)
        set_sizes(texts.job, timed_at.get(_JOINED, {}), is_timed=request.verify and not is_deployed)
        if settings.integer_format and not (settings.is_static_qdq or is_deployed):
            with using(request.cluster):
                whole.follow_one_plan(fitted)
        else:
            recorded = whole.recorded(fitted)
            for file in related:
                job.convert(file, for_file(file, False, recorded.get(file)))
        report = whole.report(is_timed=not is_deployed)
        return job.deliver(report, way_out(settings, request.goal, report))


def _sizes_for_each(
    job: FolderJob, others: Sequence[str], texts: Texts | None, sizes: Sizes
) -> Mapping[str, Sizes]:
    """Return the sizes to time at, by file. Graphs that generate together count as one."""
    if not sizes:
        return {}
    models = {file: job.bundle.graphs[file].load() for file in others}
    return sizes_by_graph(sizes, models | ({_JOINED: texts.job.model} if texts else {}))


def _share(request: Request, job: FolderJob, nbytes: int) -> Request:
    """Return the request with the part of a size goal that falls to so many of the bytes."""
    most = request.goal.max_bytes
    return request.within(most and most * nbytes // job.bundle.nbytes)


class _Whole:
    """The graphs that generate together."""

    def __init__(
        self,
        job: FolderJob,
        routes: Sequence[Route],
        texts: Texts,
        request: Request,
        files: Sequence[str],
    ) -> None:
        self._job, self._routes, self._texts, self._files = job, routes, texts, files
        self._request = replace(request, settings=replace(request.settings, decodes=True))
        self._bar: Bar = request.bar(request.settings.bits)
        self._found: tuple[Outcome | None, SearchReport | None] = None, None
        self._warnings: list[str] = []

    def generate(self, data: DataLike | None, eval_data: DataLike | None) -> Data | None:
        """Return the texts to fit to, and leave those that judge in the joined model's job."""
        texts, joined = self._texts, self._texts.job
        joined.data = texts.prompts(data)
        fitted = divide(joined, texts.prompts(eval_data, "--eval-data"))
        if joined.data is not None:
            joined.data = texts.continued(joined.data) if self._request.verify else joined.data
            self._job.notes += joined.data.notes
            self._warnings += joined.data.warnings
        most = _MOST_TEXTS[self._request.settings.effort]
        if fitted is not None and len(fitted.feeds) > most:
            self._job.notes.append(f"Of those to calibrate on, --effort takes {most}.")
        return fitted and texts.continued(fitted, most)

    def recorded(self, fitted: Data | None) -> Mapping[str, Sequence[Feed]]:
        if fitted is None:
            return {}
        few = Samples(fitted.feeds).spread(_TEXTS_RECORDED).feeds
        return feeds_for_each(self._texts, self._routes, few)

    def follow_one_plan(self, fitted: Data | None) -> None:
        """Plan on the joined model, and carry that plan out in each file."""
        job, joined, most = self._job, self._texts.job, self._request.goal.max_bytes
        # Several files may each store a weight that the joined model has once.
        request = _share(self._request, job, joined.summary().bytes)
        route = self._routes[0]
        author = Author(route.generation, job.original(route.first), job.original(route.later))
        planner = Planner(joined, fitted, request, outlives_scratch=False, author=author)
        recorded = self.recorded(fitted) if request.settings.half else {}
        for _ in range(_TRIES_TO_FIT):
            self._found = outcome, _ = planner.search(request.goal)
            for file in self._files:
                job.convert(
                    file, functools.partial(self._follow, planner, file, recorded.get(file, ()))
                )
            size = sum(part.after.bytes for part in job.parts.values())
            if most is None or size <= most or outcome is None or not outcome.upgrades:
                break
            request = request.within(int(outcome.nbytes * most / size * _SPARE))
        self._bar, shared = planner.bar, planner.conversion.cache.shared
        self._warnings += [*planner.conversion.warnings, *(shared.warnings if shared else ())]
        job.notes += planner.conversion.notes

    def _follow(
        self, planner: Planner, file: str, feeds: Sequence[Feed], model: Path, output: Path
    ) -> Report:
        leader, (outcome, _) = planner.conversion, self._found
        is_encoder = file == self._routes[0].encoder
        with start(model, output, None) as job:
            samples = leader.samples and Samples(feeds)
            conversion = Conversion(
                job, leader.settings, samples, StatisticsCache(job.scratch), False
            )
            conversion.prepare()
            upgrades = outcome.upgrades if outcome else {}
            conversion.follow(planner.quantizer, upgrades, ENCODER * is_encoder)
            draft = job.draft(Skeleton.of(job.model))
            record = Verification(Status.UNCHECKED, unchecked=["It was judged with the whole."])
            if failure := self._request.verify and check_structure(job.source.skeleton, draft)[0]:
                record.status, record.failure = Status.FAILED, failure
            target = leader.settings.target
            report = job.report("quantize", target.name, draft, Verdict(record))
            conversion.enter(report, draft)
            advice = check_result(job, draft, target, report, decides=self._request.verify)
            return job.deliver(draft, report, advice or "Please report this model.").report

    def report(self, *, is_timed: bool) -> Report:
        """Verify each way in which a client may generate. The first that fails is reported."""
        job, request, (outcome, search) = self._job, self._request, self._found
        verdict = Verdict(
            Verification(Status.UNCHECKED, unchecked=["Verification was turned off."])
        )
        for route in self._routes if request.verify else ():
            own = self._texts.judge(route, job.result, self._bar)
            if route is self._routes[0] or own.record.failure:
                verdict = own
            if own.record.failure:
                break
        report = job.report(verdict.record)
        report.search = search
        report.warnings[:0] = [*self._warnings, *verdict.warnings]
        report.notes = list(dict.fromkeys([*verdict.notes, *report.notes]))
        if failure := missed(request.goal, outcome, report.after.bytes):
            verdict.record.status, verdict.record.failure = Status.FAILED, failure
        if self._texts.is_too_big:
            report.notes += [TOO_BIG_TO_TIME] * request.verify
        elif request.verify and is_timed and verdict.record.failure is None:
            self._texts.time(report, self._routes[0], job.result)
        return report
