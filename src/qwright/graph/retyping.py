"""Change a float type where a graph states it."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import attribute
from qwright.graph.weights import deferred
from qwright.kernels.formats import Array

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Without the attribute, these give float32 whatever they read.
_IMPLIED_FLOAT = {"SequenceEmpty": "dtype"}


def converted(tensor: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    def rounded() -> Array:
        with np.errstate(over="ignore"):  # a Clip's bound may become infinite
            return tensor.numpy().astype(dtype.numpy())

    return deferred(rounded, dtype, tensor.shape.numpy())


def with_element(declared: Any, dtype: ir.DataType) -> Any:
    """A tensor's type, or that of a sequence or an optional, with another element type."""
    if isinstance(declared, ir.SequenceType | ir.OptionalType):
        return type(declared)(with_element(declared.elem_type, dtype))
    return None if declared is None else ir.TensorType(dtype)


def retype_attributes(node: ir.Node, old: ir.DataType, new: ir.DataType) -> None:
    """Make a node that gives `old` because an attribute says so give `new`."""
    for name in _TYPE_ATTRIBUTES:
        implied = ir.DataType.FLOAT if _IMPLIED_FLOAT.get(node.op_type) == name else None
        if attribute(node, name, implied) == old:
            node.attributes.add(ir.AttrInt64(name, new))
    if node.op_type == "ConstantOfShape":
        filling = attribute(node, "value", ir.tensor([0], ir.DataType.FLOAT))
        if filling.dtype == old:
            node.attributes.add(ir.AttrTensor("value", converted(filling, new)))
    if (
        node.op_type == "Optional"
        and (stated := attribute(node, "type"))
        and stated.type.dtype == old
    ):
        changed = ir.TypeAndShape(with_element(stated.type, new), stated.shape)
        node.attributes.add(ir.Attr("type", ir.AttributeType.TYPE_PROTO, changed))


def cast_after(value: ir.Value, dtype: ir.DataType, name: str) -> ir.Value:
    """A Cast that nothing reads yet, as early in the graph as it can stand."""
    result = ir.Value(name=name, type=ir.TensorType(dtype), shape=value.shape)
    node = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=name)
    graph = value.graph
    assert graph is not None
    if (writer := value.producer()) is not None:
        writer.append(node)
    elif len(graph):
        graph[0].prepend(node)
    else:
        graph.append(node)
    return result
