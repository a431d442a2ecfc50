"""The steps that all verbs share: open, keep the evidence, and deliver only what passed."""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qwright.graph import hub
from qwright.graph.boundary import Boundary
from qwright.graph.load import ModelLike, Source, open_model
from qwright.graph.overwriting import paths_among, require_spared
from qwright.graph.placing import output_path, scratch_folder, sidecar_of
from qwright.graph.randomness import has_latent_noise
from qwright.graph.save import Draft, check_destination
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.result import Result
from qwright.pipeline.summary import summarize, summary_of
from qwright.report import (
    Fidelity,
    InputError,
    ModelSummary,
    Report,
    Status,
    Verification,
    VerificationError,
    progress,
)
from qwright.runtime.chunking import read_recordings
from qwright.runtime.data import Data, DataLike, DataOptions, read_data, repeatable
from qwright.runtime.generate import Generator
from qwright.runtime.heap import trim_heap
from qwright.runtime.holding_back import spread
from qwright.runtime.in_parts import InParts
from qwright.runtime.readers.options import read_config
from qwright.runtime.readers.pooling import read_pooling
from qwright.runtime.readers.spool import Spool
from qwright.runtime.saturation import with_unsigned_weights
from qwright.runtime.session import Feed, RunError, Session
from qwright.runtime.signature import Signature
from qwright.runtime.unrolling import unrolled
from qwright.shapes import annotate, fix_dims, with_opset
from qwright.verification.bar import Bar
from qwright.verification.judge import Judge
from qwright.verification.layers import layer_errors
from qwright.verification.reference import Reference
from qwright.verification.room import declared_output_bytes, require_room
from qwright.verification.structure import check_structure
from qwright.verification.tasks import Evidence, Task, choose_task, task_named
from qwright.verification.verify import Verdict, Verifier
from qwright.verification.workload import Workload

SILENCED_NOTE = "The model draws noise. Both versions were compared with that held at its mean."
LOADED_UP_TO = 1 << 30  # bytes
_STEPS = 256  # of all recordings together
OutputLike = str | os.PathLike[str] | None


@dataclass
class Job:
    source: Source
    model: ir.Model  # the copy that a verb edits
    destination: Path | None
    scratch: Path
    data: Data | None
    dim: Mapping[str, int]
    opset: int | None
    task: str | None = None  # which the user named
    calibration: Reference | None = None  # on the samples that are fitted to. `data` only judges.
    inputs: list[Path] = field(default_factory=list)  # which no output may replace
    home: Path | hub.HubFile | None = None  # where its tokenizer and its configs may lie
    workload: Workload | None = None  # the sample to time, if the user gave its sizes
    for_npu: bool = False  # whose sums never saturate, whatever this CPU's do
    _references: dict[bool, Reference] = field(default_factory=dict)
    _signature: Signature | None = None

    @property
    def signature(self) -> Signature:
        if self._signature is None:
            self._signature = Signature.of(self.load())
        return self._signature

    @functools.cached_property
    def config(self) -> Mapping[str, Any]:
        return {**read_config(self.home), **read_pooling(self.home)}

    @functools.cached_property
    def is_big(self) -> bool:
        """Whether a lossy change must do without ever loading the whole original."""
        return self.summary().bytes > LOADED_UP_TO

    def load(self) -> ir.Model:
        """Another copy of the model as it was before any edit."""
        return _load(self.source, self.dim, self.opset)

    def read(
        self, data: DataLike | None, options: DataOptions | None, name: str = Data.name
    ) -> Data | None:
        """Fit the samples to the inputs of the model, which no verb has edited yet."""
        options = replace(options or DataOptions(), beside=self.home)
        self.inputs += paths_among(data, options.tokenizer, options.preprocessor)
        if self.destination is not None:
            require_spared(self.inputs, self.destination, sidecar_of(self.destination))
        if data is None:
            return None
        self._signature = signature = self._signature or Signature.of(self.model)
        given = repeatable(data) if len(signature.inputs) > 1 else data  # a state is one more
        assert given is not None
        found = read_recordings(given, self.model, options, signature)
        return replace(found or read_data(given, self.model, options, signature), name=name)

    def in_steps(self, data: Data | None, most: int = _STEPS) -> Data | None:
        """Return some steps of the recordings, each with the state that the original has then."""
        if data is None or (stream := data.stream) is None:
            return data
        progress("Running the original")
        run, each = Session(self.original, optimized=True).run, -(-most // len(data.feeds))

        def steps() -> Iterator[Feed]:
            for recording in data.feeds:
                chosen = set(spread(len(next(iter(recording.values()))), each))
                yield from (x for n, x in enumerate(stream.steps(run, recording)) if n in chosen)

        try:
            return replace(data, feeds=Spool(steps()), numbers=(), stream=None)
        except RunError as error:
            raise InputError(
                f"The original model fails on a chunk of {data.name}: {error}."
                " Give arrays of the chunks that it expects."
            ) from error

    @functools.cached_property
    def step_by_step(self) -> "Job":
        """This job for work that runs the model itself, and not through whole recordings."""
        if self.data is None or self.data.stream is None:
            return self
        return replace(self, data=self.in_steps(self.data), calibration=None, _references={})

    def choose_task(self, evidence: Evidence) -> Task:
        """Where there are samples to fit to, those that judge have no say in this either."""
        if self.calibration is not None and self.calibration.feeds:
            return self.calibration.judge.task
        return choose_task(replace(evidence, config=self.config), self.task)

    def run_original(
        self, data: Data | None, *, optimized: bool, model: ir.Model | None = None
    ) -> Reference:
        model, file = model or self.load(), self.original
        is_silenced, signature = optimized and has_latent_noise(model), self.signature
        judge = Judge(silences_noise=is_silenced, stream=data.stream if data else None)
        if not judge.runs_as_is:
            file = self.draft(judge.runnable(self.source.skeleton)).written()
        if judge.stream is not None:
            signature = Signature.of(model := unrolled(Skeleton.of(model), judge.stream).model())
        choose = self.choose_task if optimized else None
        is_cut = optimized and self.is_big and judge.runs_as_is
        parts = InParts(self.load(), self.scratch) if is_cut else None
        found = Reference(
            file,
            model,
            signature,
            data,
            self.scratch,
            choose,
            is_silenced=is_silenced,
            in_parts=parts,
        )
        if not found.loads:
            annotate(self.load())  # raises if the fault is the model's, not this machine's
        return found

    def from_here(self) -> "Job":
        """A job whose original is the model as it is now."""
        source = Source(Skeleton.of(self.model), sidecars=self.source.sidecars)
        scratch = Path(tempfile.mkdtemp(dir=self.scratch))
        return Job(source, self.model, self.destination, scratch, self.data, {}, None, self.task)

    @property
    def converts_opset(self) -> bool:
        stated = {entry.domain: entry.version for entry in self.source.skeleton.proto.opset_import}
        return self.opset not in (None, stated.get(""))

    def draft(self, skeleton: Skeleton, boundaries: Sequence[Boundary] = ()) -> Draft:
        name = self.destination.name if self.destination else "model.onnx"
        path = Path(tempfile.mkdtemp(dir=self.scratch), name)
        return Draft(skeleton, path, external=bool(self.source.sidecars), boundaries=boundaries)

    @functools.cached_property
    def original(self) -> Path:
        """A file that ONNX Runtime can load the original from."""
        return self.source.file or self.draft(self.source.skeleton).written()

    def require_room(self, nbytes: int, *, verify: bool = True) -> None:
        """Refuse work whose result of `nbytes` would not fit beside what verification keeps."""
        outputs = 0
        if verify and not self._references:  # one that has run has taken its room already
            outputs = declared_output_bytes(self.model, self._likely_feeds())
        require_room(self.scratch, result=nbytes, outputs=outputs)

    def _likely_feeds(self) -> Iterable[Feed]:
        if self.data is not None:
            return self.data.feeds
        samples = Generator(self.model, self.signature).samples(stress=False)
        return (feed for candidates in samples for feed in itertools.islice(candidates, 1))

    def reference(self, *, optimized: bool, inputs_for: ir.Model | None = None) -> Reference:
        """Ask before the work starts: inputs that do not fit are found here."""
        if optimized not in self._references:
            if self._signature is None and inputs_for is not None:
                self._signature = Signature.of(inputs_for)
            found = self.run_original(self.data, optimized=optimized, model=inputs_for)
            self._references[optimized] = found
        return self._references[optimized]

    @property
    def first_reference(self) -> Reference | None:
        return next(iter(self._references.values()), None)

    @property
    def latest_reference(self) -> Reference | None:
        return next(reversed(self._references.values()), None)

    def verify(self, draft: Draft, promise: Fidelity, bar: Bar | None = None) -> Verdict:
        if self.converts_opset and promise is Fidelity.EXACT:  # another opset has other kernels
            promise = Fidelity.ROUNDING
        reference = self.reference(optimized=promise is Fidelity.LOSSY)
        judge = reference.judge
        if judge.stream is not None and promise is not Fidelity.LOSSY:
            return self.step_by_step.verify(draft, promise, bar)  # where the state is an output too
        original = judge.runnable(self.source.skeleton) if judge.stream else self.source.skeleton
        trim_heap()  # memory peaks as the result loads
        verifier = Verifier(original, reference, self.scratch, bar or Bar())
        verdict = verifier.verify(self.runnable(draft, judge), promise)
        verdict.notes += [SILENCED_NOTE] * judge.silences_noise
        if judge.stream is not None and (
            failure := check_structure(self.source.skeleton, draft)[0]
        ):
            verdict.record.status, verdict.record.failure = Status.FAILED, failure
        return verdict

    def runnable(self, draft: Draft, judge: Judge) -> Draft:
        if judge.runs_as_is and not self.for_npu:
            return draft
        return self.draft(self.as_judged(draft.skeleton, judge), draft.boundaries)

    def as_judged(self, model: Skeleton, judge: Judge) -> Skeleton:
        return judge.runnable(with_unsigned_weights(model) if self.for_npu else model)

    def summary(self) -> ModelSummary:
        source = self.source
        if source.file is not None:
            return summary_of(source)
        return summarize(source.skeleton, source.name, self.draft(source.skeleton).size)

    def report(
        self, command: str, target: str | None, draft: Draft, verdict: Verdict | None
    ) -> Report:
        skipped = Verification(Status.UNCHECKED, unchecked=["Verification was turned off."])
        verdict = verdict or Verdict(skipped)
        return Report(
            command,
            target,
            self.summary(),
            summarize(draft.skeleton, None, draft.size),
            verdict.record,
            warnings=(self.data.warnings if self.data else []) + verdict.warnings,
            notes=(self.data.notes if self.data else []) + verdict.notes,
        )

    def add_layers(self, report: Report, result: Skeleton) -> None:
        reference = self.step_by_step.reference(optimized=True)
        try:
            original, result = map(reference.judge.runnable, (self.source.skeleton, result))
            report.layers = layer_errors(
                original, result, reference.feeds, self.scratch, reference.judge
            )
        except RunError as error:
            report.warnings.append(f"The layers could not be compared: {error}.")
        else:
            report.notes += ["The layers were compared on the CPU."] * bool(
                report.verification.backend
            )

    def deliver(self, draft: Draft, report: Report, way_out: str = "") -> Result:
        if (failure := report.verification.failure) is not None:
            raise VerificationError(f"Nothing was written: {failure}. {way_out}", report)
        if self.destination is None:
            return Result(self.model, report, self.source, draft.boundaries, self.inputs)
        progress(f"Writing {self.destination}")
        draft.commit(self.destination)
        report.after.path = str(self.destination)
        return Result(None, report, self.destination, draft.boundaries, self.inputs)


@contextlib.contextmanager
def start(
    model: ModelLike,
    output: OutputLike,
    data: DataLike | None,
    dim: Mapping[str, int] | None = None,
    opset: int | None = None,
    *,
    options: DataOptions | None = None,
    task: str | None = None,
) -> Iterator[Job]:
    if task is not None:
        task_named(task)
    progress("Loading the model")
    source = open_model(model)  # first: a mistyped folder is no fault of the output's name
    destination = None if output is None else output_path(output)
    with scratch_folder(destination) as scratch:
        if destination is not None:
            check_destination(destination, source)
        loaded = _load(source, dim or {}, opset)
        job = Job(
            source, loaded, destination, scratch, None, dim or {}, opset, task, home=_home(source)
        )
        job.data = job.read(data, options)
        yield job


def _home(source: Source) -> Path | hub.HubFile | None:
    """Return where the model came from, since its tokenizer and its configs may lie there too."""
    is_remote = source.name is not None and source.name.startswith(hub.PREFIX)
    return hub.HubFile.named(str(source.name)) if is_remote else source.file and source.file.parent


def _load(source: Source, dim: Mapping[str, int], opset: int | None) -> ir.Model:
    model = source.load()
    if opset is not None:
        model = with_opset(model, opset)
    fix_dims(model, dim)
    return model
