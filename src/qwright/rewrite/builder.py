"""A short way to write the many nodes with which a rule computes shapes, masks and indices."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import op_with_list
from qwright.shapes.dim import Size

Operand: TypeAlias = ir.Value | bool | int | float | Sequence[int] | None
_TYPES: dict[type, str] = {bool: "bool", float: "float32"}
_AXES_ARE_INPUT_SINCE = {"ReduceSum": 13, "ReduceMax": 18, "ReduceMin": 18}


@dataclass(frozen=True)
class Builder:
    """Adds nodes before one node. Numbers become float32 constants, or else int64 ones."""

    edit: Editor
    before: ir.Node

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        inputs = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in operands]
        node = self.edit.add(self.before, op_type, inputs, **attributes)
        self.edit.lineage.assists(node)
        return node.outputs[0]

    def constant(self, numbers: bool | float | Sequence[int]) -> ir.Value:
        dtype = _TYPES.get(type(numbers), "int64")
        return self.edit.constant(self.before, np.array(numbers, dtype), "constant")

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        if not axes:
            return value
        return op_with_list(self.edit, self.before, "Unsqueeze", value, "axes", axes).outputs[0]

    def reduce(self, op_type: str, value: ir.Value, *axes: int, keepdims: int = 0) -> ir.Value:
        if self.edit.opset < _AXES_ARE_INPUT_SINCE[op_type]:
            return self(op_type, value, axes=axes, keepdims=keepdims)
        return self(op_type, value, axes, keepdims=keepdims)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        is_needed = list(order) != sorted(order)
        return self("Transpose", value, perm=order) if is_needed else value

    def shape(self, *sizes: Size) -> ir.Value:
        """Return these sizes as a tensor. Each is read from the first value that has it."""
        parts = []
        for size in sizes:
            if isinstance(size, int):
                parts.append(self.constant([size]))
            else:
                value, axis = next(self._holders(size))
                parts.append(self("Gather", self("Shape", value), [axis]))
        return self("Concat", *parts, axis=0)

    def knows(self, *sizes: Size) -> bool:
        """Whether `shape` can give these sizes here."""
        return all(isinstance(size, int) or any(self._holders(size)) for size in sizes)

    def branch(self, name: str, fill: Callable[["Builder"], ir.Value]) -> ir.Graph:
        return self.body(name, [], lambda inner: [fill(inner)])

    def body(
        self, name: str, inputs: Sequence[ir.Value], fill: Callable[["Builder"], list[ir.Value]]
    ) -> ir.Graph:
        edit = self.edit
        return edit.subgraph(self.before, name, inputs, lambda end: fill(Builder(edit, end)))

    def _holders(self, size: Size) -> Iterator[tuple[ir.Value, int]]:
        edit, graph = self.edit, self.before.graph
        assert graph is not None
        earlier = itertools.takewhile(lambda node: node is not self.before, graph)
        results = (value for node in earlier if not edit.is_erased(node) for value in node.outputs)
        for value in itertools.chain(graph.inputs, results):
            if value.name and size in (shape := edit.shapes.shape(value) or ()):
                yield value, shape.index(size)
