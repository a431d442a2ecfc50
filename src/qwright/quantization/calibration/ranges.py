"""Choose a tensor's range, and predict the error that it leaves."""

import numpy as np

from qwright.kernels.formats import FLOAT32, FLOAT64, Array
from qwright.kernels.params import QuantParams
from qwright.quantization.calibration.statistics import Histogram

PERCENTILE = 99.999
_SHRINKS = np.geomspace(1, 1 / 8, 19)


def rounding_error(histogram: Histogram, step: Array) -> Array:
    """Return it for each step. A value under half a step becomes 0, which costs less."""
    each = np.minimum(np.square(step)[..., np.newaxis] / 12, np.square(histogram.values))
    error: Array = each @ histogram.weights
    return error


def range_error(histogram: Histogram, low: Array, high: Array, steps: int) -> Array:
    values = histogram.values
    clipped = values - np.clip(values, low[..., np.newaxis], high[..., np.newaxis])
    error: Array = np.square(clipped) @ histogram.weights
    return error + rounding_error(histogram, (high - low) / steps)


def choose_range(
    histogram: Histogram, low: float, high: float, method: str, steps: int
) -> tuple[float, float]:
    """Return a range within the extremes `low` and `high`, which lie on either side of 0."""
    if method == "minmax" or not histogram.weights.size:
        return low, high
    if method == "percentile":
        tails = np.array([100 - PERCENTILE, PERCENTILE])
        ends = np.percentile(
            histogram.values, tails, weights=histogram.weights, method="inverted_cdf"
        )
        return min(float(ends[0]), 0), max(float(ends[1]), 0)
    lows, highs = np.meshgrid(np.unique(low * _SHRINKS), np.unique(high * _SHRINKS))
    best = np.argmin(range_error(histogram, lows, highs, steps))
    return float(lows.flat[best]), float(highs.flat[best])


def params_for_range(low: float, high: float, storage: str) -> QuantParams:
    """Return a scale and a zero point. 0 is exact, as padding and Relu's zeros need."""
    limits = np.iinfo(storage)
    scale = np.array((high - low) / (limits.max - limits.min), FLOAT64).astype(FLOAT32)
    scale = scale if scale >= np.finfo(FLOAT32).tiny else np.ones((), FLOAT32)
    zero_point = np.clip(round(limits.min - low / float(scale)), limits.min, limits.max)
    return QuantParams(scale, np.array(zero_point, storage))
