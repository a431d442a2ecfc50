"""An error measured on a few samples, and how far it may lie from the error on new ones."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qwright.kernels.formats import Array

_Z = 1.96
_STUDENT = (12.71, 4.30, 3.18, 2.78)  # at 95%, for few degrees of freedom
_PRIOR_SPREAD = math.log(2)  # counts as one more sample, since a few may be alike by chance
_TAIL_DOUBT = 6  # a few samples most often miss the tail, and understate its variance
_STANDARD_ERRORS = 3
_MULTIPLES = 1.25 ** np.arange(1, 32)  # up to a thousand


@dataclass(frozen=True)
class Estimate:
    """The ratio of two sums over the samples, such as noise over signal.

    Rare samples may hold most of the error, so the interval is taken on a log scale.
    """

    errors: Array
    weights: Array
    multiple: float = 1  # as if there were this many times the samples

    @property
    def samples(self) -> int:
        return len(self.errors)

    @property
    def value(self) -> float:
        errors, weights = float(self.errors.sum()), float(self.weights.sum())
        return errors / weights if weights and not math.isnan(errors) else errors and math.inf

    @property
    def standard_error(self) -> float:
        if self.samples < 2 or not 0 < self.value < math.inf:
            return 0.0
        residuals = (self.errors - self.value * self.weights) / self.weights.sum()
        return math.sqrt(float(residuals @ residuals) * self.samples / (self.samples - 1))

    @property
    def cautious(self) -> float:
        """The ratio with a wide margin, for a promise that new samples must keep."""
        seen = (self.errors > 0) & (self.weights > 0) & np.isfinite(self.errors)
        spread = np.log(self.errors[seen] / self.weights[seen]).std() if seen.any() else 0
        return self.value * math.exp(_STANDARD_ERRORS * spread / math.sqrt(self.samples))

    def interval(self) -> tuple[float, float]:
        """Return the bounds within which the ratio on many new samples lies, at 95%."""
        if not 0 < (value := self.value) < math.inf:
            return value, value
        count = self.samples * self.multiple
        spread = self.samples * (self.standard_error / value) ** 2
        spread = ((count - 1) * spread + _PRIOR_SPREAD**2) / count
        # The mean of a log-normal error hangs on its variance, which few samples hardly show.
        tail = self._tail_variance()
        above = max(spread, tail + tail**2 / 2)
        low, high = (student(count) * math.sqrt(x / count) for x in (spread, above))
        return value * math.exp(-low), value * math.exp(min(high, 50))

    def is_over(self, limit: float) -> bool:
        """Return whether the samples speak against a limit."""
        return not self.value <= limit

    def samples_to_decide(self, limit: float) -> float | None:
        """Return about how many samples put `limit` outside the interval, or None if these do."""
        for multiple in (1, *_MULTIPLES):
            low, high = self._times(multiple).interval()
            if not low < limit < high:
                return None if multiple == 1 else _rounded_up(multiple * self.samples)
        return math.inf

    def _times(self, multiple: float) -> Self:
        return replace(self, multiple=multiple)

    def _tail_variance(self) -> float:
        """Return the variance of the errors' logarithms, as their larger half shows it."""
        seen = (self.errors > 0) & (self.weights > 0)
        if seen.sum() < 2:
            return 0.0
        logs = np.log(self.errors[seen] / self.weights[seen])
        variance = 2 * float(np.square(np.maximum(logs - np.median(logs), 0)).mean())
        return variance * (1 + _TAIL_DOUBT / (self.samples * self.multiple))


@dataclass(frozen=True)
class Share(Estimate):
    """The share of labels, words or boxes that differ, with Wilson's interval.

    Those of one sample are not independent, so they count as fewer.
    """

    dependence: float = 1  # times the variance, where the samples are not independent either

    @property
    def value(self) -> float:
        return min(super().value, 1.0)

    @property
    def standard_error(self) -> float:
        return super().standard_error * math.sqrt(self.dependence)

    def interval(self) -> tuple[float, float]:
        share, count = self.value, self._independent_units()
        centre = share + _Z**2 / (2 * count)
        half = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
        low, high = ((centre + x) / (1 + _Z**2 / count) for x in (-half, half))
        return min(max(low, 0.0), share), max(min(high, 1.0), share)

    def is_over(self, limit: float) -> bool:
        """One flip among eight samples is no evidence that more than a tenth flip."""
        return self.value > limit + math.sqrt(limit * max(1 - limit, 0) / self._independent_units())

    def _independent_units(self) -> float:
        share, units = self.value, max(float(self.weights.sum()), 1)
        each = max(units / max(self.samples, 1), 1)
        design_effect = prior = math.sqrt(each)
        if 0 < share < 1 and self.samples > 1:
            measured = self.standard_error**2 / (share * (1 - share) / units)
            design_effect = ((self.samples - 1) * measured + prior) / self.samples
            design_effect *= (student(self.samples * self.multiple) / _Z) ** 2
        return self.multiple * units / min(max(design_effect, 1), each)


def _rounded_up(count: float) -> int:
    """To two digits."""
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return int(math.ceil(count / step) * step)


def student(freedom: float) -> float:
    """Return the two-sided 95% point of Student's t distribution."""
    if freedom < len(_STUDENT) + 1:
        return _STUDENT[max(int(freedom), 1) - 1]
    return _Z + 2.37 / freedom + 3.2 / freedom**2


def decibels(noise_share: float) -> float:
    """Return the SQNR of this much noise over signal."""
    return math.inf if noise_share == 0 else -10 * math.log10(noise_share) + 0.0
