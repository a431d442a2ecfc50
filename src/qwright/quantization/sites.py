"""The tensors that get quantized: each product's input, and the tensors between convolutions."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qwright.graph.operators import attribute, operator, reader_count, required
from qwright.graph.units import NodeUnit
from qwright.quantization.layers import Layer
from qwright.quantization.statistics import ChannelStatistics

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


@dataclass(eq=False)
class Site:
    value: ir.Value
    is_image: bool  # its channels lie on axis 1, and not on the last
    readers: list[Layer] = field(default_factory=list)
    writer: ir.Node | None = None  # the convolution or connector that gives it as codes
    fitted: ChannelStatistics = field(default_factory=ChannelStatistics)
    unseen: ChannelStatistics = field(default_factory=ChannelStatistics)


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
    for node in graph:
        joins = operator(node) in _CONNECTORS and len(node.outputs) == 1
        is_integer = node in convolutions or (joins and all(v in writers for v in node.inputs))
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
    return list(reversed(sites.values()))


def can_be_equalized(site: Site) -> bool:
    """Whether the convolution before it and the one after can absorb a factor for each channel."""
    if site.writer is None or site.writer.op_type != "Conv" or len(site.readers) != 1:
        return False
    clamps = NodeUnit.around(site.writer).clamps
    private = reader_count(site.value) == 1 and not site.value.is_graph_output()
    reader = site.readers[0]
    by_channel = attribute(reader.node, "group", 1) == 1 or reader.is_depthwise
    return private and by_channel and all(clamp.op_type == "Relu" for clamp in clamps)
