"""The tensors that get quantized: each product's input, and the tensors between convolutions."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import operand, operator, producer, reader_count, required
from qwright.graph.units import NodeUnit
from qwright.graph.walk import subgraphs
from qwright.quantization.layers import Layer
from qwright.quantization.statistics import ChannelStatistics
from qwright.rewrite.patterns import is_private
from qwright.runtime.taps import TAPPED_BODIES

# Operators that have integer kernels, and so need not leave the codes between two convolutions.
_CONNECTORS = (
    "Add",
    "Mul",
    "Concat",
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "Sigmoid",
    "LeakyRelu",
)
_BOUNDED = dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0.0, 1.0)) | {"Tanh": (-1.0, 1.0)}


@dataclass(eq=False)
class Site:
    value: ir.Value
    is_image: bool  # its channels lie on axis 1, and not on the last
    readers: list[Layer] = field(default_factory=list)
    writer: ir.Node | None = None  # the convolution or connector that gives it as codes
    is_shared: bool = False  # all that read it get the codes, whatever writes it
    holds_mask: bool = False  # so its range must cover the positions that the mask hides
    dtype: ir.DataType = ir.DataType.FLOAT  # where no reader shows it
    pooled_from: "Site | None" = None  # MaxPool runs on the codes as they are, so that one decides
    fitted: ChannelStatistics = field(default_factory=ChannelStatistics)

    @property
    def bounds(self) -> tuple[float, float]:
        """What no sample can pass. A Q can do the work of a Clip only within those."""
        value, low, high = self.value, -math.inf, math.inf
        while (node := producer(value, "Relu", "Clip")) is not None:
            ends = (constant(operand(node, index)) for index in (1, 2))
            least, most = (None if end is None else float(end.item()) for end in ends)
            low = low if least is None else max(low, least)
            high = high if most is None else min(high, most)
            value = required(node)
        least, most = _BOUNDED.get(operator(value.producer()), (low, high))
        return max(low, least), min(high, most)

    @property
    def decider(self) -> "Site":
        return self if self.pooled_from is None else self.pooled_from.decider


def observable_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        yield node
        for body in subgraphs(node) if operator(node) in TAPPED_BODIES else ():
            yield from observable_nodes(body)


def product_sites(layers: Iterable[Layer]) -> list[Site]:
    """Only the layers read the codes. A residual stream that shares the tensor stays in float."""
    sites: dict[ir.Value, Site] = {}
    for layer in layers:
        value = required(layer.node)
        sites.setdefault(value, Site(value, is_image=False)).readers.append(layer)
    return list(sites.values())


def clamped_output(node: ir.Node) -> ir.Value:
    """An integer kernel's Q does the work of the Relu or Clip after it."""
    return (NodeUnit.around(node).clamps or [node])[-1].outputs[0]


def image_sites(
    graph: ir.Graph, layers: Sequence[Layer], in_float: Collection[ir.Value] = ()
) -> list[Site]:
    """An integer convolution reads and writes codes, and so does what only joins two of them."""
    convolutions = {layer.node: layer for layer in layers}
    writers: dict[ir.Value, ir.Node] = {}
    for node in observable_nodes(graph):
        joins = operator(node) in _CONNECTORS and len(node.outputs) == 1
        is_integer = node in convolutions or (
            joins and all(v in writers and v.graph is node.graph for v in node.inputs)
        )
        if is_integer and (output := clamped_output(node)) not in in_float:
            writers[output] = node
    sites: dict[ir.Value, Site] = {}
    for value, node in reversed(writers.items()):
        if node not in convolutions and value not in sites:
            continue
        sites.setdefault(value, Site(value, is_image=True)).writer = node
        for source in [required(node)] if node in convolutions else filter(None, node.inputs):
            site = sites.setdefault(source, Site(source, is_image=True))
            site.readers += [convolutions[node]] if node in convolutions else []
    for site in sites.values():
        if site.writer is not None and site.writer.op_type == "MaxPool":
            site.pooled_from = source_site = sites[required(site.writer)]
            if is_private(source_site.value):
                source_site.readers = site.readers
    return list(reversed(sites.values()))


def can_be_equalized(site: Site) -> bool:
    """Whether the convolution before it and those after can absorb a factor for each channel."""
    if site.writer is None or site.writer.op_type != "Conv" or not site.readers:
        return False
    read = required(site.readers[0].node)
    only_by_them = reader_count(read) == len(site.readers) and not read.is_graph_output()
    by_channel = all(layer.is_depthwise or not layer.is_grouped for layer in site.readers)
    clamps = NodeUnit.around(site.writer).clamps
    return only_by_them and by_channel and all(clamp.op_type == "Relu" for clamp in clamps)
