"""SmoothQuant: divide each input channel by a factor, and multiply its row of the weight by it.

Outlier channels then no longer set the input's whole range. Between two convolutions the first
one's weight does the dividing, which is known as cross-layer equalization.
"""

from collections.abc import Iterator

import numpy as np

from qwright.kernels.formats import FLOAT32, Array

_SMALLEST = 1e-3  # of the largest channel. Smaller ones are not boosted any further.
_WORTH_A_MUL = 2.0  # how much larger than the typical channel the largest must be
_SPREAD = 3.0  # standard deviations of a normalized value


def factors_to_try(input_peak: Array, weight_peak: Array) -> Iterator[Array]:
    """Yield factors of several strengths, from each channel's largest input and weight."""
    if not input_peak.any():
        return
    peak = np.maximum(input_peak / input_peak.max(), _SMALLEST)
    # A few samples say little about how large a small channel may get.
    peak = np.maximum(peak, np.median(peak) / 2)
    options = [peak**strength for strength in (0.5, 0.75, 1)]
    if weight_peak.any():
        weight = np.maximum(weight_peak / weight_peak.max(), _SMALLEST)
        options += [peak**strength / weight ** (1 - strength) for strength in (0.5, 0.7, 0.85)]
    yield from ((factors / np.median(factors)).astype(FLOAT32) for factors in options)


def factors_after_norm(gain: Array, bias: Array | float) -> Array | None:
    """Return factors that need no data: a normalization's parameters show its outlier channels."""
    peak = _SPREAD * np.abs(gain) + np.abs(bias)
    typical = np.median(peak)
    if not 0 < _WORTH_A_MUL * typical < peak.max() < np.inf:
        return None
    factors: Array = np.maximum(peak / typical, 1).astype(FLOAT32)
    return factors
