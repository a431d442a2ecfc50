"""A huge negative constant that only hides scores from a Softmax can be clamped."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import MICROSOFT, MOVES_DATA, attribute, operator, required
from qwright.graph.walk import subgraphs
from qwright.graph.weights import chunks, deferred
from qwright.kernels.formats import Array
from qwright.rewrite.editor import Editor

_CARRIERS = MOVES_DATA | {"Add", "Sum", "Sub", "Mul", "Where", "Max", "Min", "Concat", "Trilu"}
_CARRIERS |= {"Cast", "Pad", "ScatterND", "ScatterElements", "GatherND", "ConstantOfShape"}
_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
_ENDS = {"Softmax", "Shape", "Size", "Attention", *(f"{MICROSOFT}.{name}" for name in _ATTENTION)}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_FEWEST_FLOORS, _MOST_FLOORS = 0.01, 2  # between which a clamped mask still hides, and is finite


@dataclass
class Masks:
    uses: set[tuple[ir.Node, int]] = field(default_factory=set)  # -1: ConstantOfShape's filling
    values: set[ir.Value] = field(default_factory=set)  # all that may hold such a constant


def find_masks(model: ir.Model, floor: float, *, infinite: bool = False) -> Masks:
    """Find the masks under `floor` and, if asked, -inf. Those that meet count all or not at all."""
    flow = _Flow(floor, infinite)
    flow.visit(model.graph)
    spoiled, pending = set[ir.Value](), flow.escapes
    while pending:
        if (value := pending.pop()) not in spoiled:
            spoiled.add(value)
            pending += flow.neighbours[value]
    uses = {use for use, value in flow.uses.items() if value not in spoiled}
    return Masks(uses, flow.held.keys() - spoiled)


def clamp_masks(masks: Masks, floor: float, edit: Editor, *, infinite: bool = False) -> None:
    def clamped(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        def compute() -> Array:
            array = tensor.numpy()
            is_low = (array < floor) & (np.isfinite(array) | infinite)
            return np.where(is_low, array.dtype.type(floor), array)

        return deferred(compute, tensor.dtype, tensor.shape.numpy())

    made: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}
    for node, index in sorted(masks.uses, key=lambda use: (edit.position(use[0]), use[1])):
        if index < 0:
            edit.set_attribute(node, "value", clamped(attribute(node, "value")))
            continue
        value = required(node, index)
        if (value, node.graph) not in made and (tensor := constant_tensor(value)) is not None:
            made[value, node.graph] = edit.constant(node, clamped(tensor), f"{value.name}_clamped")
        edit.set_input(node, index, made[value, node.graph])


def constants_of(node: ir.Node) -> Iterator[tuple[int, ir.TensorProtocol]]:
    for index, value in enumerate(node.inputs):
        if (tensor := constant_tensor(value)) is not None:
            yield index, tensor
    if operator(node) == "ConstantOfShape" and (filling := attribute(node, "value")) is not None:
        yield -1, filling


@dataclass(frozen=True)
class _Held:
    constants: frozenset[float]  # as they were before clamping
    multiple: float  # of the floor, at worst


class _Flow:
    """Where huge negative constants go, and where a clamp would show."""

    def __init__(self, floor: float, infinite: bool) -> None:
        self._is_counted = np.isreal if infinite else np.isfinite
        self._floor, self._stored = floor, dict[ir.Value | None, _Held | None]()
        self.held: dict[ir.Value, _Held] = {}
        self.neighbours: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self.uses: dict[tuple[ir.Node, int], ir.Value] = {}  # with a value that shares its fate
        self.escapes: list[ir.Value] = []

    def visit(self, graph: ir.Graph, *, is_branch: bool = False) -> None:
        for node in graph:
            name, bodies = operator(node), subgraphs(node)
            for body in bodies:
                self.visit(body, is_branch=name == "If")
            if name == "If":
                for index, result in enumerate(node.outputs):
                    self._join(result, [body.outputs[index] for body in bodies], [], max)
            elif name in _CARRIERS and attribute(node, "to", 1) == ir.DataType.FLOAT:
                self._carry(node)
            elif name in _COMPARISONS:
                self._compare(node)
            elif name not in _ENDS:
                self.escapes += (value for value in node.inputs if value in self.held)
        if not is_branch:
            self.escapes += (value for value in graph.outputs if value in self.held)

    def _carry(self, node: ir.Node) -> None:
        name, starts, factor = operator(node), [], 1.0
        for index, tensor in constants_of(node):
            if low := self._low(node, index, tensor):
                self.uses[node, index] = node.outputs[0]
                starts.append(low)
            elif name == "Mul" and any(value in self.held for value in node.inputs):
                factor = float(np.abs(tensor.numpy()).max(initial=0))

        def combine(multiples: Sequence[float]) -> float:
            if name == "Mul":
                return multiples[0] * factor if len(multiples) == 1 else math.inf
            if name == "Max" and starts:  # which bounds a sum of masks
                return 1
            return sum(multiples) if name in ("Add", "Sum", "Sub") else max(multiples)

        for result in node.outputs:
            self._join(result, node.inputs, starts, combine)
        if len(node.outputs) > 1 and starts:
            self._link(node.outputs[0], node.outputs[1:])

    def _join(
        self,
        result: ir.Value,
        sources: Sequence[ir.Value | None],
        starts: Sequence[_Held],
        combine: Callable[[Sequence[float]], float],
    ) -> None:
        carrying = [value for value in sources if value is not None and value in self.held]
        if parts := [*starts, *(self.held[value] for value in carrying)]:
            multiple = combine([part.multiple for part in parts])
            constants = frozenset(x for part in parts for x in part.constants)
            self.held[result] = _Held(constants, multiple)
            self._link(result, carrying)
            if not _FEWEST_FLOORS <= multiple <= _MOST_FLOORS:
                self.escapes.append(result)

    def _link(self, value: ir.Value, others: Sequence[ir.Value]) -> None:
        for other in others:
            self.neighbours[value].append(other)
            self.neighbours[other].append(value)

    def _compare(self, node: ir.Node) -> None:
        """The mask's own constant is clamped with it. Another as low would become equal to it."""
        for place, value in enumerate(node.inputs):
            if value is None or value not in self.held:
                continue
            tensor = constant_tensor(node.inputs[1 - place])
            low = None if tensor is None else self._low(node, 1 - place, tensor)
            if tensor is None or (low and low.constants != self.held[value].constants):
                self.escapes.append(value)
            elif low:
                self.uses[node, 1 - place] = value

    def _low(self, node: ir.Node, index: int, tensor: ir.TensorProtocol) -> _Held | None:
        source = node.outputs[0] if index < 0 else node.inputs[index]
        if source not in self._stored:
            parts = chunks(tensor) if tensor.dtype == ir.DataType.FLOAT else ()
            lowest = min(
                (float(x.min(initial=0, where=self._is_counted(x))) for x in parts), default=0
            )
            self._stored[source] = _Held(frozenset({lowest}), 1) if lowest < self._floor else None
        return self._stored[source]
