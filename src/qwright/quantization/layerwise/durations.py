"""Predict the time of one run for each way to compute a layer, and for the tensors between."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from qwright.quantization.calibration.activations import Activation
from qwright.quantization.layers import Layer
from qwright.quantization.layerwise.convolutions import around
from qwright.quantization.layerwise.evidence import Evidence
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.settings import Settings
from qwright.quantization.timing.graphs import graph_time
from qwright.quantization.timing.layers import MatrixProduct, Work
from qwright.quantization.timing.sizes import Sizes
from qwright.runtime.joining import ENCODER
from qwright.runtime.signature import InputRole
from qwright.runtime.signature.inputs import read_inputs
from qwright.targets import Kernel
from qwright.targets.costs import Costs


class Edge(NamedTuple):
    """A tensor that is converted if only some of these convolutions compute in integers."""

    nodes: Sequence[ir.Node]
    time: Callable[[Costs], float]
    meets_float: bool  # a float operator reads or writes it, so it is converted if any of them do


class _Runs(NamedTuple):
    work: Work | None
    times: float  # in one run of the model


class Durations:
    def __init__(
        self, plan: Plan, model: ir.Model, sizes: Sizes, evidence: Evidence, settings: Settings
    ) -> None:
        self._graph, self._sizes, self._evidence = model.graph, sizes, evidence
        self._tables = settings.target.costs
        # A model with a cache spends its time on one token after another.
        has_cache = any(x.role is InputRole.CACHE for x in read_inputs(model).values())
        self._decodes = (settings.decodes or has_cache) and not settings.latency_at
        self._runs = {choice.layer: self._runs_of(choice.layer) for choice in plan.choices}
        self._readers = Counter(c.layer.input for c in plan.choices if c.is_integer_product)
        self._connected = Counter[ir.Node]()  # the elements of integer sums, by who writes them
        self.edges = list(self._edges())

    def mean(self, time: Callable[[Costs], float]) -> float:
        """Return a time over all the target's processors."""
        return statistics.fmean(map(time, self._tables)) if self._tables else 0

    def of(self, choice: Choice) -> float:
        if not self._tables:
            return self._evidence.multiply_adds(choice.layer)
        return self.mean(lambda costs: self.on(costs, choice))

    def on(self, costs: Costs, choice: Choice) -> float:
        work, times = self._runs[choice.layer]
        return 0 if work is None else times * self._once(costs, choice, work)

    def of_float_model(self, costs: Costs) -> float:
        """The layers alone may come to more, since they need no shapes and count each iteration."""
        layers = sum(times * work.in_float(costs) for work, times in self._runs.values() if work)
        return max(layers, graph_time(self._graph, self._sizes, costs))

    def _once(self, costs: Costs, choice: Choice, work: Work) -> float:
        kernel = Kernel.FLOAT if choice.refusal else choice.scheme.kernel
        if not isinstance(work, MatrixProduct):
            if kernel is Kernel.FLOAT:
                return work.in_float(costs)
            sums = self._connected[choice.node] * costs.integer_elementwise
            return work.in_integers(costs) + sums  # a float convolution would absorb those
        layer, blocks = choice.layer, choice.scheme.blocks
        output_pass = costs.node + work.rows * work.columns * costs.elementwise
        # The runtime fuses a bias into Gemm, MatMulNBits and a dynamic product, and no other.
        if kernel is Kernel.FLOAT:
            return work.in_float(costs) + output_pass * _is_added_to(layer)
        inputs, readers = work.rows * work.inner, max(1, self._readers[layer.input])
        passes = (choice.smoothing is not None) + (choice.shift is not None)
        time = passes * (costs.node + inputs * costs.elementwise) / readers
        time += output_pass * (choice.shift is not None)
        if blocks is not None:
            return time + sum(work.in_blocks(costs, bits, blocks.size) for bits in blocks.planes)
        quantizing = costs.quantize + costs.find_range * (kernel is Kernel.DYNAMIC_INT8)
        time += inputs * quantizing / readers
        has_bias = layer.bias is not None or _is_added_to(layer)
        time += output_pass * (kernel is Kernel.STATIC_INT8 and has_bias)
        return time + work.in_integers(costs)

    def _runs_of(self, layer: Layer) -> _Runs:
        """Rows follow from the shapes. Where those are not known, the samples tell."""
        seen = self._evidence.rows(layer) / self._evidence.sample_count * self._sizes.growth
        if layer.window:
            rows = self._sizes.elements(layer.node.outputs[0]) / layer.matrix.shape[1]
        else:
            rows = self._sizes.elements(layer.input) / layer.inner_size if layer.weight.rows else 0
        rows = rows or seen
        is_in_body = layer.node.graph is not self._graph and self._evidence.has_rows(layer)
        times = max(1, seen / rows) if is_in_body else 1
        if self._decodes and not (layer.window or str(layer.input.name).startswith(ENCODER)):
            rows, times = 1, times * rows
        return _Runs(layer.spec.work(layer, rows, self._sizes), times)

    def _edges(self) -> Iterator[Edge]:
        evidence = self._evidence
        by_value = {image.value: image for image in evidence.images}
        written = {image.writer: image for image in evidence.images if image.writer}
        convolutions = {layer.node: layer for layer in evidence.convolutions}
        for image in filter(around, evidence.images):
            nodes, readers = around(image), image.value.consumers()
            connectors = [x for x in readers if x in written and x not in convolutions]
            for node in connectors:  # each is integer only if all the convolutions around it are
                others = (by_value[value] for value in node.inputs if value in by_value)
                nodes += (x for other in (written[node], *others) for x in around(other))
            times = max(self._runs[convolutions[node]].times for node in around(image))
            elements = self._elements(image)
            if image.writer in convolutions:
                sums = (len(node.inputs) > 1 for node in connectors)
                self._connected[image.writer] += elements * any(sums)
            meets_float = image.writer is None or not written.keys() >= set(readers)
            time = _conversion(elements, times, unfuses=bool(connectors) or meets_float)
            yield Edge(list(dict.fromkeys(nodes)), time, meets_float)

    def _elements(self, image: Activation) -> int:
        seen = round(image.statistics.elements / self._evidence.sample_count * self._sizes.growth)
        return self._sizes.elements(image.value) or seen


def _conversion(elements: int, times: float, *, unfuses: bool) -> Callable[[Costs], float]:
    """Return the time between integers in NHWC and floats in NCHWc, either way.

    If it `unfuses`, an operator that a float convolution would have absorbed runs by itself.
    """

    def time(costs: Costs) -> float:
        each = (costs.quantize + costs.dequantize) / 2 + costs.byte_transpose + costs.reorder
        return times * (3 * costs.node + elements * (each + costs.elementwise * unfuses))

    return time


def _is_added_to(layer: Layer) -> bool:
    readers = layer.node.outputs[0].consumers()
    return layer.bias is None and any(node.op_type == "Add" for node in readers)
