"""The model on its way through the steps, each of which is taken or found in the cache."""

import pickle
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qwright.graph.boundary import Boundary, across
from qwright.graph.cache import Cache, Entry, key_of
from qwright.graph.digests import digest_of_bytes
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import Job
from qwright.pipeline.recipes.boundaries import Crossing, crossings, dump_boundary, load_boundary
from qwright.pipeline.recipes.reports import dump_report, load_report
from qwright.pipeline.recipes.snapshots import digest_of_model, freeze, thaw
from qwright.pipeline.recipes.steps import Step
from qwright.pipeline.result import Result
from qwright.pipeline.sampling import split
from qwright.report import NothingToDo, Report, StepRecord, VerificationError, progress
from qwright.runtime.data import Data
from qwright.runtime.holding_back import spread
from qwright.runtime.session import Feed
from qwright.verification.reference import EVIDENCE_SAMPLES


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
    eval_data: Data | None = None
    repairs: bool = False  # a step that calibrates tries its plan, and mends one under its floor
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
        samples = [
            feeds and [digest_of_bytes(pickle.dumps(feed)) for feed in feeds]
            for feeds in (self._samples(self.state) if step.calibrates else ())
        ]
        model = digest_of_model(before, cache.digests)
        options = {name: x for name, x in step.options.items() if name != "cluster"}  # same result
        key = key_of("step", model, samples, step.command, options, self._judging(step))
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
        repairs, task = self._judging(step)
        try:
            model, samples = state.model.model(), self._samples(state)
            verify, cache = verify or repairs, self.cache is not None
            return step.call(model, output, *samples, verify=verify, task=task, cache=cache)
        except VerificationError as error:
            raise VerificationError(f"In {step}: {error}", error.report) from error

    def _judging(self, step: Step) -> tuple[bool, str | None]:
        """Return whether a step repairs its plan, and its task if it cannot guess that itself.

        It gets a model in memory, with no config.json beside it.
        """
        if not step.calibrates:
            return False, None
        task = self.job.task
        if task is None and self.repairs and self.job.data is not None and self.job.config:
            fitted, _ = split(self.job.data, self.eval_data, self.job.signature)
            few = fitted.take(spread(len(fitted.feeds), EVIDENCE_SAMPLES))
            task = self.job.run_original(few, optimized=True).judge.task.name
        return self.repairs, task

    def _samples(self, state: State) -> tuple[Iterator[Feed] | None, Iterator[Feed] | None]:
        """Return the data and the eval data, in the types that the model now takes."""
        edges = crossings(state.boundaries)
        data, eval_data = (
            (across(feed, edges, inputs=True) for feed in given.feeds) if given else None
            for given in (self.job.data, self.eval_data)
        )
        return data, eval_data

    def _advance(
        self, step: Step, model: Skeleton, report: Report, boundaries: Sequence[Boundary]
    ) -> None:
        self.taken.append(Taken(step, self.state, report))
        self.state = State(model, [*self.state.boundaries, *boundaries])
