"""The last steps for a target with a back end of its own: `--verify-on` and `--precompile`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import onnx
import onnx_ir as ir

from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import Job
from qwright.pipeline.summary import summarize
from qwright.report import (
    InputError,
    Report,
    Status,
    VerificationError,
    listed,
    progress,
    unknown_name,
)
from qwright.runtime.backends import BACKENDS, Backend, BackendSession
from qwright.runtime.emulation import TRUE_HALVES_NOTE
from qwright.runtime.session import RunError
from qwright.runtime.socs import soc_number
from qwright.targets import Target
from qwright.verification.bar import Bar
from qwright.verification.on_backend import fallback_warnings, took_nothing
from qwright.verification.verify import Verdict, Verifier

_PLACES = ("cpu", "target")
_PRECOMPILING = ("qnn",)  # the back ends that have a context binary
_ON_THE_CPU = "cpu"  # the target whose back end is the one that always verifies


@dataclass(frozen=True)
class Deployment:
    backend: Backend | None = None  # None where the CPU does all
    verifies: bool = False
    precompiles: bool = False

    @staticmethod
    def of(
        target: Target,
        verify_on: str,
        *,
        verify: bool = True,
        precompile: bool = False,
        soc: str | int | None = None,
    ) -> "Deployment":
        """Starts the back end, so that a missing one shows before any work."""
        if verify_on not in _PLACES:
            raise unknown_name("place to verify on", verify_on, _PLACES)
        verifies = verify_on == "target"
        if verifies and not verify:
            raise InputError("--verify-on target needs verification on. Leave out --no-verify.")
        if verifies and target.name not in (*BACKENDS, _ON_THE_CPU):
            raise InputError(
                f"The {target.name} target has no back end to verify on."
                f" Give --target one of: {listed((_ON_THE_CPU, *BACKENDS))}."
            )
        if (precompile or soc is not None) and target.name not in _PRECOMPILING:
            raise InputError(f"--precompile and --soc need --target {listed(_PRECOMPILING)}.")
        if precompile and soc is None:
            raise InputError("--precompile needs the chip to compile for, as in --soc SM8650.")
        if soc is not None and not (precompile or verifies):
            raise InputError("--soc does nothing alone. Add --precompile or --verify-on target.")
        if not (verifies or precompile) or target.name not in BACKENDS:
            return Deployment()
        backend = BACKENDS[target.name](None if soc is None else soc_number(soc))
        return Deployment(backend, verifies, precompile)

    @property
    def is_timed(self) -> bool:
        """The CPU's latency would be taken for the back end's."""
        return self.backend is None

    def finish(self, job: Job, draft: Draft, report: Report, bar: Bar | None = None) -> Draft:
        """Take a result that passed on the CPU to the back end. Returns what is to be written."""
        backend = self.backend
        if backend is None or report.verification.failure is not None:
            return draft
        progress(f"Compiling for {backend.description}")
        try:
            compiled = _context_path(job) if self.precompiles else None
            session = BackendSession(draft.written(), backend, compile_to=compiled)
            placement = session.placement()
            if failure := took_nothing(placement):
                _reject(report, backend, failure)
            report.warnings += fallback_warnings(placement)
            if compiled is not None:
                del session  # one model in memory at a time
                draft = _adopt(job, draft, compiled)
                session = BackendSession(draft.written(), backend)  # it must load back
                report.precompiled = placement
                report.after = summarize(draft.skeleton, None, draft.size)
            if self.verifies:
                reference = job.step_by_step.reference(optimized=True)
                verifier = Verifier(job.source.skeleton, reference, job.scratch, bar or Bar())
                verdict = verifier.verify_on(backend, session, draft, report.verification)
                verdict.record.backend = placement
                _enter(verdict, report)
        except RunError as error:
            _reject(report, backend, f"the result does not run on {backend.description}: {error}")
        if failure := report.verification.failure:
            _reject(report, backend, failure)
        return draft


def _context_path(job: Job) -> Path:
    return Path(tempfile.mkdtemp(dir=job.scratch), "context.onnx")


def _adopt(job: Job, draft: Draft, compiled: Path) -> Draft:
    """The binary is inside the model, so that one rename delivers both."""
    job.model = ir.from_proto(onnx.load(compiled))
    path = Path(tempfile.mkdtemp(dir=job.scratch), draft.path.name)
    return Draft(Skeleton.of(job.model), path, external=False, boundaries=draft.boundaries)


def _enter(verdict: Verdict, report: Report) -> None:
    report.verification = verdict.record
    report.warnings += verdict.warnings
    # The figures are no longer those of emulated halves.
    report.notes = verdict.notes + [note for note in report.notes if note != TRUE_HALVES_NOTE]


def _reject(report: Report, backend: Backend, why: str) -> NoReturn:
    report.verification.status, report.verification.failure = Status.FAILED, why
    raise VerificationError(
        f"Nothing was written: {why}. Write it without --verify-on and --precompile, and"
        f" `qwright check --target {backend.name}` says what to mend.",
        report,
    )
