"""The ways to treat one tensor, each with its predicted error."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qwright.kernels.formats import FLOAT32, Array
from qwright.kernels.params import QuantParams
from qwright.quantization.algorithms.smoothquant import factors_to_try
from qwright.quantization.calibration.activations import Activation
from qwright.quantization.calibration.ranges import (
    choose_range,
    params_for_range,
    range_error,
    rounding_error,
)
from qwright.quantization.calibration.statistics import Histogram
from qwright.quantization.settings import Settings
from qwright.targets import Kernel

# The share of a weight's rounding error that is left after GPTQ, roughly.
_AFTER_GPTQ = 0.3


@dataclass(frozen=True, eq=False)
class Candidate:
    """Errors are squared, and are those of the products that read the tensor, for one row."""

    kernel: Kernel
    input_error: float
    weight_error: float
    smoothing: Array | None = None
    params: QuantParams | None = None  # of a static range
    shift: Array | None = None

    @property
    def error(self) -> float:
        return self.input_error + self.weight_error


def candidates(
    activation: Activation, settings: Settings, *, may_smooth: bool, given: Array | None = None
) -> list[Candidate]:
    """Return for each kernel the best without SmoothQuant, and the best with it or with `given`."""
    model, seen = _ErrorModel(activation, settings), activation.statistics
    tried = [*factors_to_try(seen.peak, model.weight_peak)] if may_smooth else []
    tried += [] if given is None else [given]
    found = [model.static(None)]
    found += [best(map(model.static, tried), Kernel.STATIC_INT8)] if tried else []
    if activation.is_image or activation.is_shared:
        return found
    # Where smoothing is ruled out, a steady outlier channel can still be centred.
    is_offset = activation.can_be_centred and np.abs(seen.mean).max() > seen.peak.max() / 4
    shift = seen.mean if is_offset else None
    found.append(model.dynamic(None, None if may_smooth else shift))
    if tried:
        found.append(best((model.dynamic(x, None) for x in tried), Kernel.DYNAMIC_INT8))
    found.append(Candidate(Kernel.FLOAT, 0, model.weight_error(None, None)))
    return [*found, model.blocked(shift)] if activation.fast_blocks else found


def best(options: Iterable[Candidate], kernel: Kernel) -> Candidate:
    return min((x for x in options if x.kernel is kernel), key=lambda candidate: candidate.error)


class _ErrorModel:
    """What the layers that read a tensor make of an error in each of its channels."""

    def __init__(self, activation: Activation, settings: Settings) -> None:
        self._activation, self._settings, self._seen = activation, settings, activation.statistics
        channels = len(self._seen.low)
        self._importance = np.zeros(channels) if activation.readers else np.ones(channels)
        self._dense: list[tuple[Array, int]] = []  # each weight's peaks, and its window's size
        self._grouped = 0.0  # rounded to nearest, and the same under any smoothing
        self._histograms: dict[int, Histogram] = {}
        self.weight_peak = np.zeros(channels, FLOAT32)
        for layer in activation.readers:
            by_channel = layer.by_input_channel()  # [channel, place in the window, output]
            self._importance += np.einsum("cko,cko->c", by_channel, by_channel, dtype=float)
            peaks, places = np.abs(by_channel).max(axis=1), by_channel.shape[1]
            if layer.groups > 1:
                steps = peaks.astype(float) / settings.highest_weight
                self._grouped += self._energy(None) @ np.square(steps).sum(axis=1) / 12 * places
            else:
                self._dense.append((peaks, places))
                self.weight_peak = np.maximum(self.weight_peak, peaks.max(axis=1))

    def weight_error(self, smoothing: Array | None, shift: Array | None) -> float:
        factors, noise = self._factors(smoothing), 0.0
        for peaks, places in self._dense:
            with np.errstate(over="ignore"):  # which rules these factors out
                scaled = peaks if smoothing is None else peaks * smoothing[:, np.newaxis]
            steps = scaled.max(axis=0).astype(float) / self._settings.highest_weight
            noise += float(steps @ steps) / 12 * places
        left = _AFTER_GPTQ if self._settings.has_data else 1
        return self._grouped + left * noise * float(self._energy(shift) @ factors**-2)

    def static(self, smoothing: Array | None) -> Candidate:
        seen, settings, factors = self._seen, self._settings, self._factors(smoothing)
        steps = int(np.iinfo(settings.activations).max) - int(np.iinfo(settings.activations).min)
        tail = seen.tail(factors, self._importance * factors**2, self._activation.bounds)
        counted = foreseen = self._histogram(smoothing).plus(tail)
        low, high = float((seen.low / factors).min()), float((seen.high / factors).max())
        if settings.calibration == "percentile":
            counted = seen.histogram(factors, np.ones(len(factors)))
        elif settings.calibration == "search":
            low, high = float(tail.values.min(initial=low)), float(tail.values.max(initial=high))
        low, high = choose_range(counted, low, high, settings.calibration, steps)
        error = float(range_error(foreseen, np.array(low), np.array(high), steps)) / seen.rows
        params = params_for_range(low, high, settings.activations)
        weight_error = self.weight_error(smoothing, None)
        return Candidate(Kernel.STATIC_INT8, error, weight_error, smoothing, params)

    def dynamic(self, smoothing: Array | None, shift: Array | None) -> Candidate:
        ends = (
            np.array(self._seen.run_extremes) - (0 if shift is None else shift)
        ) / self._factors(smoothing)
        spans = ends[:, 1].max(axis=1).astype(float) - ends[:, 0].min(axis=1)
        error = float(rounding_error(self._histogram(smoothing), spans / 255).mean())
        weight_error = self.weight_error(smoothing, shift)
        return Candidate(
            Kernel.DYNAMIC_INT8, error / self._seen.rows, weight_error, smoothing, None, shift
        )

    def blocked(self, shift: Array | None) -> Candidate:
        """Centring is taken to shrink a block's peaks as it does its energy."""
        peaks = self._seen.block_peaks / self._seen.rows
        importance, before, after = (
            each.reshape(len(peaks), -1).sum(axis=1)
            for each in (self._importance, self._energy(None), self._energy(shift))
        )
        error = float(peaks * after / np.where(before, before, 1) @ importance) / 127**2 / 12
        return Candidate(Kernel.BLOCKED, error, self.weight_error(None, shift), shift=shift)

    def _factors(self, smoothing: Array | None) -> Array:
        return np.ones(len(self._importance), FLOAT32) if smoothing is None else smoothing

    def _energy(self, shift: Array | None) -> Array:
        energy = self._seen.energy / self._seen.rows
        return energy if shift is None else np.maximum(energy - np.square(shift, dtype=float), 0)

    def _histogram(self, smoothing: Array | None) -> Histogram:
        if id(smoothing) not in self._histograms:
            factors = self._factors(smoothing)
            self._histograms[id(smoothing)] = self._seen.histogram(
                factors, self._importance * factors**2
            )
        return self._histograms[id(smoothing)]
