"""What is left of a model once ONNX Runtime has folded constants, foreseen without running it."""

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, MOVES_DATA, Q, is_understood, operator, producer, required
from qwright.graph.randomness import is_random
from qwright.graph.walk import nodes_under, subgraphs
from qwright.kernels.formats import Array
from qwright.shapes import Shapes

LARGEST_READ = 1 << 16  # elements: a scale for each channel, but never a big weight
_FOLDS_IN_FLOAT16 = MOVES_DATA | {"Cast", "Concat", "Constant", "ConstantOfShape", Q, DQ}


class Folded:
    """A view of the model, which it never changes."""

    def __init__(self, model: ir.Model) -> None:
        self.shapes = Shapes(model)
        self._gone: set[ir.Node] = set()
        self._computed: set[ir.Value] = set()
        every = list(nodes_under(model.graph))
        for node in every:
            if self._folds(node, model):
                self._gone.add(node)
                self._computed.update(node.outputs)
        for node in reversed(every):
            if self._feeds_only_folded(node):
                self._gone.add(node)
        self.nodes = [n for n in every if n not in self._gone and not self._is_skipped(n)]

    def is_constant(self, value: ir.Value) -> bool:
        return value in self._computed or constant_tensor(value) is not None

    def small_constant(self, value: ir.Value | None) -> Array | None:
        if value is None:
            return None
        if (tensor := constant_tensor(self.source(value))) is not None:
            return tensor.numpy() if tensor.size <= LARGEST_READ else None
        return self.shapes[value].static_values() if self.is_constant(value) else None

    def source(self, value: ir.Value) -> ir.Value:
        """The value before any nodes that the runtime drops."""
        while (node := value.producer()) is not None and self._is_skipped(node):
            value = required(node)
        return value

    def readers(self, value: ir.Value) -> list[ir.Node | None]:
        """None stands for the graph's caller."""
        found: list[ir.Node | None] = []
        pending = [value]
        while pending:
            value = pending.pop()
            found += [None] * value.is_graph_output()
            for node, _ in value.uses():
                if self._is_skipped(node):
                    pending.append(node.outputs[0])
                elif node not in self._gone:
                    found.append(node)
        return found

    def only_reader(self, value: ir.Value) -> ir.Node | None:
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 else None

    def _is_skipped(self, node: ir.Node) -> bool:
        if operator(node) == "Cast":
            dtype = self.shapes[required(node)].dtype
            return dtype is not None and dtype == self.shapes[node.outputs[0]].dtype
        if operator(node) == "Dropout":
            is_plain = len(node.inputs) < 3 and len(node.outputs) == 1  # no training mode, no mask
            return is_plain and not node.outputs[0].is_graph_output()
        return operator(node) == "Identity"

    def _folds(self, node: ir.Node, model: ir.Model) -> bool:
        name = operator(node)
        if name == "Shape":
            return self.shapes[required(node)].static_shape() is not None
        if name == DQ and not self._is_requantized_at_once(node):
            return False  # it is kept for a node unit
        if not all(self.is_constant(value) for value in node.inputs if value is not None):
            return False
        if name not in _FOLDS_IN_FLOAT16 and any(
            self.shapes[value].dtype == ir.DataType.FLOAT16 for value in node.outputs
        ):
            return False  # folding needs a CPU kernel, which few have for this type
        is_plain = not subgraphs(node) and not is_random(node, model.functions)
        return is_plain and is_understood(node, model.functions)

    def _is_requantized_at_once(self, dq: ir.Node) -> bool:
        """DQ -> X -> Q folds as one, if X reads nothing else that is computed."""
        middle = self.only_reader(dq.outputs[0])
        if middle is None or operator(self.only_reader(middle.outputs[0])) != Q:
            return False
        others = (v for v in middle.inputs if v is not None and v is not dq.outputs[0])
        return all(self.is_constant(v) and not producer(v, DQ) for v in others)

    def _feeds_only_folded(self, node: ir.Node) -> bool:
        readers = [reader for value in node.outputs for reader, _ in value.uses()]
        is_output = any(value.is_graph_output() for value in node.outputs)
        return bool(readers) and not is_output and self._gone.issuperset(readers)
