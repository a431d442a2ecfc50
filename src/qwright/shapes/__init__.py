"""The type and shape of every value."""

import onnx
import onnx_ir as ir

from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_graphs, values_of


class Shapes:
    """What onnx's inference knows about a model's values. The model itself is not annotated."""

    def __init__(self, model: ir.Model) -> None:
        skeleton = Skeleton.of(model)
        inferred = Skeleton(onnx.shape_inference.infer_shapes(skeleton.proto), skeleton.weights)
        self._twins = {
            value: twin
            for graph, copy in zip(all_graphs(model), all_graphs(inferred.model()), strict=True)
            for value, twin in zip(values_of(graph), values_of(copy), strict=True)
        }

    def forget(self, value: ir.Value) -> None:
        self._twins.pop(value, None)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._twins.get(value, value).dtype

    def rank(self, value: ir.Value) -> int | None:
        shape = self._twins.get(value, value).shape
        return None if shape is None else len(shape)
