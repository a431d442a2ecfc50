"""What rules may rely on."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import cast

import onnx_ir as ir

from qwright.graph.walk import captured, graphs_under
from qwright.shapes.dim import Size, equal, substitute, symbols
from qwright.shapes.engine import Engine, Scope
from qwright.shapes.facts import Fact, Shape


class Shapes:
    """Facts that rest on no assumption. Nodes made since are inferred when they are asked about."""

    def __init__(self, model: ir.Model) -> None:
        self._engine = Engine(model, certain=True)
        self._scopes: dict[ir.Graph | None, Scope] = {}
        for function in model.functions.values():
            scope = self._engine.run_alone(function)
            self._scopes |= dict.fromkeys(graphs_under(function.graph), scope)

    def __getitem__(self, value: ir.Value) -> Fact:
        if (fact := self._engine.scope.facts.get(value)) is not None:
            return fact
        scope = self._scopes.get(value.graph, self._engine.scope)
        pending = [value]
        while pending:
            node = pending[-1].producer()
            if pending[-1] in scope.facts or node is None:
                pending.pop()
            elif missing := [v for v in captured(node) if v.producer() and v not in scope.facts]:
                pending += missing
            else:
                self._engine.visit(node, scope.inner())
        return self._engine.fact(value, scope)

    def shape(self, value: ir.Value) -> Shape | None:
        return cast(Shape | None, self[value].shape)  # a tensor has a symbol in every gap

    def same_shape(self, one: ir.Value, other: ir.Value) -> bool:
        a, b = self.shape(one), self.shape(other)
        return a is not None and b is not None and len(a) == len(b) and all(map(equal, a, b))

    def largest_tensor(self, inputs: Mapping[str, Sequence[int]]) -> tuple[str, int]:
        """Return the name and bytes of the largest tensor that inputs of these shapes lead to.

        A size that depends on the inputs' values counts as 1.
        """
        known: dict[str, Size] = {
            symbol: size
            for value in self._engine.model.graph.inputs
            for dim, size in zip(
                self.shape(value) or (), inputs.get(str(value.name), ()), strict=False
            )
            for symbol in symbols(dim)
        }

        @functools.cache
        def elements(shape: Shape) -> int:
            try:
                sizes = [substitute(size, known) for size in shape]
            except ZeroDivisionError:
                return 0
            return math.prod(size for size in sizes if isinstance(size, int))

        nbytes = (
            (str(value.name), elements(cast(Shape, fact.shape)) * fact.dtype.numpy().itemsize)
            for value, fact in self._engine.scope.facts.items()
            if fact.shape is not None and fact.dtype and value.producer()
        )
        return max(nbytes, key=lambda pair: pair[1], default=("", 0))

    def forget(self, value: ir.Value) -> None:
        for scope in (self._engine.scope, *self._scopes.values()):
            scope.facts.pop(value, None)
