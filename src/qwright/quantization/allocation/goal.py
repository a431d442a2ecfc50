"""What the user asks of a result."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from qwright.quantization.allocation.ladder import PREFERENCES
from qwright.report import InputError, unknown_name

Metric: TypeAlias = Callable[[Callable[[Mapping[str, Any]], dict[str, Any]]], float]
"""Takes a function that runs a model on one feed, and gives a figure of which more is better."""

_ANY_SIZE = 1e12  # megabytes, which no model reaches


@dataclass(frozen=True)
class Goal:
    min_sqnr: float | None = None
    metric: Metric | None = None
    min_metric: float | None = None
    max_bytes: int | None = None
    prefer: str = "speed"
    min_agreement: float | None = None

    @staticmethod
    def of(
        min_sqnr: float | None,
        min_agreement: float | None,
        metric: tuple[Metric, float] | None,
        max_size: float | None,
        prefer: str,
        *,
        verify: bool,
        has_data: bool,
    ) -> "Goal":
        if min_sqnr is not None and not (verify and _is_finite(min_sqnr)):
            raise InputError("--min-sqnr takes a finite number of dB, and needs verification on.")
        if min_agreement is not None and not (
            _is_finite(min_agreement) and 0 <= min_agreement <= 1
        ):
            raise InputError("--min-agreement takes a share from 0 to 1, as in 0.95.")
        if min_agreement is not None and not (verify and has_data):
            raise InputError("--min-agreement needs verification on, and --data or --eval-data.")
        if max_size is not None and not (_is_finite(max_size) and max_size > 0):
            raise InputError("--max-size takes a number of megabytes above 0, as in --max-size 40.")
        if prefer not in PREFERENCES:
            raise unknown_name("preference", prefer, PREFERENCES)
        max_bytes = None if max_size is None else round(min(max_size, _ANY_SIZE) * 1e6)
        match metric:
            case None if prefer != "speed" and (min_sqnr, min_agreement, max_size) == (None,) * 3:
                raise InputError(
                    "--prefer needs plans to choose among. Give --min-sqnr or --min-agreement."
                )
            case None:
                return Goal(min_sqnr, None, None, max_bytes, prefer, min_agreement)
            case [function, bound] if callable(function) and _is_finite(bound):
                return Goal(min_sqnr, function, float(bound), max_bytes, prefer, min_agreement)
        raise InputError("metric takes a function and its least value: (accuracy, 0.9).")

    @property
    def has_bar(self) -> bool:
        """Whether it asks for an accuracy. A size alone asks for the most that fits."""
        return (self.min_sqnr, self.min_agreement, self.metric) != (None, None, None)

    @property
    def is_set(self) -> bool:
        return self.has_bar or self.max_bytes is not None


def _is_finite(number: object) -> bool:
    try:
        return isinstance(number, numbers.Real) and math.isfinite(number)
    except OverflowError:  # an integer too large for a float
        return False
