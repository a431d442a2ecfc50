"""The tensors that get quantized: each product's input, and the tensors between convolutions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import operand, operator, producer, reader_count, required
from qwright.graph.units import NodeUnit
from qwright.kernels.blocks import BlockFormat
from qwright.quantization.calibration.sequential import observable_nodes
from qwright.quantization.calibration.statistics import ChannelStatistics
from qwright.quantization.layers import Layer
from qwright.quantization.rows import Rows
from qwright.quantization.schemes import fast_8_bit_blocks
from qwright.rewrite.patterns import is_private
from qwright.targets import Kernel

# Operators that have integer kernels, and so can stay quantized between two convolutions.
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
IMAGE = Rows((1,))
_BOUNDED = dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0.0, 1.0)) | {"Tanh": (-1.0, 1.0)}


@dataclass(eq=False)
class Activation:
    value: ir.Value
    is_image: bool  # a convolution reads or writes it
    rows: Rows = field(default_factory=Rows)
    readers: list[Layer] = field(default_factory=list)
    writer: ir.Node | None = None  # the convolution or connector that gives it quantized
    is_shared: bool = False  # all that read it get it quantized, whatever writes it
    holds_mask: bool = False  # so its range must cover the positions that the mask hides
    pooled_from: "Activation | None" = None  # MaxPool keeps its input's scale
    statistics: ChannelStatistics = field(default_factory=ChannelStatistics)

    @property
    def bounds(self) -> tuple[float, float]:
        """The values that no sample can pass. A Q can do the work of a Clip only within those."""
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
    def fast_blocks(self) -> BlockFormat | None:
        """The blocks in which 8-bit MatMulNBits would quantize it."""
        is_product = self.readers and not (self.is_image or self.is_shared)
        return fast_8_bit_blocks(self.readers[0].inner_size) if is_product else None

    @property
    def can_be_centred(self) -> bool:
        """Whether an Add after each reader can give back what is taken from its input."""
        return all(Kernel.BLOCKED in layer.weight.kernels for layer in self.readers)

    @property
    def decider(self) -> "Activation":
        """The activation whose range it has."""
        return self if self.pooled_from is None else self.pooled_from.decider


def product_inputs(layers: Iterable[Layer]) -> list[Activation]:
    """Return the inputs of these products. A residual stream that shares one stays in float."""
    found: dict[tuple[ir.Value, Rows], Activation] = {}
    for layer in layers:
        value, rows = layer.input, layer.weight.rows or Rows()
        found.setdefault((value, rows), Activation(value, False, rows)).readers.append(layer)
    return list(found.values())


def clamped_output(node: ir.Node) -> ir.Value:
    """Return a node's output after any Relu or Clip, whose work an integer kernel's Q does."""
    return (NodeUnit.around(node).clamps or [node])[-1].outputs[0]


def images_between(graph: ir.Graph, layers: Sequence[Layer]) -> list[Activation]:
    """Return the tensors that these convolutions read or write, or that lie between two of them."""
    convolutions = {layer.node: layer for layer in layers}
    writers: dict[ir.Value, ir.Node] = {}
    for node in observable_nodes(graph):
        joins = operator(node) in _CONNECTORS and len(node.outputs) == 1
        is_integer = node in convolutions or (
            joins and all(v in writers and v.graph is node.graph for v in node.inputs)
        )
        if is_integer:
            writers[clamped_output(node)] = node
    found: dict[ir.Value, Activation] = {}
    for value, node in reversed(writers.items()):
        if node not in convolutions and value not in found:
            continue
        found.setdefault(value, Activation(value, True, IMAGE)).writer = node
        for source in [required(node)] if node in convolutions else filter(None, node.inputs):
            image = found.setdefault(source, Activation(source, True, IMAGE))
            image.readers += [convolutions[node]] if node in convolutions else []
    for image in found.values():
        if image.writer is not None and image.writer.op_type == "MaxPool":
            image.pooled_from = pooled = found[required(image.writer)]
            if is_private(pooled.value):
                pooled.readers = image.readers
    return list(reversed(found.values()))


def can_be_equalized(image: Activation) -> bool:
    """Return whether the convolutions around it can absorb a factor for each channel."""
    if image.writer is None or image.writer.op_type != "Conv" or not image.readers:
        return False
    read = required(image.readers[0].node)
    only_by_them = reader_count(read) == len(image.readers) and not read.is_graph_output()
    by_channel = all(layer.is_depthwise or layer.groups == 1 for layer in image.readers)
    clamps = NodeUnit.around(image.writer).clamps
    return only_by_them and by_channel and all(clamp.op_type == "Relu" for clamp in clamps)
