"""The ways to treat one tensor, each with its predicted error and its cost on the target."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qwright.kernels.formats import FLOAT32, Array
from qwright.kernels.params import QuantParams
from qwright.quantization.ranges import choose_range, grid_for, range_error, rounding_error
from qwright.quantization.settings import Settings
from qwright.quantization.sites import Site
from qwright.targets import Scheme

# The share of a weight's rounding error that is left after error feedback, roughly.
_AFTER_FEEDBACK = 0.3
_QUIETEST = 1e-3  # of the loudest channel. Quieter ones are not boosted any further.


@dataclass(frozen=True, eq=False)
class Candidate:
    """Errors are squared, and are those of the products that read the tensor, for one row."""

    scheme: Scheme
    smoothing: Array | None
    grid: QuantParams | None
    input_error: float
    weight_error: float

    @property
    def error(self) -> float:
        return self.input_error + self.weight_error


def candidates(site: Site, settings: Settings, *, may_smooth: bool) -> list[Candidate]:
    """For each scheme, the best without smoothing and the best with it."""
    best: dict[tuple[Scheme, bool], Candidate] = {}
    weights = _Weights(site, settings)
    for factors in [None, *(_smoothings(site, weights.peak) if may_smooth else ())]:
        for candidate in _with_smoothing(site, settings, weights, factors):
            key = (candidate.scheme, factors is None)
            if key not in best or candidate.error < best[key].error:
                best[key] = candidate
    return list(best.values())


class _Weights:
    """What the layers that read a tensor make of an error in each of its channels."""

    def __init__(self, site: Site, settings: Settings) -> None:
        channels = len(site.fitted.low)
        self.importance = np.zeros(channels) if site.readers else np.ones(channels)
        self.peak = np.zeros(channels, FLOAT32)
        self._highest = settings.highest_weight
        self._energy = site.fitted.energy / site.fitted.rows
        self._dense: list[tuple[Array, int]] = []
        self._grouped = 0.0  # rounded to nearest, and the same under any smoothing
        for layer in site.readers:
            by_channel = layer.by_input_channel()  # [channel, place in the window, output]
            self.importance += np.einsum("cko,cko->c", by_channel, by_channel)
            if layer.is_grouped:
                steps = np.abs(by_channel).max(axis=1).astype(float) / self._highest
                self._grouped += (
                    self._energy @ np.square(steps).sum(axis=1) / 12 * by_channel.shape[1]
                )
            else:
                self._dense.append((np.abs(by_channel).max(axis=1), by_channel.shape[1]))
                self.peak = np.maximum(self.peak, self._dense[-1][0].max(axis=1))

    def error(self, factors: Array) -> float:
        steps = (
            (peaks * factors[:, np.newaxis]).max(axis=0) / self._highest for peaks, _ in self._dense
        )
        noise = sum(
            float(s @ s) / 12 * places for s, (_, places) in zip(steps, self._dense, strict=True)
        )
        return self._grouped + _AFTER_FEEDBACK * noise * float(self._energy @ factors**-2)


def _smoothings(site: Site, weight_peak: Array) -> Iterator[Array]:
    """Move a share of each channel's loudness into the weight, or even out both together."""
    loudness = np.maximum(site.fitted.high, -site.fitted.low)
    if not loudness.any():
        return
    loudness = np.maximum(loudness / loudness.max(), _QUIETEST)
    # A few samples say little about how loud a quiet channel may get.
    loudness = np.maximum(loudness, np.median(loudness) / 2)
    options = [loudness**strength for strength in (0.5, 0.75, 1)]
    if weight_peak.any():
        peak = np.maximum(weight_peak / weight_peak.max(), _QUIETEST)
        options += [loudness**strength / peak ** (1 - strength) for strength in (0.5, 0.7, 0.85)]
    yield from ((factors / np.median(factors)).astype(FLOAT32) for factors in options)


def _with_smoothing(
    site: Site, settings: Settings, weights: _Weights, smoothing: Array | None
) -> Iterator[Candidate]:
    factors = np.ones(len(weights.importance), FLOAT32) if smoothing is None else smoothing
    importance, weight_error = weights.importance * factors**2, weights.error(factors)
    histogram, rows = site.fitted.histogram(factors, importance), site.fitted.rows

    limits = np.iinfo(settings.activations)
    steps = limits.max - limits.min
    extremes = float((site.fitted.low / factors).min()), float((site.fitted.high / factors).max())
    counted, tail = histogram, site.fitted.tail(factors, importance, site.bounds)
    if settings.calibration == "percentile":
        counted = site.fitted.histogram(factors, np.ones_like(importance))
    elif settings.calibration == "search":
        counted = counted.plus(tail)
        extremes = (
            float(tail.values.min(initial=extremes[0])),
            float(tail.values.max(initial=extremes[1])),
        )
    low, high = choose_range(counted, *extremes, settings.calibration, steps)
    static = float(range_error(histogram.plus(tail), np.array(low), np.array(high), steps))
    grid = grid_for(low, high, settings.activations)
    yield Candidate(Scheme.STATIC_INT8, smoothing, grid, static / rows, weight_error)
    if site.is_image:
        return
    spans = [(b / factors).max() - (a / factors).min() for a, b in site.fitted.run_extremes]
    dynamic = float(rounding_error(histogram, np.array(spans, float) / 255).mean())
    yield Candidate(Scheme.DYNAMIC_INT8, smoothing, None, dynamic / rows, weight_error)
    if smoothing is None:
        yield Candidate(Scheme.INT8_WEIGHT, None, None, 0, weight_error)
