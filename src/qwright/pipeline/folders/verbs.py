"""`optimize`, `check` and `compare` on a folder, and any verb on its graphs one by one."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from qwright.graph.bundle import Bundle, stem_of
from qwright.graph.load import ModelLike
from qwright.graph.placing import scratch_folder
from qwright.pipeline.folders.generative import Route, recorded_feeds, routes_of
from qwright.pipeline.folders.job import FolderJob, start_folder
from qwright.pipeline.folders.layouts import Layout
from qwright.pipeline.folders.reports import whole_report
from qwright.pipeline.folders.texts import Texts
from qwright.pipeline.job import OutputLike
from qwright.pipeline.latency_sizes import Sizes, sizes_by_file, sizes_by_graph
from qwright.pipeline.result import Result
from qwright.pipeline.summary import summary_of
from qwright.pipeline.workload import set_sizes
from qwright.report import InputError, Report, Status, Verification, listed
from qwright.runtime.data import DataLike, DataOptions, repeatable
from qwright.runtime.session import Feed

_TEXTS_RECORDED = 4
_APART = "qwright does not know how {} work with the rest, so each was taken by itself."


class Verb(Protocol):
    """A verb with its options, for one graph."""

    def __call__(
        self, model: Path, output: Path, *, dim: Mapping[str, int], data: Any, latency_at: Sizes
    ) -> Result: ...


def convert_each(
    job: FolderJob,
    files: Sequence[str],
    verb: Callable[[str, bool], Callable[[Path, Path], Report]],
    *,
    has_data: bool,
) -> None:
    """Draft graphs whose relation is unknown. `verb` is told the file, and whether to use the data.

    Data seldom suits all of them. One that it does not suit goes without.
    """
    misfits: list[InputError] = []
    for file in files:
        try:
            job.convert(file, verb(file, has_data))
        except InputError as error:
            if not has_data or len(job.bundle.graphs) == 1:
                raise
            misfits.append(error)
            if len(misfits) == len(job.bundle.graphs):
                raise misfits[0] from None
            job.convert(file, verb(file, False))
            job.notes.append(f"{file} went without the data. {error}")
    if files and len(job.bundle.graphs) > 1:
        job.notes.append(_APART.format(listed(files)))


def feeds_for_each(
    texts: Texts, routes: Sequence[Route], feeds: Iterable[Feed]
) -> Mapping[str, Sequence[Feed]]:
    """Return what each graph is fed while the original writes these texts."""
    return recorded_feeds(routes, texts.load_original, [(x, texts.prompt_length(x)) for x in feeds])


def rewrite_folder(
    model: ModelLike,
    output: OutputLike,
    layout: Layout,
    verb: Verb,
    dim: Mapping[str, int] | None,
    data: DataLike | None,
    options: DataOptions,
    latency_at: Sizes,
) -> Result:
    """Apply a verb that keeps each graph's results, and so needs no plan for the whole."""
    with start_folder(model, output, layout) as job:
        routes, data = routes_of(job.bundle), repeatable(data)
        sizes = sizes_by_file(latency_at, job.bundle)
        recorded: Mapping[str, Sequence[Feed]] = {}
        if routes and data is not None:
            texts = Texts.of(job.bundle, routes[0], job.scratch, options, None)
            prompts = texts.prompts(data)
            assert prompts is not None
            recorded = feeds_for_each(
                texts, routes, texts.continued(prompts, _TEXTS_RECORDED).feeds
            )

        def for_file(file: str, has_data: bool) -> Callable[[Path, Path], Report]:
            own = recorded.get(file, data if has_data else None)
            fixed = job.bundle.dims_of(file, dim)
            return lambda a, b: verb(a, b, dim=fixed, data=own, latency_at=sizes[file]).report

        related = list(dict.fromkeys(file for route in routes for file in route.files))
        for file in related:
            job.convert(file, for_file(file, False))
        others = [file for file in job.bundle.graphs if file not in related]
        convert_each(job, others, for_file, has_data=data is not None)
        job.require_a_change()
        return job.deliver(job.report())


def check_folder(
    model: ModelLike, check: Callable[..., Report], dim: Mapping[str, int] | None
) -> Report:
    bundle = Bundle.open(model)
    parts = {x: check(bundle.root / x, dim=bundle.dims_of(x, dim)) for x in bundle.graphs}
    report = whole_report(parts, {file: (file, None) for file in parts})
    report.before.path = bundle.name
    report.notes += bundle.notes
    return report


def compare_folders(
    a: ModelLike,
    b: ModelLike,
    compare: Callable[..., Report],
    data: DataLike | None,
    options: DataOptions,
    task: str | None,
    latency_at: Sizes,
    *,
    as_whole: bool,
) -> Report:
    """Models that generate are compared `as_whole`, and others graph by graph."""
    first, second = Bundle.open(a), Bundle.open(b)
    routes = [routes_of(bundle) for bundle in (first, second)] if as_whole else [[]]
    if all(routes):
        report = _compare_generations(
            first, second, routes[0][0], routes[1][0], data, options, task, latency_at
        )
    else:
        pairs, data = _counterparts(first, second), repeatable(data)
        parts, notes = {}, [_APART.format(listed(pairs))] * (len(pairs) > 1)
        sizes = sizes_by_file(latency_at, first)
        for file, other in pairs.items():
            files = first.root / file, second.root / other
            both = functools.partial(compare, *files, latency_at=sizes[file])
            try:
                parts[file] = both(data=data)
            except InputError as error:
                if data is None or len(notes) == len(pairs) or len(pairs) == 1:
                    raise
                parts[file] = both(data=None)
                notes.append(f"{file} went without the data. {error}")
        report = whole_report(parts, {file: (file, other) for file, other in pairs.items()})
        report.notes += notes
    report.before.path, report.after.path = first.name, second.name
    return report


def _counterparts(first: Bundle, second: Bundle) -> dict[str, str]:
    if len(first.graphs) == len(second.graphs) == 1:
        return dict(zip(first.graphs, second.graphs, strict=True))
    others = {stem_of(file): file for file in second.graphs}
    if missing := [file for file in first.graphs if stem_of(file) not in others]:
        raise InputError(
            f"{second.name} has nothing for {listed(missing)}: it holds {listed(second.graphs)}."
            " Compare two versions of one model."
        )
    return {file: others[stem_of(file)] for file in first.graphs}


def _compare_generations(
    first: Bundle,
    second: Bundle,
    original: Route,
    other: Route,
    data: DataLike | None,
    options: DataOptions,
    task: str | None,
    latency_at: Sizes,
) -> Report:
    if (original.encoder is None) != (other.encoder is None):
        raise InputError(
            "Only one of the models has an encoder. Compare two versions of one model."
        )
    with scratch_folder(None) as scratch:
        texts = Texts.of(first, original, scratch, options, task)
        sizes_by_graph(latency_at, {"": texts.job.model})
        prompts = texts.prompts(data)
        texts.job.data = prompts and texts.continued(prompts)
        set_sizes(texts.job, latency_at, is_timed=True)
        verdict = texts.judge(other, second.root.joinpath, None)
        files = {stem_of(file): file for file in second.graphs}
        pairs = {x: files[stem_of(x)] for x in first.graphs if stem_of(x) in files}
        apart = Verification(
            Status.UNCHECKED, unchecked=["It was compared as a part of the whole."]
        )
        parts = {
            x: Report(
                "compare", None, summary_of(first.graphs[x]), summary_of(second.graphs[y]), apart
            )
            for x, y in (pairs or {original.first: other.first}).items()
        }
        names = {file: (file, pairs.get(file, other.first)) for file in parts}
        report = whole_report(parts, names, verdict.record)
        report.before.bytes, report.after.bytes = first.nbytes, second.nbytes
        report.notes += prompts.notes if prompts else []
        texts.time(report, other, second.root.joinpath)
        return report
