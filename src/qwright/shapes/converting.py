"""Opset conversion, with the ranks that onnx's converter cannot infer for itself."""

import onnx_ir as ir

from qwright.graph.operators import operator, required
from qwright.graph.opset import convert_opset, opset_of
from qwright.graph.walk import nodes_under
from qwright.shapes.queries import Shapes


def with_opset(model: ir.Model, version: int) -> ir.Model:
    """Opset 13 changed what Softmax's axis means. Without a rank, the converter adds reshapes."""
    if (opset_of(model) < 13) != (version < 13):
        shapes = Shapes(model)
        for node in nodes_under(model.graph):
            if operator(node) in ("Softmax", "LogSoftmax", "Hardmax"):
                value = required(node)
                fact = shapes[value]
                if value.shape is None and fact.dtype and fact.rank is not None:
                    value.type, value.shape = (
                        ir.TensorType(fact.dtype),
                        ir.Shape([None] * fact.rank),
                    )
    return convert_opset(model, version)
