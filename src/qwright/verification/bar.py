"""`Bar`: what a lossy result must reach. That is the user's goal or else the task's floors."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qwright.verification.estimates import Estimate, decibels
from qwright.verification.judge import MeasuredOutput, Measurement
from qwright.verification.tasks import Language

LOW_SQNR_DB = 10.0  # under which an output is ruined
HIGH_KL_NATS = 1.0  # and over which a language model is
_SQNR_FLOOR_DB = 20.0
_LABEL_FLOOR = 0.9
_KL_FLOORS = {2: HIGH_KL_NATS, 4: 0.25, 8: 0.03}  # by the bits of a weight
_RUINED = 3  # times the disagreement that a floor allows


@dataclass(frozen=True)
class Requirement:
    """A limit on one error: noise over signal, a KL divergence, or a disagreement."""

    error: Estimate
    cautious: float  # what new samples will seldom pass
    limit: float
    ruin: float | None  # the error from which a result is not written. None for a user's goal.
    subject: str
    figure: Callable[[float], str]  # how an error is said
    decibels_per_decade: float = 10
    is_agreement: bool = False
    is_divergence: bool = False

    @property
    def is_met(self) -> bool:
        return self.error.value <= self.limit

    @property
    def is_ruined(self) -> bool:
        """An agreement rests on counts, so it takes its whole interval to condemn a result."""
        if self.ruin is None:
            return not self.is_met
        return (
            not (self.error.interval()[0] if self.is_agreement else self.error.value) <= self.ruin
        )

    @property
    def rejects(self) -> bool:
        """Whether these samples, which had no part in a plan, speak against it."""
        return self.is_ruined or self.error.is_over(self.limit)

    def shortfall(self, error: float) -> float:
        """Return by how many dB the noise must fall to bring this error within the limit."""
        if not (error and self.limit):
            return math.inf if error else -math.inf
        return self.decibels_per_decade * math.log10(error / self.limit)

    def complaint(self, limit: float | None = None) -> str:
        bound = self.bound(self.limit if limit is None else limit)
        return f"{self.subject} {self.figure(self.error.value)}, {self.side} {bound}"

    @property
    def side(self) -> str:
        return "over" if self.is_divergence else "under"

    def bound(self, limit: float) -> str:
        return re.sub(r"\.0+\b", "", self.figure(limit))


@dataclass(frozen=True)
class Bar:
    """A goal of the user's replaces the floors: an agreement its task's, and any other all."""

    min_sqnr: float | None = None
    min_agreement: float | None = None
    has_metric: bool = False  # the user's own function judges
    bits: int = 8  # of the narrowest weights that were asked for, which accepts more error
    is_repaired: bool = False  # no plan does better, so one that is surely under its floor fails

    def requirements(self, measured: Measurement) -> Iterator[Requirement]:
        """The task's come first."""
        task, has_floors = measured.task, self.min_sqnr is None and not self.has_metric
        if self.min_agreement is not None:
            yield from _agreement(measured, self.min_agreement, None)
        elif has_floors and task.floor is not None:
            yield from _agreement(measured, task.floor, 1 if self.is_repaired else _RUINED)
        elif has_floors and isinstance(task, Language) and measured.scores:
            yield self._divergence(measured)
        for output in measured.amounts if self.min_sqnr is not None else ():
            yield _sqnr(output, self.min_sqnr or 0, None)
            if not output.is_labels:  # an SQNR of the rows that match says nothing of the others
                yield from _matches(output)
        for output in measured.outputs if has_floors else ():
            is_covered = output.name in (*task.outputs, *task.implied)
            yield from () if is_covered else _matches(output)
            is_settled = is_covered and self.min_agreement is not None
            if task.holds_to_sqnr(output.name) and not (output.is_labels or is_settled):
                floor = task.sqnr_floor_db if is_covered else _SQNR_FLOOR_DB
                yield _sqnr(output, floor if floor and self.bits >= 8 else LOW_SQNR_DB, LOW_SQNR_DB)

    def warnings(self, measured: Measurement) -> Iterator[str]:
        """2 bits have a floor that asks little, so a result above it may still be of no use."""
        if self.bits == 2 and isinstance(measured.task, Language) and measured.scores:
            found = self._divergence(measured).error.value
            if found > _KL_FLOORS[4]:
                yield (
                    f"With a KL divergence of {found:.2g} nats, this model will write much worse"
                    " text than the original: 2 bits are too few for it. Try --to int4 --max-size."
                )

    def unmeasured(self, measured: Measurement) -> str | None:
        """Return why the agreement that the user asks for has no figure, if it has none."""
        if self.min_agreement is None or measured.disagreement is not None:
            return None
        return f"--min-agreement cannot be checked: the samples give {measured.task.name} no figure"

    def _divergence(self, measured: Measurement) -> Requirement:
        found = measured.task.loss(measured.scores)
        return Requirement(
            found,
            found.value + found.standard_error,
            _KL_FLOORS[min(self.bits, 8)],
            HIGH_KL_NATS,
            f"'{measured.task.outputs[0]}' has a KL divergence of",
            "{:.3g} nats".format,
            is_divergence=True,
        )


def _agreement(measured: Measurement, least: float, ruin: float | None) -> Iterator[Requirement]:
    """`ruin` is a multiple of the disagreement that `least` allows."""
    task, limit = measured.task, round(1 - least, 12) * (1 + 1e-9)
    if (found := measured.disagreement) is not None:
        yield Requirement(
            found,
            task.cautious_disagreement(measured.scores),
            limit,
            ruin and ruin * limit,
            f"the agreement on {task.name} is",
            _percent,
            task.decibels_per_decade,
            is_agreement=True,
        )


def _matches(output: MeasuredOutput) -> Iterator[Requirement]:
    if (found := output.disagreement) is not None:
        cautious, limit = found.value + found.standard_error, 1 - _LABEL_FLOOR + 1e-9
        subject = f"'{output.name}' agrees with the original's in"
        yield Requirement(found, cautious, limit, _RUINED * limit, subject, _percent, 20, True)


def _sqnr(output: MeasuredOutput, least_db: float, ruin_db: float | None) -> Requirement:
    found = output.noise
    return Requirement(
        found,
        found.cautious if ruin_db is None else found.value + found.standard_error,
        _noise_share(least_db),
        None if ruin_db is None else _noise_share(ruin_db),
        f"'{output.name}' has an SQNR of",
        lambda share: f"{decibels(share):.1f} dB",
    )


def _noise_share(sqnr_db: float) -> float:
    return float(10 ** (-min(max(sqnr_db, -3000), 3000) / 10))


def _percent(disagreement: float) -> str:
    return f"{100 * (1 - disagreement):.4g}%"
