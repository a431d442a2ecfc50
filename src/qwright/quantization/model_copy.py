"""A plan names the nodes of one model. A trial carries it out on a copy."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import onnx_ir as ir

from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_graphs, all_nodes, values_of
from qwright.quantization.layers import Layer

Element = TypeVar("Element", ir.Node, ir.Value)


@dataclass(frozen=True)
class ModelCopy:
    """Maps the original's nodes and values to the copy's. `ModelCopy(model)` maps none."""

    model: ir.Model
    _copies: dict[Any, Any] | None = None

    @staticmethod
    def of(model: ir.Model) -> "ModelCopy":
        copy = Skeleton.of(model).model()
        copies: dict[Any, Any] = dict(zip(all_nodes(model), all_nodes(copy), strict=True))
        for graphs in zip(all_graphs(model), all_graphs(copy), strict=True):
            old, new = ([value for value in values_of(graph) if value.name] for graph in graphs)
            copies.update(zip(old, new, strict=True))
        return ModelCopy(copy, copies)

    def __getitem__(self, original: Element) -> Element:
        copy: Element = original if self._copies is None else self._copies[original]
        return copy

    def layer(self, layer: Layer) -> Layer:
        return replace(layer, node=self[layer.node], stored=self[layer.stored])
