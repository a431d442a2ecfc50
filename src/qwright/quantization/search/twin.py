"""A plan names the nodes of one model. A trial carries it out on a copy."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import onnx_ir as ir

from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_graphs, all_nodes, values_of
from qwright.quantization.layers import Layer

Part = TypeVar("Part", ir.Node, ir.Value)


@dataclass(frozen=True)
class Twin:
    """`Twin(model)` is the model itself."""

    model: ir.Model
    _parts: dict[Any, Any] | None = None

    @staticmethod
    def copy_of(model: ir.Model) -> "Twin":
        copy = Skeleton.of(model).model()
        parts: dict[Any, Any] = dict(zip(all_nodes(model), all_nodes(copy), strict=True))
        for graphs in zip(all_graphs(model), all_graphs(copy), strict=True):
            old, new = ([value for value in values_of(graph) if value.name] for graph in graphs)
            parts.update(zip(old, new, strict=True))
        return Twin(copy, parts)

    def __getitem__(self, part: Part) -> Part:
        twin: Part = part if self._parts is None else self._parts[part]
        return twin

    def layer(self, layer: Layer) -> Layer:
        return replace(layer, node=self[layer.node], stored=self[layer.stored])
