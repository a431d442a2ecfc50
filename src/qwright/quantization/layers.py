"""The nodes that multiply by a weight or look one up."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor, is_overridable
from qwright.graph.operators import DQ, attribute, operand, operator, producer, required
from qwright.graph.units import weight_channel_axis
from qwright.graph.walk import all_nodes
from qwright.graph.weights import deferred, read_rows
from qwright.kernels.formats import FLOAT32, Array

CONVOLUTIONS = ("Conv", "ConvTranspose")
FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
SEEN_THROUGH = ("Identity", "Transpose", "Cast")  # between a stored weight and its layer
_WEIGHT_INPUT = {"MatMul": 1, "Gemm": 1, "Conv": 1, "ConvTranspose": 1, "Gather": 0}
_WEIGHT_INPUT |= dict.fromkeys(("LSTM", "GRU", "RNN"), 1)


@dataclass(frozen=True)
class Layer:
    """`stored` is the weight as the file holds it, behind any Identity, Transpose and Cast."""

    node: ir.Node
    stored: ir.Value
    transposed: bool  # the node reads a matrix with its two axes swapped
    cast_to: ir.DataType | None = None  # where the node reads the other of the `FLOAT_TYPES`

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the node alone, with its weight and any bias."""
        node, arrays = self.node, [self._tensor.numpy(), constant(operand(self.node, 2))]
        attributes = {name: given.value for name, given in node.attributes.items()}
        return _alone, (node.op_type, attributes, arrays, self.transposed, self.cast_to)

    @property
    def weight(self) -> ir.TensorProtocol | None:
        """In the type that the node reads."""
        tensor, dtype = constant_tensor(self.stored), self.cast_to
        if tensor is None or dtype is None:
            return tensor
        return deferred(lambda: tensor.numpy().astype(dtype.numpy()), dtype, self._shape)

    @property
    def _tensor(self) -> ir.TensorProtocol:
        tensor = constant_tensor(self.stored)
        assert tensor is not None
        return tensor

    @property
    def weight_key(self) -> Hashable:
        """Layers with equal keys can read the same codes."""
        return self.stored, self.channel_axis, self.cast_to

    @property
    def output(self) -> str:
        return str(self.node.outputs[0].name)

    @property
    def channel_axis(self) -> int:
        """The axis of the stored weight along which each index has a scale of its own."""
        if self.node.op_type in CONVOLUTIONS:
            return weight_channel_axis(self.node)
        axis = attribute(self.node, "axis", 0) % 2 if self.node.op_type == "Gather" else 1
        return axis ^ self.transposed

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape.numpy())

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def kernel(self) -> tuple[int, ...]:
        return self._shape[2:]

    @property
    def inner_size(self) -> int:
        """How many products make one output."""
        return self.size // self._shape[self.channel_axis]

    @property
    def is_grouped(self) -> bool:
        return bool(attribute(self.node, "group", 1) > 1)

    @property
    def is_depthwise(self) -> bool:
        return self.is_grouped and self._shape[:2] == (attribute(self.node, "group"), 1)

    def matrix(self) -> Array:
        """The weight in float32, with a column for each scale.

        A convolution's rows are in the order of its integer kernel, with input channels innermost.
        """
        weight = self._tensor.numpy().astype(FLOAT32, copy=False)
        if not self.kernel:
            return weight if self.channel_axis == 1 else weight.T
        return np.moveaxis(weight, (1 - self.channel_axis, self.channel_axis), (-2, -1)).reshape(
            self.inner_size, -1
        )

    def slab(self, start: int, stop: int) -> Array:
        """The part of `matrix` that these rows of a stored matrix hold. No more is read."""
        rows = read_rows(self._tensor, start, stop).astype(FLOAT32, copy=False)
        return rows if self.channel_axis == 1 else rows.T

    def stored_form(self, matrix: Array) -> Array:
        """The inverse of `matrix`, for a convolution."""
        split = matrix.reshape(*self.kernel, -1, matrix.shape[1])
        return np.ascontiguousarray(
            np.moveaxis(split, (-2, -1), (1 - self.channel_axis, self.channel_axis))
        )

    def by_input_channel(self) -> Array:
        """The weight as [input channel, place in the window, output of that channel's group]."""
        matrix, groups = self.matrix(), attribute(self.node, "group", 1)
        places, outputs = math.prod(self.kernel), matrix.shape[1] // groups
        return (
            matrix.reshape(places, -1, groups, outputs)
            .transpose(2, 1, 0, 3)
            .reshape(-1, places, outputs)
        )

    @property
    def is_quantized(self) -> bool:
        return producer(self.stored, DQ) is not None


def _alone(
    op_type: str,
    attributes: dict[str, Any],
    arrays: list[Array | None],
    transposed: bool,
    cast_to: ir.DataType | None,
) -> Layer:
    weight, bias = (
        None if array is None else ir.node("Constant", [], {"value": ir.Tensor(array)}).outputs[0]
        for array in arrays
    )
    assert weight is not None
    return Layer(ir.node(op_type, [None, weight, bias], attributes), weight, transposed, cast_to)


def find_layers(model: ir.Model) -> Iterator[Layer]:
    for node in all_nodes(model):
        index = _WEIGHT_INPUT.get(operator(node))
        if index is None:
            continue
        layer = _layer(node, index)
        if node.op_type in ("MatMul", "Gemm") and not _has_weight(layer):
            layer = _layer(node, 0)
        if _has_weight(layer):
            yield layer


def is_on_the_left(layer: Layer) -> bool:
    return layer.node.op_type in ("MatMul", "Gemm") and layer != _layer(layer.node, 1)


def _layer(node: ir.Node, index: int) -> Layer:
    transposed = bool(index == 1 and attribute(node, "transB", 0))
    layer = _traced(node, required(node, index), transposed)
    cast = producer(layer.stored, "Cast")
    if cast is None or (to := attribute(cast, "to")) not in FLOAT_TYPES:
        return layer
    behind = _traced(node, required(cast), layer.transposed)
    if behind.weight is None or behind.weight.dtype not in FLOAT_TYPES:
        return layer
    return behind if behind.weight.dtype == to else replace(behind, cast_to=ir.DataType(to))


def _traced(node: ir.Node, value: ir.Value, transposed: bool) -> Layer:
    while (step := producer(value, "Identity", "Transpose")) is not None:
        if step.op_type == "Transpose":
            order = list(attribute(step, "perm", (1, 0)))
            if sorted(order) != [0, 1]:
                break
            transposed ^= order == [1, 0]
        value = required(step)
    return Layer(node, value, transposed)


def _has_weight(layer: Layer) -> bool:
    if (dq := producer(layer.stored, DQ)) is not None:
        return constant_tensor(operand(dq, 0)) is not None
    weight = layer.stored.const_value if is_overridable(layer.stored) else layer.weight
    return weight is not None and weight.dtype.is_floating_point() and len(weight.shape) >= 2
