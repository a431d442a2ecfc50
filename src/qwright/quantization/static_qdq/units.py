"""The nodes that will read and write quantized tensors, and the tensors between them."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import DQ, MOVES_DATA, Q, operand, operator, producer, required
from qwright.graph.units import NodeUnit
from qwright.graph.walk import nodes_under, subgraphs
from qwright.quantization.calibration.activations import IMAGE, Activation
from qwright.quantization.layers import Layer
from qwright.quantization.plan import KEPT
from qwright.quantization.rows import Rows
from qwright.quantization.settings import Settings
from qwright.quantization.static_qdq.mixed_scales import MIXED_SCALES
from qwright.shapes import Shapes

KEEPS_SCALE = MOVES_DATA | {"MaxPool", "GatherElements"}
_OTHER_INPUTS_ARE_OPTIONS = KEEPS_SCALE | {"Resize", "Pad", "Clip"}
_PICK_BY_VALUE = ("NonMaxSuppression", "NonZero", "Unique", "Compress")
_OPEN_SHAPE = "it follows an operator whose output has no fixed shape"
_IN_A_BODY = "it lies inside an If, a Loop or a Scan, where activations stay in float"
_TAKE_IN_A_CLAMP = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization")


class Units:
    """A tensor has the scale of its root: the same tensor, before any node that only moves it."""

    def __init__(
        self, model: ir.Model, settings: Settings, mixed: Collection[ir.Node] = ()
    ) -> None:
        self.mixed = mixed
        self.shapes = Shapes(model)
        self.results: dict[ir.Node, list[ir.Value]] = {}  # in the graph's order
        self.refusals: dict[ir.Node, str] = {}
        self.unsupported: set[ir.Node] = set()  # of those, the ones that the target cannot quantize
        self.inside_bodies: dict[ir.Node, str] = {}
        self.root: dict[ir.Value, ir.Value] = {}
        self.writer: dict[ir.Value, ir.Node] = {}
        absorbed: set[ir.Node] = set()
        picked: set[ir.Value | None] = set()
        for node in model.graph:
            for inner in (inner for body in subgraphs(node) for inner in nodes_under(body)):
                if self.data_inputs(inner) and operator(inner) not in (Q, DQ, "Shape", "Size"):
                    self.inside_bodies[inner] = _IN_A_BODY
            if operator(node) in _PICK_BY_VALUE or not picked.isdisjoint(node.inputs):
                picked.update(node.outputs)
            inputs = [required(node, index) for index in self.data_inputs(node)]
            if node in absorbed or not inputs or operator(node) in (Q, DQ, "Shape", "Size"):
                continue
            refusal = MIXED_SCALES if node in mixed else _refusal(node, inputs, settings)
            if refusal := refusal or (_OPEN_SHAPE if node.outputs[0] in picked else None):
                self.refusals[node] = refusal
                if not settings.target.codes_for(operator(node)):
                    self.unsupported.add(node)
                continue
            clamps = _clamps_from_zero(node)
            absorbed.update(clamps)
            self.results[node] = [v for v in (clamps or [node])[-1].outputs if self._is_real(v)]
            for value in self.activations(node):
                self.root.setdefault(value, value)
            for value in self.results[node]:
                self.writer[value] = node
                self.root[value] = self.root[inputs[0]] if self.only_moves(node) else value

    def leave_out(self, nodes: Sequence[ir.Node], reason: str) -> None:
        """Leave these in float. Their neighbours keep the scales that they had."""
        for node in nodes:
            self.refusals[node] = reason
            for value in self.results.pop(node):
                del self.writer[value]

    def data_inputs(self, node: ir.Node) -> list[int]:
        inputs = node.inputs[:1] if operator(node) in _OTHER_INPUTS_ARE_OPTIONS else node.inputs
        return [index for index, value in enumerate(inputs) if value and self._is_real(value)]

    def activations(self, node: ir.Node) -> Iterator[ir.Value]:
        values = (required(node, index) for index in self.data_inputs(node))
        return (value for value in values if constant_tensor(value) is None)

    def only_moves(self, node: ir.Node) -> bool:
        return operator(node) in KEEPS_SCALE and constant_tensor(node.inputs[0]) is None

    def activations_with(self, layers: Mapping[ir.Node, Layer]) -> list[Activation]:
        """Return an activation for each root, with those of these layers that read it."""
        found = []
        for value in dict.fromkeys(self.root.values()):
            direct = [layers[n] for n, index in value.uses() if index == 0 and n in layers]
            readers = [layer for layer in direct if layer.window] or direct
            is_image = bool(readers and readers[0].window)
            rows, writer = IMAGE if is_image else Rows(), self.writer.get(value)
            found.append(Activation(value, is_image, rows, readers, writer, is_shared=True))
        return found

    def _is_real(self, value: ir.Value) -> bool:
        return bool(value.name) and self.shapes[value].dtype == ir.DataType.FLOAT


def _refusal(node: ir.Node, inputs: Sequence[ir.Value], settings: Settings) -> str | None:
    if settings.keeps(node):
        return KEPT
    if any(producer(value, DQ) for value in inputs):
        return "it reads a tensor that is quantized already"
    if not settings.target.codes_for(operator(node)):
        return f"the {settings.target.name} target has no quantized form of {node.op_type}"
    return None


def _clamps_from_zero(node: ir.Node) -> list[ir.Node]:
    """Return the Relus and Clips after a node whose work a range from 0 does."""
    clamps = []
    for clamp in NodeUnit.around(node).clamps if operator(node) in _TAKE_IN_A_CLAMP else ():
        low, high = operand(clamp, 1), operand(clamp, 2)
        is_fixed = high is None or constant(high) is not None
        if clamp.op_type == "Clip" and not (constant(low) == 0 and is_fixed):
            break
        clamps.append(clamp)
    return clamps
