"""What samples show of every tensor: its range at 8 and at 16 bits, and its sensitivity."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import attribute, operator
from qwright.graph.walk import reads
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.calibration.activations import Activation, can_be_equalized
from qwright.quantization.calibration.candidates import Candidate, best, candidates
from qwright.quantization.calibration.observers import Calibration, observe
from qwright.quantization.calibration.probes import activation_probe
from qwright.quantization.calibration.ranges import params_for_range
from qwright.quantization.calibration.sensitivity import measure_sensitivity
from qwright.quantization.layers import Layer
from qwright.quantization.masks import Masks
from qwright.quantization.operators import find_layers
from qwright.quantization.plan import sharing_weights
from qwright.quantization.rows import Rows
from qwright.quantization.settings import Settings
from qwright.quantization.static_qdq.units import Units
from qwright.report import progress
from qwright.runtime.signature import Signature
from qwright.targets import Kernel

_HEADROOM = 1.5  # 16 bits can spare it for values that no sample showed
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "HardSigmoid", "Clip", "Cast")


class Evidence:
    def __init__(
        self, calibration: Calibration, units: Units, settings: Settings, masks: Masks
    ) -> None:
        self._calibration, self._units, model = calibration, units, calibration.model
        every = list(find_layers(model))
        # Those whose weights have a scale for each channel. Other constants get one scale each.
        self.layers = {x.node: x for x in every if x.node in units.results and _is_plain(x)}
        activations = units.activations_with(self.layers)
        content = _made_from_content(model, calibration.samples.judge.signature)
        for each in activations:
            each.holds_mask = each.value in masks.values or each.value not in content
        fitted = [] if settings.effort == "low" else list(self.layers.values())
        self.hessians = observe(calibration, activations, fitted)
        progress("Choosing ranges")
        self.at_8_bits: dict[Activation, Candidate] = {}
        self.params: dict[tuple[ir.Value, int], QuantParams] = {}  # by root and bits
        sharing = sharing_weights(every)
        for each in activations:
            is_private = sharing.isdisjoint([each.writer, *(x.node for x in each.readers)])
            may_smooth = each.is_image and each.writer in self.layers and can_be_equalized(each)
            found = _at_8_bits(each, settings, masks, may_smooth=may_smooth and is_private)
            assert found.params is not None
            self.at_8_bits[each], self.params[each.value, 8] = found, found.params
            self.params[each.value, 16] = _at_16_bits(each, found, settings)

    def losses(self, effort: str) -> dict[ir.Value, float]:
        """Return each root's at 8 bits. Unmeasured, all its noise is taken to reach the outputs."""
        seen = {each: found for each, found in self.at_8_bits.items() if each.statistics.rows}
        rows = {each.value: each.statistics.rows for each in seen}
        work = sum(x.size * rows.get(self._units.results[n][0], 0) for n, x in self.layers.items())
        probes = {each: activation_probe(each, found) for each, found in seen.items()}
        count = len(self._calibration.samples.feeds)
        measured = measure_sensitivity(self._calibration, probes, effort, work / count)

        def own_noise(each: Activation) -> float:
            power = float(each.statistics.energy.mean()) / each.statistics.rows
            return min(1, float(self.params[each.value, 8].scale) ** 2 / 12 / power) if power else 0

        return {each.value: measured.get(each, own_noise(each)) for each in seen}

    def weight_losses(self, losses: Mapping[ir.Value, float]) -> dict[ir.Node, float]:
        """A layer passes on its weight's error as it does its input's."""
        return {
            layer.node: losses[each.value] * c.weight_error / c.input_error / len(each.readers)
            for each, c in self.at_8_bits.items()
            for layer in each.readers
            if c.input_error
        }


def _made_from_content(model: ir.Model, signature: Signature) -> set[ir.Value]:
    """Return the values that depend on more than masks, shapes and constants."""
    found = {value for value in model.graph.inputs if value.name not in signature.masks}
    for node in model.graph:
        if operator(node) not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def _is_plain(layer: Layer) -> bool:
    """Return whether it is a convolution or rows times a constant, plus at most a constant bias."""
    weight, columns = layer.weight, layer.matrix.shape[1]
    is_product = weight.gives_output and weight.rows == Rows() and weight.gain == 1
    bias = constant_tensor(layer.bias)
    return (
        bool(layer.window or (is_product and attribute(layer.node, "beta", 1) == 1))
        and constant_tensor(layer.stored) is not None
        and constant_tensor(layer.input) is None
        and (
            layer.bias is None
            or (bias is not None and bias.shape[-1:] == (columns,) and bias.size == columns)
        )
    )


def _extremes(activation: Activation, smoothing: Array | None) -> tuple[float, float]:
    """A lookup keeps its table's scale, so the range must hold rows that no sample read."""
    if activation.writer and activation.writer.op_type.startswith("Gather"):
        table = constant(activation.writer.inputs[0])
        assert table is not None
        return float(table.min(initial=0)), float(table.max(initial=0))
    factors, found = 1 if smoothing is None else smoothing, activation.statistics
    if not found.rows:
        return 0, 0
    return float(np.min(found.low / factors)), float(np.max(found.high / factors))


def _at_8_bits(
    activation: Activation, settings: Settings, masks: Masks, *, may_smooth: bool
) -> Candidate:
    storage = settings.activations.replace("16", "8")
    unclipped = params_for_range(*_extremes(activation, None), storage)
    if not activation.statistics.rows:
        return Candidate(Kernel.STATIC_INT8, 0, 0, params=unclipped)
    options = candidates(activation, replace(settings, activations=storage), may_smooth=may_smooth)
    found, writer = best(options, Kernel.STATIC_INT8), operator(activation.writer)
    must_not_clip = activation.value in masks.values or writer.startswith(("Gather", "Softmax"))
    return replace(found, params=unclipped) if must_not_clip else found


def _at_16_bits(activation: Activation, narrow: Candidate, settings: Settings) -> QuantParams:
    low, high = _extremes(activation, narrow.smoothing)
    last = operator(activation.value.producer())
    room = 1 if last in _BOUNDED or last.startswith("Gather") else _HEADROOM
    return params_for_range(room * low, room * high, settings.activations.replace("8", "16"))
