"""Run a model for an NPU on a CPU whose int8 kernels would saturate, as x86 without VNNI does."""

import functools

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.names import Names
from qwright.graph.operators import DQ, operand, operator
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_nodes
from qwright.graph.weights import deferred


def with_unsigned_weights(skeleton: Skeleton) -> Skeleton:
    """Return the model with each int8 weight and its zero point as uint8, which means the same."""
    model = skeleton.model()
    fresh = Names(model).fresh

    @functools.cache
    def unsigned(value: ir.Value) -> ir.Value:
        tensor = constant_tensor(value)
        assert tensor is not None
        dtype, shape = ir.DataType.UINT8, tensor.shape.numpy()
        shifted = deferred(lambda: np.asarray(tensor.numpy().view(np.uint8) ^ 128), dtype, shape)
        twin = ir.val(fresh(f"{value.name}_uint8"), dtype, shape, const_value=shifted)
        model.graph.register_initializer(twin)
        return twin

    for node in all_nodes(model):
        if operator(node) == DQ:
            tensors = [constant_tensor(operand(node, index)) for index in (0, 2)]
            if all(x is not None and x.dtype == ir.DataType.INT8 for x in tensors):
                for index in (0, 2):
                    node.replace_input_with(index, unsigned(node.inputs[index]))
    return Skeleton.of(model)
