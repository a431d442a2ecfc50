"""Operators whose output's shape is given by values."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import tensor_of_constant
from qwright.shapes.call import Call, Contradiction
from qwright.shapes.dim import Dim, ceil_divide, maximum
from qwright.shapes.facts import Fact
from qwright.shapes.registry import Output, computes, infers, infers_contrib, type_attribute


@infers("Constant")
def constant(call: Call) -> Fact:
    tensor = tensor_of_constant(call.attributes)
    if tensor is not None:
        return Fact.of_tensor(tensor)
    texts = call.attribute("value_strings")
    return Fact(ir.DataType.STRING, () if texts is None else (len(texts),))


@infers("Shape")
def shape(call: Call) -> Fact:
    if call[0].shape is None:
        return Fact(ir.DataType.INT64, (None,))
    sizes = call.shape()[call.attribute("start") : call.attribute("end")]
    call.scope.lengths.update(sizes)
    return Fact(ir.DataType.INT64, (len(sizes),), np.array(sizes, object))


@infers("Size")
@infers_contrib("IsAllFinite", ir.DataType.BOOL)
def scalar(_: Call) -> Output:
    return ()


def _fill(call: Call) -> ir.TensorProtocol:
    fill: ir.TensorProtocol | None = call.attribute("value")
    return ir.Tensor(np.zeros(1, np.float32)) if fill is None else fill


@infers("ConstantOfShape", lambda call: _fill(call).dtype)
def constant_of_shape(call: Call) -> Output:
    sizes = call.items(0)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise Contradiction("a size is negative")
    return tuple(sizes)


@computes("ConstantOfShape")
def filled(call: Call, result: Fact) -> Any:
    fill = Fact.of_tensor(_fill(call)).values
    return None if fill is None else np.full(result.static_shape() or (), fill.item(), object)


@infers("Range")
@infers_contrib("Range")
def range_(call: Call) -> Output:
    start, limit, delta = call.item(0), call.item(1), call.item(2, default=1)
    if all(isinstance(item, int | float) for item in (start, limit, delta)) and isinstance(
        start, float
    ):
        # Runtimes differ in where they round. Answer only when that does not matter.
        narrow = np.float32(limit) - np.float32(start)
        counts = {
            math.ceil(n)
            for n in ((limit - start) / delta, float(narrow) / delta, narrow / np.float32(delta))
        }
        return (max(0, counts.pop()) if len(counts) == 1 else None,)
    start, limit, delta = (
        int(i) if isinstance(i, float) and i.is_integer() else i for i in (start, limit, delta)
    )
    if not all(isinstance(item, int | Dim) for item in (start, limit, delta)):
        return (None,)
    if not call.is_nonnegative(delta):
        start, limit, delta = -start, -limit, -delta
    if not call.is_nonnegative(delta):
        return (None,)
    count = ceil_divide(limit - start, delta)
    return (count if call.is_nonnegative(limit - start) else maximum(count, 0),)


@computes("Range")
def range_values(call: Call, result: Fact) -> Any:
    start, delta = call.item(0), call.item(2)
    if result.dtype is None or not result.dtype.is_integer() or result.shape is None:
        return None
    (count,) = result.static_shape() or ()
    return [start + index * delta for index in range(count)]


@infers("BlackmanWindow HammingWindow HannWindow", type_attribute("output_datatype"))
def window(call: Call) -> Output:
    return (call.item(0),)


@infers("MelWeightMatrix", type_attribute("output_datatype"))
def mel_weight_matrix(call: Call) -> Output:
    length = call.item(1)
    return (None if length is None else length // 2 + 1, call.item(0))


@infers("OneHot")
def one_hot(call: Call) -> Output:
    sizes, depth = call.shape(), call.item(1)
    axis = call.axis(call.attribute("axis", -1), len(sizes) + 1)
    depth = int(depth) if isinstance(depth, float) else depth
    return (*sizes[:axis], depth if isinstance(depth, int | Dim) else None, *sizes[axis:])


@infers("AffineGrid")
def affine_grid(call: Call) -> Output:
    _, _, *spatial = call.items(1)
    return (call.shape(0, rank=3)[0], *spatial, len(spatial))


@infers_contrib("RelativePositionBias")
def relative_position_bias(call: Call) -> Output:
    return (1, call.shape(0, rank=2)[1], call.item(1), call.item(2))
