"""The steps that all verbs share for a folder: draft each file, and deliver all or nothing."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from qwright.graph.bundle import Bundle
from qwright.graph.load import ModelLike, open_model
from qwright.graph.placing import rename_sidecar, scratch_folder
from qwright.graph.publishing import output_folder, publish, require_replaceable
from qwright.graph.save import Draft
from qwright.pipeline.folders.layouts import Layout
from qwright.pipeline.folders.reports import whole_report
from qwright.pipeline.folders.result import FolderResult
from qwright.pipeline.job import OutputLike
from qwright.pipeline.summary import summarize
from qwright.report import NothingToDo, Report, Status, Verification, VerificationError, progress


@dataclass
class FolderJob:
    bundle: Bundle
    layout: Layout
    destination: Path | None
    scratch: Path
    name: str | None  # of the destination, as it was typed
    parts: dict[str, Report] = field(default_factory=dict)  # by the original's file
    notes: list[str] = field(default_factory=list)

    @property
    def draft(self) -> Path:
        return self.scratch / "folder"

    def original(self, file: str) -> Path:
        return self.bundle.root / file

    def result(self, file: str) -> Path:
        return self.draft / self.layout.graph(self.bundle, file)

    def convert(self, file: str, verb: Callable[[Path, Path], Report]) -> None:
        """Draft one graph with a verb. One in which that finds nothing to do stays as it is."""
        progress(f"Working on {file}")
        try:
            self.enter(file, verb(self.original(file), self.result(file)))
        except NothingToDo as error:
            if len(self.bundle.graphs) == 1:
                raise
            self._copy(file, str(error))
        except VerificationError as error:
            self.parts[file] = error.report
            raise VerificationError(f"In {file}: {error}", self.report()) from error

    def enter(self, file: str, report: Report) -> None:
        """Take note of a graph that is drafted, and name its sidecar as its client expects."""
        rename_sidecar(self.result(file), self.layout.sidecar(self.bundle, file))
        self.parts[file] = report

    def report(self, verification: Verification | None = None) -> Report:
        """Without a `verification` of the whole, that of each part counts."""
        parts = {file: self.parts[file] for file in self.bundle.graphs if file in self.parts}
        names = {file: (file, self.layout.graph(self.bundle, file)) for file in parts}
        report = whole_report(parts, names, verification)
        report.before.path = self.bundle.name
        report.notes += [*self.bundle.notes, *self.notes]
        return report

    def deliver(self, report: Report, way_out: str = "") -> FolderResult:
        if (failure := report.verification.failure) is not None:
            raise VerificationError(f"Nothing was written: {failure}. {way_out}", report)
        self.layout.update_configs(self.bundle, self.draft, self.destination)
        graphs = [self.layout.graph(self.bundle, file) for file in self.bundle.graphs]
        if self.destination is None:
            home = tempfile.TemporaryDirectory(prefix="qwright-")
            folder = Path(shutil.move(self.draft, home.name))
            return FolderResult(report, folder, graphs, home)
        progress(f"Writing {self.destination}")
        publish(self.draft, self.destination, keeps_earlier=self.layout.name is not None)
        report.after.path = self.name
        return FolderResult(report, self.destination, graphs)

    def _copy(self, file: str, why: str) -> None:
        source, path = open_model(self.original(file)), self.result(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Draft(source.skeleton, path, external=bool(source.sidecars))
        draft.written()
        summary = functools.partial(summarize, source.skeleton, None, draft.size)
        unchanged = Verification(Status.VERIFIED)
        self.enter(file, Report("", None, summary(), summary(), unchanged))
        self.notes.append(f"{file} is unchanged. {why}")

    def require_a_change(self) -> None:
        if not any(part.command for part in self.parts.values()):
            raise NothingToDo(self.notes[-1].replace(" is unchanged.", ":", 1))


@contextlib.contextmanager
def start_folder(model: ModelLike, output: OutputLike, layout: Layout) -> Iterator[FolderJob]:
    destination = None if output is None else output_folder(output)
    with scratch_folder(destination) as scratch:
        progress("Loading the model")
        bundle, name = Bundle.open(model), None if output is None else os.fspath(output)
        job = FolderJob(bundle, layout, destination, scratch, name)
        job.draft.mkdir()
        job.notes += layout.copy_others(bundle, job.draft)
        if destination is not None:
            layout.update_configs(bundle, job.draft, destination)
            graphs = [Path(layout.graph(bundle, file)) for file in bundle.graphs]
            sidecars = map(
                Path.with_name, graphs, (layout.sidecar(bundle, x) for x in bundle.graphs)
            )
            files = [*(path.as_posix() for path in (*graphs, *sidecars)), *bundle.others]
            require_replaceable(destination, files, job.draft)
        yield job
