"""Predict the loss and the time of each way to run a group of layers.

Time is that of one run, in float multiply-adds, averaged over the target's processors.
"""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

import onnx_ir as ir

from qwright.quantization.allocation.ranking import Link, Offer
from qwright.quantization.calibration.activations import Activation
from qwright.quantization.calibration.candidates import Candidate, best
from qwright.quantization.layers import Layer
from qwright.quantization.layerwise.convolutions import around
from qwright.quantization.layerwise.durations import Durations
from qwright.quantization.layerwise.evidence import Evidence
from qwright.quantization.layerwise.offers import Group, has_kernel
from qwright.quantization.plan import Choice, Plan
from qwright.targets import Kernel

_UNREMARKABLE = 1e-6  # the loss of a weight that nothing speaks against, beside 1 for a suspect
_FAVOUR = 2  # times its time with the kernel
_SMALL_TABLE, _FEW_WITHOUT_KERNEL = 0.02, 0.1  # of all the weights


class Prices:
    """With `favours_kernels`, they were asked for, and no step to float may look like a saving."""

    def __init__(
        self, plan: Plan, evidence: Evidence, durations: Durations, *, favours_kernels: bool
    ) -> None:
        self._evidence, self._durations = evidence, durations
        self._first = {choice.layer: choice.scheme for choice in plan.converted()}
        favoured = (c for c in plan.choices if favours_kernels and has_kernel([c]))
        self._least_in_float = {c.layer: _FAVOUR * durations.of(c) for c in favoured}
        self._suspects = set() if evidence.is_measured else likely_sensitive(plan)
        known = list(evidence.weight_loss.values()) or [
            evidence.sensitivity[activation] * min(candidate.error for candidate in own)
            for activation, own in evidence.candidates.items()
        ]
        self._usual = statistics.median(known or [_UNREMARKABLE])

    def offer(self, group: Group) -> Offer:
        converted = [choice for choice in group if choice.refusal is None]
        by_input = sum(self._input_loss(c) for c in converted if c.layer in self._evidence.inputs)
        by_weight = {
            c.layer.weight_key: self._weight_loss(c)
            for c in converted
            if c.layer not in self._evidence.inputs
        }
        return Offer(
            group,
            by_input + sum(by_weight.values()),
            sum(map(self._time, group)),
            sum({choice.layer.stored: choice.nbytes for choice in group}.values()),
            is_float=not converted,
            is_coarse=any(c.layer.window and c.is_integer_product for c in group),
        )

    def links(self, units: Mapping[ir.Node, Hashable]) -> Iterator[Link]:
        """Yield the tensors between convolutions. `units` has each convolution's."""
        evidence, durations = self._evidence, self._durations

        def units_of(nodes: Iterable[ir.Node]) -> list[Hashable]:
            return list(dict.fromkeys(units[node] for node in nodes))

        nearest: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
        for image in evidence.images:  # in the graph's order
            source = image.writer.inputs[0] if image.writer else None
            nodes = nearest[image.value] = around(image) or nearest[source]
            if nodes and image in evidence.candidates:
                error = best(evidence.candidates[image], Kernel.STATIC_INT8).input_error
                yield Link(units_of(nodes), evidence.sensitivity[image] * error, 0)
        for edge in durations.edges:
            yield Link(units_of(edge.nodes), 0, durations.mean(edge.time), edge.meets_float)

    def _candidate(self, choice: Choice, activation: Activation) -> Candidate:
        own = self._evidence.candidates[activation]
        if activation.is_image:
            return best(own, Kernel.STATIC_INT8)
        alike = (candidate for candidate in own if candidate.kernel is choice.scheme.kernel)
        return min(alike, key=lambda x: (x.smoothing is None) != (choice.smoothing is None))

    def _input_loss(self, choice: Choice) -> float:
        """Return a layer's share of the loss at its input. An image's own is its link's."""
        activation = self._evidence.inputs[choice.layer]
        candidate = self._candidate(choice, activation)
        error = candidate.weight_error if activation.is_image else candidate.error
        return self._evidence.sensitivity[activation] * error / max(1, len(activation.readers))

    def _weight_loss(self, choice: Choice) -> float:
        """Return a weight's loss: as measured in its first scheme, by the schemes' noise."""
        layer, first = choice.layer, self._first[choice.layer]
        if layer in self._suspects and choice.scheme == first:
            return 1
        loss = self._evidence.weight_loss.get(layer.weight_key, self._usual)
        return loss * choice.scheme.noise / first.noise * (1 + choice.is_integer_product)

    def _time(self, choice: Choice) -> float:
        least = 0 if has_kernel([choice]) else self._least_in_float.get(choice.layer, 0)
        return max(self._durations.of(choice), least)


def likely_sensitive(plan: Plan) -> set[Layer]:
    """Return the layers that need a higher precision in most models.

    They are a tied table's head and, under 8 bits, small tables such as one of positions, and a
    few convolutions before a transformer.
    """
    choices = plan.converted()
    total = sum({choice.layer.stored: choice.layer.size for choice in choices}.values())
    tables = {c.layer.stored for c in choices if Kernel.INT8_TABLE in c.layer.weight.kernels}
    tied = {c.layer.stored for c in choices if c.layer.weight.rows} & tables
    narrow = [choice for choice in choices if choice.scheme.wider() != choice.scheme]
    plain = [choice.layer for choice in narrow if choice.scheme.kernel is Kernel.FLOAT]
    found: set[Layer] = {
        c.layer
        for c in choices
        if c.layer.stored in tied and (c.is_integer_product or c.scheme.blocks)
    }
    found.update(
        c.layer for c in narrow if c.layer.stored in tables and c.layer.size < _SMALL_TABLE * total
    )
    found.update(plain if sum(layer.size for layer in plain) < _FEW_WITHOUT_KERNEL * total else ())
    return found
