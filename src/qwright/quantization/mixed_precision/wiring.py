"""Which choice of type decides each place where a float32 value is written or read."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, MICROSOFT, Q, attribute, operator
from qwright.graph.randomness import RANDOM_OPERATORS
from qwright.graph.walk import nodes_under, subgraphs
from qwright.runtime.emulation import element_types
from qwright.shapes import Shapes
from qwright.shapes.facts import Kind
from qwright.targets import Target

Unit: TypeAlias = Hashable  # a node, or one of the values that an If, Loop or Scan passes on
INTERFACE, FIXED = "interface", "fixed"  # units that are always float32

_READS_ANY_TYPE = ("Cast", "Shape", "Size")
_ONLY_FLOAT32 = {*RANDOM_OPERATORS, "BitCast", "EyeLike"}  # runtimes lack the last in 16 bits
# onnx has no schema for these. Each runs in float16, but for the inputs and outputs listed.
_CONTRIB: dict[str, tuple[Sequence[int], Sequence[int]]] = {
    "SimplifiedLayerNormalization": ((), (1,)),
    f"{MICROSOFT}.SkipLayerNormalization": ((), (1, 2)),
    f"{MICROSOFT}.SkipSimplifiedLayerNormalization": ((), (1, 2)),
    f"{MICROSOFT}.GroupQueryAttention": ((12, 13), ()),
} | {
    f"{MICROSOFT}.{name}": ((), ())
    for name in (
        *("Attention", "MultiHeadAttention", "RotaryEmbedding", "EmbedLayerNormalization"),
        *("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "BiasAdd", "BiasSplitGelu"),
        *("FusedMatMul", "FusedConv", "MatMulNBits", "GatherBlockQuantized"),
    )
}
# Coordinates and counts, which runtimes take only in float32 though the schema allows more.
_FLOAT32_INPUTS = {"Resize": (1, 2), "OneHot": (0, 1), "Dropout": (1,)}


@dataclass(frozen=True)
class Slot:
    unit: Unit
    holder: ir.Node | ir.Graph  # whose input, or output, it is
    index: int

    @property
    def value(self) -> ir.Value | None:
        holder = self.holder
        return (holder.inputs if isinstance(holder, ir.Node) else holder.outputs)[self.index]

    def connect(self, value: ir.Value) -> None:
        if isinstance(self.holder, ir.Node):
            self.holder.replace_input_with(self.index, value)
        else:
            self.holder.outputs[self.index] = value


class Wiring:
    def __init__(self, model: ir.Model, half: ir.DataType, target: Target) -> None:
        self._opsets, self._half, self._target = model.opset_imports, half, target
        self.shapes = Shapes(model)
        types = element_types(model, self.shapes)
        self.floats = {value for value, dtype in types.items() if dtype == ir.DataType.FLOAT}
        self._typed = types.keys()
        self.writer: dict[ir.Value, Unit] = {}  # constants have none: they are stored as needed
        self.readers: dict[ir.Value, list[Slot]] = defaultdict(list)
        self.nodes: dict[Unit, ir.Node] = {}
        self.lacking: dict[Unit, str] = {}  # why a unit has no 16-bit form
        self._write(model.graph.inputs, INTERFACE)
        for node in nodes_under(model.graph):
            if subgraphs(node):
                self._wire_bodies(node)
            elif not node.outputs or constant_tensor(node.outputs[0]) is None:
                self._wire(node)
        for index in range(len(model.graph.outputs)):
            self._read(Slot(INTERFACE, model.graph, index))

    def is_tensor(self, value: ir.Value) -> bool:
        """Return whether it is a tensor, since nothing else can be cast."""
        return self.shapes[value].kind is Kind.TENSOR

    def _wire(self, node: ir.Node) -> None:
        values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
        if self.floats.isdisjoint(values):
            return
        inputs, outputs = self._free_places(node)
        reads = [] if operator(node) in _READS_ANY_TYPE else range(len(node.inputs))
        written = [index for index, value in enumerate(node.outputs) if value in self.floats]
        first = [(i, inputs) for i in reads if node.inputs[i] in self.floats][:1]
        main = [(index, outputs) for index in written][:1] or first
        if not main:
            return
        self.nodes[node] = node
        if not (main[0][0] in main[0][1] and all(value in self._typed for value in values)):
            self.lacking[node] = f"{node.op_type} has no {self._half.numpy().name} form here"
        for index in reads:
            self._read(Slot(node if index in inputs else FIXED, node, index))
        for index in written:
            self._write([node.outputs[index]], node if index in outputs else FIXED)

    def _free_places(self, node: ir.Node) -> tuple[set[int], set[int]]:
        """The inputs and outputs that can take the 16-bit type."""
        name = operator(node)
        inputs, outputs = set(range(len(node.inputs))), set(range(len(node.outputs)))
        if self._target_lacks_half(name):
            return set(), set()
        if name in _CONTRIB and self._half == ir.DataType.FLOAT16:
            return inputs.difference(_CONTRIB[name][0]), outputs.difference(_CONTRIB[name][1])
        # A quantizer's steps would move with its scale. Blocked weights' scales are made to fit.
        is_quantizer = name == Q or (name == DQ and not attribute(node, "block_size"))
        version = self._opsets.get(node.domain, 0)
        is_known = not node.domain and onnx.defs.has(node.op_type, version)
        is_batched_scan = name == "Scan" and version < 9
        if is_quantizer or is_batched_scan or name in _ONLY_FLOAT32 or not is_known:
            return set(), set()
        schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        wanted = f"({self._half.numpy().name})"

        def free(
            places: set[int], formal: Sequence[onnx.defs.OpSchema.FormalParameter]
        ) -> set[int]:
            return {
                i for i in places if any(wanted in t for t in formal[min(i, len(formal) - 1)].types)
            }

        inputs = free(inputs, schema.inputs).difference(_FLOAT32_INPUTS.get(name, ()))
        return inputs, free(outputs, schema.outputs)

    def _target_lacks_half(self, name: str) -> bool:
        """Return whether the node would leave a GPU for the CPU in 16 bits."""
        target = self._target
        return target.takes(name, "float32") and not target.takes(name, self._half.numpy().name)

    def _wire_bodies(self, node: ir.Node) -> None:
        """Give each value one unit on its way into, around and out of a body."""
        has_form = 0 in self._free_places(node)[1]
        bodies, ports = subgraphs(node), _ports(node) if has_form else {}

        def unit(side: str, index: int) -> Unit:
            if (side, index) not in ports:
                return FIXED
            self.nodes[port := (node, ports[side, index])] = node
            return port

        for index, given in enumerate(node.inputs):
            if given in self.floats:
                self._read(Slot(unit("input", index), node, index))
        written = [("output", node.outputs), *(("body input", body.inputs) for body in bodies)]
        for side, values in written:
            for index, value in enumerate(values):
                if value in self.floats:
                    self._write([value], unit(side, index))
        for body in bodies:
            for index, value in enumerate(body.outputs):
                if value in self.floats:
                    self._read(Slot(unit("body output", index), body, index))

    def _read(self, slot: Slot) -> None:
        if (value := slot.value) is not None and value in self.floats:
            self.readers[value].append(slot)

    def _write(self, values: Sequence[ir.Value], unit: Unit) -> None:
        fed = (v for v in values if v in self.floats and constant_tensor(v) is None)
        self.writer |= dict.fromkeys(fed, unit)

    def units_at(self, value: ir.Value) -> Iterator[Unit]:
        if value in self.writer:
            yield self.writer[value]
        yield from (slot.unit for slot in self.readers.get(value, ()))


def _ports(node: ir.Node) -> Mapping[tuple[str, int], Hashable]:
    """Return a key for each place, equal where the value is. Scanned inputs have negative ones."""
    name, ports = operator(node), dict[tuple[str, int], Hashable]()
    if name not in ("If", "Loop", "Scan"):
        return ports
    for index in range(len(node.outputs)):
        ports["output", index] = ports["body output", index + (name == "Loop")] = index
    first = {"If": 1, "Loop": 2, "Scan": 0}[name]
    carried = len(node.inputs) - attribute(node, "num_scan_inputs", 0)
    for index in range(first, len(node.inputs)):
        key = index - first if index < carried else -1 - index
        ports["input", index] = ports["body input", index] = key
    return ports
