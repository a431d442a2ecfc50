"""Predict the loss and the time of each way to run a group of layers.

Time is in float multiply-adds, over all the samples that were observed.
"""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

import onnx_ir as ir

from qwright.quantization.allocation.ranking import Link, Offer
from qwright.quantization.calibration.activations import Activation
from qwright.quantization.calibration.candidates import Candidate, best
from qwright.quantization.layers import Layer
from qwright.quantization.layerwise.convolutions import around
from qwright.quantization.layerwise.evidence import Evidence
from qwright.quantization.layerwise.offers import Group
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.settings import Settings
from qwright.runtime.joining import ENCODER
from qwright.targets import Kernel

_UNREMARKABLE = 1e-6  # the loss of a weight that nothing speaks against, beside 1 for a suspect
_SMALL_TABLE, _FEW_WITHOUT_KERNEL = 0.02, 0.1  # of all the weights


class Prices:
    def __init__(self, plan: Plan, evidence: Evidence, settings: Settings) -> None:
        self._evidence, self._target = evidence, settings.target
        self._decodes = settings.decodes
        self._first = {choice.layer: choice.scheme for choice in plan.converted()}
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

    def links(self, units: Mapping[ir.Node, Hashable], *, one_by_one: bool) -> Iterator[Link]:
        """Yield the tensors between convolutions. `units` has each convolution's.

        If they leave integers `one_by_one`, each pays for the residual chain that it breaks.
        A search takes many of a chain together, and would pay for it many times.
        """
        evidence, leave = self._evidence, self._target.element_costs.leave_codes

        def units_of(nodes: list[ir.Node]) -> list[Hashable]:
            return list(dict.fromkeys(units[node] for node in nodes))

        written = {image.writer: image for image in evidence.images if image.writer}
        convolutions = {layer.node for layer in evidence.convolutions}
        joined: dict[Activation, list[Activation]] = {}  # what connectors make of each image
        chain: dict[Activation, int] = {}  # how many of them follow one another
        for image in reversed(evidence.images):
            readers = (node for node in image.value.consumers() if node not in convolutions)
            joined[image] = [written[node] for node in readers if node in written]
            chain[image] = max((1 + chain.get(each, 0) for each in joined[image]), default=0)
        nearest: dict[ir.Value | None, list[ir.Node]] = defaultdict(list)
        for image in evidence.images:  # in the graph's order
            source = image.writer.inputs[0] if image.writer else None
            nodes = nearest[image.value] = around(image) or nearest[source]
            if not (nodes and image in evidence.candidates):
                continue
            error = best(evidence.candidates[image], Kernel.STATIC_INT8).input_error
            yield Link(units_of(nodes), evidence.sensitivity[image] * error, 0)
            # It is converted on its way into a sum too, if those who read the sum differ from it.
            # Each later sum of that residual chain is then in float, between two conversions.
            ends = [*around(image), *(node for each in joined[image] for node in around(each))]
            breaks_chain = one_by_one and image.writer in convolutions
            conversions = max(1, 2 * chain[image] - 1) if breaks_chain else 1
            meets_float = image.writer is None or not written.keys() >= set(image.value.consumers())
            if around(image):
                time = conversions * image.statistics.elements * leave
                yield Link(units_of(ends), 0, time, meets_float)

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
        """Return a weight's loss: as measured in its first scheme, by the square of the step."""
        layer, first = choice.layer, self._first[choice.layer]
        if layer in self._suspects and choice.scheme == first:
            return 1
        loss = self._evidence.weight_loss.get(layer.weight_key, self._usual)
        return loss * (first.steps / choice.scheme.steps) ** 2 * (1 + choice.is_integer_product)

    def _time(self, choice: Choice) -> float:
        layer, kernel, passes = choice.layer, choice.scheme.kernel, self._target.element_costs
        work = self._evidence.multiply_adds(layer)
        if self._decodes and not str(layer.input.name).startswith(ENCODER):
            work *= passes.read_weight
        if choice.refusal is not None or kernel is Kernel.FLOAT:
            return work
        time = work * self._target.costs[layer.spec.priced_as, kernel]
        if (activation := self._evidence.inputs.get(layer)) is None or activation.is_image:
            return time
        elements = activation.statistics.elements / len(activation.readers)
        time += elements * passes.scale * (choice.smoothing is not None)
        if kernel is Kernel.STATIC_INT8:
            # The runtime fuses a bias into a product with a dynamic range, but not a static one.
            outputs = self._evidence.multiply_adds(layer) / layer.inner_size * _adds_bias(choice)
            time += outputs * passes.scale - elements * passes.find_range
        return time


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


def _adds_bias(choice: Choice) -> bool:
    readers = choice.node.outputs[0].consumers()
    return choice.layer.bias is not None or any(node.op_type == "Add" for node in readers)
