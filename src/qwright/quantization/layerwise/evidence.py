"""What samples show of a plan's layers: their inputs' statistics, Hessians and sensitivities."""

import statistics
from collections.abc import Hashable
from dataclasses import replace

from qwright.quantization.calibration.activations import (
    Activation,
    can_be_equalized,
    clamped_output,
    images_between,
    product_inputs,
)
from qwright.quantization.calibration.candidates import Candidate, best, candidates
from qwright.quantization.calibration.hessians import Hessian
from qwright.quantization.calibration.observers import Calibration, observe
from qwright.quantization.calibration.probes import activation_probe, weight_probe
from qwright.quantization.calibration.sensitivity import measure_sensitivity
from qwright.quantization.calibration.sequential import observable_nodes
from qwright.quantization.layers import Layer
from qwright.quantization.plan import Plan, sharing_weights
from qwright.quantization.rounding import Rounder
from qwright.quantization.settings import PROBING, Settings
from qwright.quantization.workers import on_this_machine
from qwright.report import progress
from qwright.targets import Kernel

_USUAL_ROWS = 32  # in a sample, where nothing shows how many there are


class Evidence:
    """The statistics of one plan's layers. Without a calibration, there are none."""

    def __init__(self, plan: Plan, settings: Settings, calibration: Calibration | None) -> None:
        self.calibration, self._has_data = calibration, settings.has_data
        nodes = set(observable_nodes(calibration.model.graph)) if calibration else set()
        self._choices = {c.layer: c for c in plan.converted() if c.node in nodes}
        self._sharing = sharing_weights([choice.layer for choice in plan.choices])
        integer = [x for x, c in self._choices.items() if c.is_integer_product]
        self.convolutions = [layer for layer in integer if layer.window]
        self.products = product_inputs(
            layer for layer in integer if not layer.window and layer.weight.rows_slot is not None
        )
        self.images: list[Activation] = []
        self.hessians: dict[Layer, Hessian] = {}
        if calibration is not None:
            self.images = images_between(calibration.model.graph, self.convolutions)
            fits = settings.has_data and (settings.effort != "low" or settings.blocks)
            layers = list(self._choices) if fits else []
            self.hessians = observe(calibration, self.images + self.products, layers)
        progress("Choosing ranges")
        seen = [x for x in self.images + self.products if x.statistics.rows and x is x.decider]
        found = on_this_machine(lambda activation: self._candidates(activation, settings), seen)
        self.candidates = dict(zip(seen, found, strict=True))
        self.inputs = {x: own for x, own in self._inputs().items() if own in self.candidates}
        self.sample_count = len(calibration.samples.feeds) if calibration else 1
        self._rows = self._rows_seen()
        self.usual_rows = statistics.median(
            self._rows.values() or [_USUAL_ROWS * self.sample_count]
        )
        # Loss for each unit of a candidate's error. Unmeasured, every tensor counts alike.
        self.sensitivity = {
            activation: 1 / (max(candidate.error for candidate in own) or 1)
            for activation, own in self.candidates.items()
        }
        self.weight_loss: dict[Hashable, float] = {}  # in the plan's schemes, by `weight_key`
        self.has_measured_inputs = False

    @property
    def is_measured(self) -> bool:
        return bool(self.candidates or self.weight_loss)

    def has_rows(self, layer: Layer) -> bool:
        return bool(self._rows.get(layer))

    def rows(self, layer: Layer) -> float:
        """Return how many rows a layer multiplied on all the samples, or else the usual number."""
        return self._rows.get(layer) or self.usual_rows or _USUAL_ROWS

    def multiply_adds(self, layer: Layer) -> float:
        """Return a layer's work on all the samples. A lookup has none."""
        is_lookup = Kernel.INT8_TABLE in layer.weight.kernels
        return 0 if is_lookup else layer.size * self._rows.get(layer, self.usual_rows)

    def may_smooth(self, activation: Activation) -> bool:
        """Return whether the weights around it can take its factors. A shared one cannot."""
        nodes = [activation.writer, *(layer.node for layer in activation.readers)]
        is_private = self._sharing.isdisjoint(nodes)
        return is_private and (not activation.is_image or can_be_equalized(activation))

    def measure_inputs(self, effort: str) -> None:
        """Measure the sensitivity of each tensor that may be quantized."""
        if (calibration := self.calibration) is None:
            return
        if not self._has_data:  # generated samples are all alike
            calibration = replace(calibration, samples=calibration.samples.spread(1))
        static = {x: best(own, Kernel.STATIC_INT8) for x, own in self.candidates.items()}
        probes = {x: activation_probe(x, candidate) for x, candidate in static.items()}
        if losses := measure_sensitivity(calibration, probes, effort, self._work):
            usual = statistics.median(losses.values())
            self.sensitivity = {
                x: losses.get(x, usual) / (c.input_error or 1) for x, c in static.items()
            }
            self.has_measured_inputs = True

    def measure_weights(self, effort: str, rounder: Rounder) -> None:
        """Measure the loss from each weight whose layer has no quantized input."""
        if self.calibration is None:
            return
        choices = [choice for layer, choice in self._choices.items() if layer not in self.inputs]
        choices = [c for c in choices if c.smoothing is None or c.scheme.kernel is Kernel.BLOCKED]
        weights = rounder.round(choices)
        probes = {choice.layer: weight_probe(choice, weights[choice.layer]) for choice in choices}
        model, samples = self.calibration.model, self.calibration.samples
        each_token = len(probes) * sum(x.size for x in self._choices if x.weight.rows)
        passages = samples.passages(model, effort, each_token)
        # Every position meets all of a weight's error, so few samples do.
        few = replace(self.calibration, samples=samples.spread(PROBING[effort].samples // 4))
        losses = measure_sensitivity(few, probes, effort, self._work, passages)
        for layer, loss in losses.items():
            self.weight_loss[layer.weight_key] = self.weight_loss.get(layer.weight_key, 0) + loss

    def follow(self, plan: Plan) -> None:
        """Note the plan's choices, as they are once they were fitted to the samples."""
        self._choices = {c.layer: c for c in plan.choices if c.layer in self._choices}

    @property
    def _work(self) -> float:
        return sum(map(self.multiply_adds, self._choices)) / self.sample_count

    def _inputs(self) -> dict[Layer, Activation]:
        """Return the activation that sets the range of each integer layer's input."""
        images = {image.value: image.decider for image in self.images}
        found = {layer: images[layer.input] for layer in self.convolutions}
        return found | {layer: each for each in self.products for layer in each.readers}

    def _rows_seen(self) -> dict[Layer, int]:
        """Return how many rows each layer multiplied, over all the samples."""
        images = {image.value: image.statistics.rows for image in self.images}
        found = {layer: hessian.rows for layer, hessian in self.hessians.items()}
        found |= {layer: own.statistics.rows for layer, own in self.inputs.items()}
        return found | {layer: images[clamped_output(layer.node)] for layer in self.convolutions}

    def _candidates(self, activation: Activation, settings: Settings) -> list[Candidate]:
        """Return the ways to quantize a tensor. Without data, only a norm's smoothing is tried.

        Factors fitted to generated samples would magnify the outliers that those never show.
        """
        may_smooth = self.may_smooth(activation)
        if settings.has_data:
            return candidates(activation, settings, may_smooth=may_smooth)
        given = self._choices[activation.readers[0]].smoothing if may_smooth else None
        return candidates(activation, settings, may_smooth=False, given=given)
