"""The time of a whole graph, float or quantized, as ONNX Runtime folds, fuses and lays it out.

A body counts once, an If as its slower branch, and a node of unknown shape for nothing.
"""

import enum

import onnx_ir as ir

from qwright.graph.operators import (
    DQ,
    RESHAPES,
    Q,
    attribute,
    operand,
    producer,
    reader_count,
    required,
)
from qwright.graph.units import NodeUnit
from qwright.graph.walk import subgraphs
from qwright.quantization.timing.layers import Convolution, MatrixProduct, Recurrence
from qwright.quantization.timing.sizes import Sizes
from qwright.targets.costs import Costs


class _Layout(enum.Enum):
    PLAIN = enum.auto()
    BLOCKED = enum.auto()  # NCHWc
    CHANNELS_LAST = enum.auto()  # NHWC


_FREE = RESHAPES | {"Identity", "Shape", "Size"}
_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish", "Sigmoid", "Tanh"}
_TRANSCENDENTAL = {"Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Erf", "Exp", "Sigmoid", "Tanh"}
_POOLS = {"MaxPool", "AveragePool", "GlobalAveragePool"}
_INTEGER_KERNELS = _POOLS | {"Conv", "Add", "Mul", "Concat", "Sigmoid", "LeakyRelu"}
_KEEP_LAYOUT = _ACTIVATIONS | _INTEGER_KERNELS | {"Sum", "Gelu", "QuickGelu", Q, DQ}
_PRODUCTS = {"MatMul", "Gemm", "FusedMatMul", "MatMulInteger", "MatMulNBits"}
_ATTENTION = {"Attention", "QAttention", "MultiHeadAttention"}


def graph_time(graph: ir.Graph, sizes: Sizes, costs: Costs) -> float:
    return sum(map(_Run(sizes, costs).time, graph))


class _Run:
    """Takes the nodes in their order."""

    def __init__(self, sizes: Sizes, costs: Costs) -> None:
        self._sizes, self._costs = sizes, costs
        self._folded: set[ir.Value] = set()
        self._fused: set[ir.Node] = set()  # into an earlier node
        self._layouts: dict[ir.Value, _Layout] = {}
        self._converted: set[tuple[ir.Value, _Layout]] = set()

    def time(self, node: ir.Node) -> float:
        given = [x for x in node.inputs if x is not None and not self._is_constant(x)]
        if bodies := subgraphs(node):
            return max(sum(map(self.time, body)) for body in bodies)
        if not (given and node.outputs):
            self._folded.update(node.outputs)
            return 0
        if node.op_type == "Conv":
            return self._convolution(node)
        layouts = {self._layouts.get(value, _Layout.PLAIN) for value in given}
        keeps = len(layouts) == 1 and node.op_type in _KEEP_LAYOUT
        layout = layouts.pop() if keeps and self._can_keep(node, *layouts) else _Layout.PLAIN
        self._layouts[node.outputs[0]] = layout
        converting = sum(self._conversion(value, layout) for value in given)
        is_free = node in self._fused and (keeps or not converting)
        return converting + (0 if is_free else self._own_time(node))

    def _can_keep(self, node: ir.Node, layout: _Layout) -> bool:
        if layout is _Layout.CHANNELS_LAST:
            return node.op_type not in _POOLS or self._is_integer(node)
        is_broadcast = len({self._sizes.shape(value) for value in node.inputs}) > 1
        return node.op_type not in (Q, DQ) and not (node.op_type in ("Add", "Mul") and is_broadcast)

    def _conversion(self, value: ir.Value, wanted: _Layout) -> float:
        layout = self._layouts.get(value, _Layout.PLAIN)
        if layout is wanted or (value, wanted) in self._converted:
            return 0
        self._converted.add((value, wanted))
        prices = {
            _Layout.BLOCKED: self._costs.reorder,
            _Layout.CHANNELS_LAST: self._costs.byte_transpose,
        }
        elements = self._sizes.elements(value)
        return sum(self._costs.node + elements * prices[x] for x in (layout, wanted) if x in prices)

    def _convolution(self, node: ir.Node) -> float:
        costs, output = self._costs, node.outputs[0]
        if (weight := self._sizes.shape(required(node, 1))) is None:
            return 0
        layer = Convolution.of(node, weight, self._sizes.elements(output) / weight[0])
        if self._is_integer(node):
            self._fuse_output(node)
            time, read = layer.in_integers(costs), _Layout.CHANNELS_LAST
            self._layouts[output] = read
        else:
            is_blocked = layer.is_blocked(costs)
            self._fuse(self._fuse(node, {"Add"}) if is_blocked else node, _ACTIVATIONS)
            self._layouts[output] = _Layout.BLOCKED if is_blocked else _Layout.PLAIN
            time = layer.in_float(costs)
            read = _Layout.PLAIN if layer.is_narrow(costs) else self._layouts[output]
        leaving = self._conversion(output, _Layout.PLAIN) if output.is_graph_output() else 0
        return time + self._conversion(required(node), read) + leaving

    def _own_time(self, node: ir.Node) -> float:
        name, costs, sizes = node.op_type, self._costs, self._sizes
        if name in _PRODUCTS:
            return self._product(node)
        if name in _ATTENTION:
            return self._attention(node)
        if name in ("LSTM", "DynamicQuantizeLSTM"):
            return self._lstm(node)
        output = node.outputs[0]
        is_absorbed = name == DQ and all(map(self._is_integer, output.consumers()))
        if is_absorbed and not output.is_graph_output():
            return 0
        is_reduction = name in _POOLS or name.startswith("Reduce")
        elements = sizes.elements(required(node) if is_reduction else output)
        if elements <= 8 and output.dtype != ir.DataType.FLOAT:  # arithmetic on shapes
            return 0
        return costs.node + elements * self._element_cost(node)

    def _element_cost(self, node: ir.Node) -> float:
        name, costs = node.op_type, self._costs
        if name in _INTEGER_KERNELS and self._is_integer(node):
            self._fuse_output(node)
            return costs.integer_elementwise
        if name == "Erf":  # the runtime makes one Gelu of it and its neighbours
            self._fuse(self._fuse(self._fuse(node, {"Add"}), {"Mul"}), {"Mul"})
        if name in _TRANSCENDENTAL:
            return costs.transcendental
        is_residual = name == "Add" and all(
            len(self._sizes.shape(x) or ()) == 3 for x in node.inputs
        )
        if name.startswith("Skip") or (
            is_residual and self._fuse(node, {"LayerNormalization"}) is not node
        ):
            return costs.skip_normalization
        if name.endswith("Normalization") and name != "BatchNormalization":
            return costs.normalization
        if name == "Transpose":  # which copies whole rows if the last axis stays
            order = attribute(node, "perm") or [1, 0]
            return costs.elementwise if order[-1] == len(order) - 1 else costs.transpose
        prices = {
            Q: costs.quantize,
            DQ: costs.dequantize,
            "DynamicQuantizeLinear": costs.find_range + costs.quantize,
            "Softmax": costs.softmax,
            "LogSoftmax": costs.softmax,
        }
        return 0 if name in _FREE else prices.get(name, costs.elementwise)

    def _product(self, node: ir.Node) -> float:
        name, costs, sizes = node.op_type, self._costs, self._sizes
        left, output = sizes.shape(required(node)), sizes.shape(node.outputs[0])
        if not (left and output):
            return 0
        inner = left[-2 if attribute(node, "transA") and len(left) > 1 else -1]
        layer = MatrixProduct(sizes.elements(node.outputs[0]) / output[-1], inner, output[-1])
        if name == "MatMulNBits":
            self._fuse(node, {"Add"})
            return layer.in_blocks(costs, attribute(node, "bits", 4), attribute(node, "block_size"))
        if name == "MatMulInteger":
            self._fuse(self._fuse(self._fuse(node, {"Cast"}), {"Mul"}), {"Add"})
            return layer.in_integers(costs)
        if self._is_integer(node):
            self._fuse_output(node)
            return layer.in_integers(costs)
        if self._is_constant(right := required(node, 1)):
            return layer.in_float(costs)
        work = layer.rows * layer.columns * (inner * costs.multiply_add + costs.output)
        return costs.node + work + sizes.elements(right) * costs.packing

    def _attention(self, node: ir.Node) -> float:
        costs, query = self._costs, self._sizes.shape(required(node))
        if query is None or len(query) != 3:
            return 0
        (batch, queries, width), time = query, costs.node
        keys = self._sizes.elements(operand(node, 1)) / batch / width or queries
        if node.op_type != "MultiHeadAttention":  # it has its own projections
            keys, layer = queries, MatrixProduct(batch * queries, width, 3 * width)
            time = (layer.in_float if node.op_type == "Attention" else layer.in_integers)(costs)
        scores: float = attribute(node, "num_heads", 1) * (costs.softmax + costs.output)
        copies = (
            batch * width * (2 * keys * costs.packing + 2 * (keys + queries) * costs.elementwise)
        )
        return time + copies + batch * queries * keys * (2 * width * costs.multiply_add + scores)

    def _lstm(self, node: ir.Node) -> float:
        costs, given = self._costs, self._sizes.shape(required(node))
        weight = self._sizes.shape(required(node, 2))
        if given is None or weight is None:
            return 0
        (steps, batch, inner), directions, hidden = given, weight[0], min(weight[1:])
        parts = (
            MatrixProduct(steps * batch, inner, directions * 4 * hidden),
            Recurrence(steps * directions, batch, hidden),
        )
        return sum((x.in_float if node.op_type == "LSTM" else x.in_integers)(costs) for x in parts)

    def _is_constant(self, value: ir.Value) -> bool:
        return value.is_initializer() or value in self._folded

    def _is_integer(self, node: ir.Node) -> bool:
        """Return whether the runtime fuses it with the DQ nodes before it."""
        if not (node.inputs and all(producer(x, DQ) for x in node.inputs[:2])):
            return False
        has_output = node.op_type in _INTEGER_KERNELS and NodeUnit.around(node).output is not None
        return has_output or node.op_type in ("MatMul", "Gemm")

    def _fuse_output(self, node: ir.Node) -> None:
        if (unit := NodeUnit.around(node)).output is not None:
            self._fused.update((*unit.clamps, unit.output))

    def _fuse(self, node: ir.Node, operators: set[str]) -> ir.Node:
        """Fuse a node's only reader into it, if it is one of these. Return the last of the two."""
        output = node.outputs[0]
        if reader_count(output) == 1 and (reader := output.consumers()[0]).op_type in operators:
            self._fused.add(reader)
            return reader
        return node
