"""Hold a result to the promise of the changes that made it."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwright.graph.boundary import across
from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.report import Fidelity, OutputError, Status, Verification, counted, progress
from qwright.report.wording import UNSETTLED
from qwright.runtime.backends import Backend
from qwright.runtime.emulation import (
    TRUE_HALVES_NOTE,
    narrows,
    rounding_twin,
    uses_bfloat16,
    uses_float16,
)
from qwright.runtime.session import Feed, RunError, Session
from qwright.runtime.taps import scratch_session
from qwright.verification.bar import Bar, Requirement
from qwright.verification.judge import Measurement
from qwright.verification.measures import Meter, has_non_finite
from qwright.verification.on_backend import measure_on
from qwright.verification.reference import Reference
from qwright.verification.rewritten import judge_rewritten
from qwright.verification.structure import check_structure

OVERFLOWS = "overflows to NaN or infinity"
_FAULTY_KERNEL = 10  # times the noise
_FLOAT16_NOTE = (
    "ONNX Runtime computes float16 in float32 and rounds only between some nodes, so an exact"
    " change may move a rounding. The result was held to the floor for rounding."
)


class _Failure(Exception):
    pass


@dataclass
class Verdict:
    record: Verification
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Verifier:
    """`reference` runs as written for exact and rounding changes, and optimized for lossy ones."""

    original: Skeleton
    reference: Reference
    scratch: Path
    bar: Bar = field(default_factory=Bar)

    def verify(self, draft: Draft, promise: Fidelity) -> Verdict:
        progress("Verifying the result")
        reference = self.reference
        verdict = Verdict(reference.record_of(Measurement(), Status.UNCHECKED))
        try:
            failure, note = check_structure(self.original, draft)
            verdict.notes += filter(None, [note])
            if failure:
                raise _Failure(failure)
            measured = Measurement()
            if (
                reference.loads
                and promise is Fidelity.LOSSY
                and narrows(self.original, draft.skeleton)
            ):
                measured = self._measure_in_true_halves(verdict, draft)
            elif reference.loads:
                measured = self._measure(draft, optimized=reference.optimized)
            complete = Status.MEASURED if promise is Fidelity.LOSSY else Status.VERIFIED
            verdict.record = reference.record_of(measured, complete)
            differs = not all(error.identical for error in verdict.record.outputs)
            if promise is Fidelity.EXACT and differs and uses_float16(self.original):
                promise = Fidelity.ROUNDING
                verdict.notes.append(_FLOAT16_NOTE)
            if promise is Fidelity.LOSSY:
                self._judge_lossy(verdict, measured)
            elif promise is Fidelity.ROUNDING:
                self._judge_rounding(verdict, measured.meters, draft)
            elif changed := next((e for e in verdict.record.outputs if not e.identical), None):
                raise _Failure(f"an exact change altered {_describe(changed)}")
            if reference.loads and not reference.optimized:
                self._judge_as_deployed(verdict, draft)
        except RunError as error:
            verdict.record.failure = f"ONNX Runtime runs the original, but not the result: {error}"
        except _Failure as error:
            verdict.record.failure = str(error)
        verdict.record.promise = promise
        if verdict.record.failure:
            verdict.record.status = Status.FAILED
        return verdict

    def verify_on(
        self, backend: Backend, session: Session, draft: Draft, on_cpu: Verification
    ) -> Verdict:
        """A back end has arithmetic of its own, so there every change is judged as a lossy one."""
        run = functools.partial(_run_across, session, draft)
        measured, record, notes = measure_on(backend, run, self.reference)
        record.promise, record.on_cpu = on_cpu.promise, on_cpu
        verdict = Verdict(record, notes=notes)
        try:
            self._judge_lossy(verdict, measured)
        except _Failure as error:
            record.status, record.failure = Status.FAILED, f"on {backend.description}, {error}"
        verdict.warnings = [f"{backend.description}: {text}" for text in verdict.warnings]
        return verdict

    def verify_run(self, run: Callable[[Feed], dict[str, Any]], *, is_judged: bool) -> Verdict:
        """Measure a lossy result of several graphs, and hold it to the bar if it `is_judged`."""
        reference = self.reference
        verdict = Verdict(reference.record_of(Measurement(), Status.UNCHECKED))
        try:
            measured = reference.measure(run) if reference.feeds else Measurement()
            verdict.record = reference.record_of(measured, Status.MEASURED)
            if is_judged:
                self._judge_lossy(verdict, measured)
        except RunError as error:
            failure = f"ONNX Runtime runs the original, but not the result: {error}"
            verdict.record.unchecked += [f"{failure}."] * (not is_judged)
            verdict.record.failure = failure if is_judged else None
        except _Failure as error:
            verdict.record.failure = str(error)
        verdict.record.promise = Fidelity.LOSSY if is_judged else None
        if verdict.record.failure:
            verdict.record.status = Status.FAILED
        return verdict

    def _measure(self, draft: Draft, *, optimized: bool) -> Measurement:
        return self._measure_on(Session(draft.written(), optimized=optimized), draft)

    def _measure_in_true_halves(self, verdict: Verdict, draft: Draft) -> Measurement:
        """The runtime's own kernels should only do better. Where they do not, they count."""
        as_run = Measurement()
        try:
            as_run = self._measure(draft, optimized=True)
        except RunError as error:
            if not uses_bfloat16(draft.skeleton):
                raise
            verdict.notes.append(f"ONNX Runtime's CPU provider cannot run the result: {error}.")
        twin = scratch_session(rounding_twin(draft.skeleton), self.scratch)
        rounded = self._measure_on(twin, draft)
        suspects = self._non_finite_on_special_tokens(verdict, twin, draft)
        del twin  # one model in memory at a time
        if suspects and (name := self._finite_in_the_original(suspects)):
            raise _Failure(f"'{name}' {OVERFLOWS} on the special tokens of its vocabulary")
        for real, ideal in zip(as_run.meters, rounded.meters, strict=False):
            if (
                real.noise_share() > _FAULTY_KERNEL * ideal.noise_share()
                and not real.within_rounding()
            ):
                verdict.warnings.append(
                    f"ONNX Runtime's CPU kernels give '{real.name}' far more error than 16-bit"
                    " floats explain. The figures are theirs."
                )
                return as_run
        verdict.notes += [TRUE_HALVES_NOTE] * bool(rounded.meters)
        return rounded

    def _non_finite_on_special_tokens(
        self, verdict: Verdict, session: Session, draft: Draft
    ) -> list[str]:
        if (feed := self.reference.special) is None:
            return []
        try:
            found = _run_across(session, draft, feed)
        except RunError as error:  # a model may refuse those ids
            verdict.notes.append(f"Special tokens could not be tried for overflow: {error}.")
            return []
        return [name for name, value in found.items() if has_non_finite(value)]

    def _finite_in_the_original(self, names: list[str]) -> str | None:
        assert self.reference.special is not None
        expected = Session(self.reference.file, optimized=True).run(self.reference.special)
        return next((name for name in names if not has_non_finite(expected[name])), None)

    def _measure_on(self, session: Session, draft: Draft) -> Measurement:
        return self.reference.measure(functools.partial(_run_across, session, draft))

    def _judge_lossy(self, verdict: Verdict, measured: Measurement) -> None:
        record, bar = verdict.record, self.bar
        if bar.min_sqnr is not None and record.unchecked:
            raise _Failure(f"--min-sqnr cannot be checked. {record.unchecked[0].rstrip('.')}")
        for error in record.outputs:
            if error.mismatch or error.new_non_finite:
                raise _Failure(f"a lossy change broke {_describe(error)}")
        if reason := bar.unmeasured(measured):
            raise _Failure(reason)
        if self.reference.is_meaningless:
            return
        requirements = list(bar.requirements(measured))
        for requirement in requirements:
            self._hold_to(requirement, verdict)
        if self.reference.on_data:
            verdict.warnings += bar.warnings(measured)
            verdict.notes[:0] = itertools.islice(filter(None, map(_doubt, requirements)), 1)
            if measured.task.outputs and measured.disagreement is None:
                verdict.warnings.append(
                    f"The samples give the task {measured.task.name} nothing to agree on."
                    " Give more, or more telling ones."
                )

    def _hold_to(self, requirement: Requirement, verdict: Verdict) -> None:
        """Generated inputs can fail only a goal of the user's."""
        on_data = self.reference.on_data
        if requirement.is_ruined and (on_data or requirement.ruin is None):
            raise _Failure(requirement.complaint(requirement.ruin))
        if on_data and not requirement.is_met:
            complaint = requirement.complaint()
            is_chance = not requirement.error.is_over(requirement.limit)
            ending = (
                ", though on so few samples that may be chance." if is_chance else ", its floor."
            )
            verdict.warnings.append(f"{complaint[0].upper()}{complaint[1:]}{ending}")
        elif requirement.is_divergence and not requirement.is_met:
            verdict.warnings.append(_on_generated(requirement.complaint()))
        elif requirement.is_ruined and not requirement.is_agreement:
            verdict.warnings.append(_on_generated(requirement.complaint(requirement.ruin)))

    def _judge_rounding(self, verdict: Verdict, meters: list[Meter], draft: Draft) -> None:
        if all(meter.within_rounding() for meter in meters):
            return
        short, hidden = judge_rewritten(
            self.original, draft.skeleton, self.reference.feeds, self.scratch
        )
        if short:
            raise _Failure(f"a rounding change altered {_describe(short[0].error())}")
        for meter in hidden:
            verdict.record.status = Status.PARTIAL
            verdict.record.unchecked.append(
                f"'{meter.name}' comes from a subgraph or function in which a quantizer may"
                " magnify rounding."
            )
        verdict.notes.append(
            "The outputs differ by more than rounding, because later nodes magnify it. The"
            " rewritten tensors themselves were compared with the original's."
        )

    def _judge_as_deployed(self, verdict: Verdict, draft: Draft) -> None:
        """Users run with the runtime's optimizer on, where a model takes other kernels."""
        try:
            after = self._measure(draft, optimized=True).meters
        except RunError as error:
            if self._deployed_original() is not None:
                raise
            verdict.warnings.append(f"ONNX Runtime's optimizer fails on both models: {error}.")
            return
        if all(meter.within_rounding() for meter in after):
            return
        if (before := self._deployed_original()) is None:
            verdict.warnings.append("ONNX Runtime's optimizer fails on the original.")
        for was, now in zip(before or [], after, strict=False):
            old, new = was.error(), now.error()
            if not now.within_rounding() and new.sqnr_db < old.sqnr_db - 3:
                verdict.warnings.append(
                    f"With ONNX Runtime's optimizer on, '{new.name}' is {new.sqnr_db:.1f} dB from"
                    f" what the graph says, where the original is {old.sqnr_db:.1f} dB from it:"
                    " the runtime's fused kernels compute it differently on this machine."
                )

    def _deployed_original(self) -> list[Meter] | None:
        try:
            return self.reference.measure(Session(self.reference.file, optimized=True).run).meters
        except RunError:
            return None


def _on_generated(complaint: str) -> str:
    return f"On generated inputs {complaint}. Give --data for a true figure."


def _doubt(requirement: Requirement) -> str | None:
    """Say how many samples would settle a requirement that lies within its interval."""
    if (needed := requirement.error.samples_to_decide(requirement.limit)) is None:
        return None
    have, bound = counted(requirement.error.samples, "sample"), requirement.bound(requirement.limit)
    side = "at most" if requirement.is_divergence else "at least"
    doubt = f"{have} {UNSETTLED} {requirement.subject} {side} {bound} on new data."
    if needed == math.inf:
        return f"{doubt} The figure lies right at that bound."
    return f"{doubt} About {needed:,} would, as --eval-data."


def _run_across(session: Session, draft: Draft, feed: Feed) -> dict[str, Any]:
    edges = draft.boundaries
    return across(session.run(across(feed, edges, inputs=True)), edges, inputs=False)


def _describe(error: OutputError) -> str:
    if error.mismatch:
        return f"'{error.name}': {error.mismatch}"
    if error.new_non_finite:
        return f"'{error.name}': {error.new_non_finite:,} of its values became NaN or infinite"
    return f"'{error.name}' by up to {error.max_abs_error:.3g} (SQNR {error.sqnr_db:.1f} dB)"
