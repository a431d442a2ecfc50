"""Which values are known before the model runs."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q, operator, producer, required
from qwright.kernels.formats import Array

_IR3 = "qwright.ir3"
_LITERALS = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def mark_ir3_constants(model: ir.Model) -> None:
    """IR version 3 makes every initializer an input too, though no caller can override it."""
    if model.ir_version <= 3:
        for graph in model.graphs():
            graph.meta[_IR3] = True


def is_overridable(value: ir.Value) -> bool:
    """An initializer that is also an input is only a default."""
    if not (value.is_initializer() and value.is_graph_input()):
        return False
    return value.graph is not None and _IR3 not in value.graph.meta


def constant_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value of an initializer or a Constant node. No weight is read."""
    if value is None:
        return None
    if value.is_initializer():
        return None if is_overridable(value) else value.const_value
    node = value.producer()
    if node is None or node.op_type != "Constant" or operator(node) != "Constant":
        return None
    return tensor_of_constant(node.attributes.data)


def tensor_of_constant(attributes: Mapping[str, ir.Attr]) -> ir.TensorProtocol | None:
    for name, attribute in attributes.items():
        if name == "value":
            tensor: ir.TensorProtocol = attribute.value  # `as_tensor` checks a protocol, slowly
            return tensor
        if name in _LITERALS:
            return ir.Tensor(np.array(attribute.value, _LITERALS[name]))
    return None


def constant(value: ir.Value | None) -> Array | None:
    tensor = constant_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_weight(value: ir.Value) -> bool:
    """A stored tensor, perhaps behind nodes that only convert or rearrange it."""
    while step := producer(value, "Identity", "Transpose", "Reshape", "Cast", Q, DQ):
        value = required(step)
    return value.is_initializer() or constant_tensor(value) is not None
