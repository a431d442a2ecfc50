"""The one path of every format: rank its schemes, allocate them, round, and emit."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from qwright.quantization.allocation.goal import Goal
from qwright.quantization.allocation.ladder import Budget, allocate
from qwright.quantization.allocation.ranking import Ranking, Upgrades
from qwright.quantization.model_copy import ModelCopy
from qwright.quantization.plan import FLOAT_ARITHMETIC_FOR_THE_GOAL, Plan
from qwright.quantization.samples import Samples
from qwright.report import Change, Decline, FloatWeight
from qwright.runtime.session import RunError

_SENSITIVE = "its quantized input or output would cost too much accuracy, so it computes in float"


@dataclass(frozen=True)
class SearchContext:
    """What a format may use to rank more thoroughly, once a search has begun."""

    samples: Samples  # generated ones, if there is no data
    loss_of: Callable[[Upgrades], float]  # builds a whole model and runs it
    warnings: list[str]

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Go on without a measurement that the runtime refuses, as it does in an old opset."""
        try:
            yield
        except RunError as error:
            self.warnings.append(f"The layers were ranked without measuring them: {error}.")


@dataclass(frozen=True)
class Emitted:
    """What the report says of a plan."""

    changes: list[Change]
    declined: list[Decline]
    left_float: list[FloatWeight]

    @staticmethod
    def of(plan: Plan, left_float: list[FloatWeight], more: Sequence[Change] = ()) -> "Emitted":
        return Emitted(plan.changes() + [x for x in more if x.count], plan.declines(), left_float)


class Format(Protocol):
    """The schemes that one model's layers or nodes may have, with what was observed of them."""

    plan: Plan  # the cheapest

    def rank(self, search: SearchContext | None) -> Ranking:
        """Price the schemes. Every call offers the same choices."""
        ...

    def default_budgets(self, ranking: Ranking, goal: Goal) -> Sequence[Budget]:
        """Return what the default plan may spend on accuracy."""
        ...

    def emit(self, plan: Plan, copy: ModelCopy) -> Emitted:
        """Edit `copy.model`."""
        ...


class Quantizer:
    """A format with its default plan, from which a search starts."""

    def __init__(self, form: Format, goal: Goal) -> None:
        self.format, ranking = form, form.rank(None)
        self._default = allocate(ranking, form.default_budgets(ranking, goal))
        self._plan = form.plan.with_choices(
            replace(c, why_float=_SENSITIVE) if c.why_float == FLOAT_ARITHMETIC_FOR_THE_GOAL else c
            for choices in self._default.values()
            for c in choices
        )

    def rank(self, search: SearchContext) -> Ranking:
        return self.format.rank(search).starting_at(self._default)

    def emit(self, upgrades: Upgrades, copy: ModelCopy) -> Emitted:
        """Carry out the default plan with these upgrades."""
        return self.format.emit(self.plan_with(upgrades), copy)

    def plan_with(self, upgrades: Upgrades) -> Plan:
        return self._plan.with_choices(choice for own in upgrades.values() for choice in own)
