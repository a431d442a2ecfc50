"""An axis with round ticks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from qwright.report.page.numbers import figure, is_finite

_HUGE = 1e300  # the span between any two such numbers is still a float


@dataclass(frozen=True)
class Axis:
    label: str
    start: float  # at the left, or at the bottom
    stop: float
    ticks: dict[float, str]

    def at(self, value: float) -> float:
        """From 0 to 100. What lies outside is at the edge, and NaN counts as the lowest."""
        low, high = sorted((self.start, self.stop))
        inside = low if math.isnan(value) else min(max(value, low), high)
        return 100 * ((inside - self.start) / (self.stop - self.start))


def axis_over(
    label: str, values: Iterable[float | None], *, steps: int = 5, margin: float = 0.0
) -> Axis:
    """It holds every finite value, and begins and ends at a tick."""
    low, high = _extent(values)
    room = margin * (high - low)
    low, high = max(low - room, 0) if low >= 0 else low - room, high + room
    step = round_step((high - low) / steps)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return Axis(label, first * step, last * step, _ticks(first, last, step))


def axis_within(
    label: str, values: Iterable[float | None], *, steps: int = 5, margin: float = 0.0
) -> Axis:
    """It ends where the values do, and has its ticks inside."""
    low, high = _extent(values)
    room = margin * (high - low)
    low, high = low - room, high + room
    step = round_step((high - low) / steps)
    return Axis(label, low, high, _ticks(math.ceil(low / step), math.floor(high / step), step))


def round_step(least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _extent(values: Iterable[float | None]) -> tuple[float, float]:
    finite = [min(max(value, -_HUGE), _HUGE) for value in values if is_finite(value)] or [0.0]
    low, high = min(finite), max(finite)
    if high - low > max(1e-4 * abs(high), 1 / _HUGE):  # closer ticks would need too many digits
        return low, high
    room = abs(high) / 10 if abs(high) > 1 / _HUGE else 1.0
    return low - room, high + room


def _ticks(first: int, last: int, step: float) -> dict[float, str]:
    decimals = max(0, -math.floor(math.log10(step) + 1e-9))
    is_short = decimals <= 5 and max(abs(first), abs(last)) * step < 1e6
    style = f",.{decimals}f" if is_short else ".6g"
    return {n * step: figure(n * step, style) if n else "0" for n in range(first, last + 1)}
