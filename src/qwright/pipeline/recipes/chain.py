"""The model on its way through the steps, each of which is taken or found in the cache."""

import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qwright.graph.boundary import Boundary, across
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import Job
from qwright.pipeline.recipes.boundaries import Crossing, crossings, dump_boundary, load_boundary
from qwright.pipeline.recipes.cache import Cache, Entry, key_of
from qwright.pipeline.recipes.digests import digest_of_bytes
from qwright.pipeline.recipes.reports import dump_report, load_report
from qwright.pipeline.recipes.snapshots import digest_of_model, freeze, thaw
from qwright.pipeline.recipes.steps import Step
from qwright.pipeline.result import Result
from qwright.report import NothingToDo, Report, StepRecord, VerificationError, progress
from qwright.runtime.session import Feed


@dataclass(frozen=True)
class State:
    model: Skeleton
    boundaries: Sequence[Boundary] = ()  # of all steps so far


@dataclass(frozen=True)
class Taken:
    step: Step
    before: State
    report: Report


@dataclass
class Chain:
    job: Job  # which has the original, and the samples for it
    cache: Cache | None
    state: State
    warnings: list[str]
    taken: list[Taken] = field(default_factory=list)
    records: list[StepRecord] = field(default_factory=list)  # of skipped steps too

    @property
    def crossings(self) -> list[Crossing]:
        return crossings(self.state.boundaries)

    def take(self, step: Step) -> None:
        progress(f"Taking {step}")
        self.records.append(record := StepRecord(step.command))
        try:
            if self.cache is None:
                result = self._call(step, self.state)
                self._advance(step, Skeleton.of(result.model), result.report, result._boundaries)
            else:
                record.cached = self._take_through(self.cache, step)
        except NothingToDo as error:
            if not step.optional:
                raise
            record.skipped = True
            self.warnings.append(f"The optional {step} did nothing. {error}")

    def verify_each(self) -> None:
        """Raises for the first step that fails its own command's check."""
        for taken in self.taken:
            self._call(taken.step, taken.before, verify=True)

    def _take_through(self, cache: Cache, step: Step) -> bool:
        """Returns whether the cache had it. Either way the model comes from the same files."""
        before, scratch = self.state.model, self.job.scratch
        feeds = self._feeds(self.state) if step.calibrates else None
        samples = feeds and [digest_of_bytes(pickle.dumps(feed)) for feed in feeds]
        model = digest_of_model(before, cache.digests)
        options = {name: x for name, x in step.options.items() if name != "cluster"}  # same result
        key = key_of("step", model, samples, step.command, options)
        entry = found = cache.fetch(key, scratch)
        if entry is None:
            result = self._call(step, self.state)
            places, files = freeze(Skeleton.of(result.model), before, scratch)
            boundaries = list(map(dump_boundary, result._boundaries))
            entry = Entry([places, dump_report(result.report), boundaries], files)
            cache.store(key, entry)
        places, report, boundaries = entry.record
        after = thaw(places, entry.files, before)
        self._advance(step, after, load_report(report), list(map(load_boundary, boundaries)))
        return found is not None

    def _call(self, step: Step, state: State, *, verify: bool = False) -> Result:
        # With an output, quantize puts each new weight on the disk as it makes it.
        folder = tempfile.mkdtemp(dir=self.job.scratch)
        output = Path(folder, "model.onnx") if step.calibrates else None
        try:
            return step.call(state.model.model(), output, self._feeds(state), verify=verify)
        except VerificationError as error:
            raise VerificationError(f"In {step}: {error}", error.report) from error

    def _feeds(self, state: State) -> Iterator[Feed] | None:
        if self.job.data is None:
            return None
        edges = crossings(state.boundaries)
        return (across(feed, edges, inputs=True) for feed in self.job.data.feeds)

    def _advance(
        self, step: Step, model: Skeleton, report: Report, boundaries: Sequence[Boundary]
    ) -> None:
        self.taken.append(Taken(step, self.state, report))
        self.state = State(model, [*self.state.boundaries, *boundaries])
