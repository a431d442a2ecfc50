"""Operators that choose elements by index."""

from typing import Any

import numpy as np
from onnx_ir import DataType

from qwright.shapes.call import Call, Contradiction, Unknown
from qwright.shapes.dim import Size, at_most, ceil_divide, maximum, minimum, product
from qwright.shapes.facts import Fact, Shape
from qwright.shapes.registry import (
    Output,
    Outputs,
    computes,
    infers,
    infers_contrib,
    type_attribute,
)

_TO_THE_END = 2**31 - 1  # exporters write this, or int64's largest, for a slice without an end


def _gathered(call: Call, table: Shape, axis: int) -> Shape:
    axis = call.axis(axis, len(table))
    return (*table[:axis], *call.shape(1), *table[axis + 1 :])


@infers("Gather")
@infers_contrib("TorchEmbedding")
def gather(call: Call) -> Output:
    return _gathered(call, call.shape(), call.attribute("axis", 0))


@computes("Gather")
def gathered(call: Call, _: Fact) -> Any:
    table = call[0].values
    return None if table is None else table.take(call.integers(1), call.attribute("axis", 0))


@infers_contrib("GatherBlockQuantized", 2)
def gather_block_quantized(call: Call) -> Output:
    """A uint8 table packs its last axis. An int4 table already has its true shape."""
    *leading, last = call.shape()
    if call[0].dtype is None:
        raise Unknown
    if call[0].dtype == DataType.UINT8:
        last *= 8 // call.attribute("bits", 4)
    return _gathered(call, (*leading, last), call.attribute("gather_axis", 0))


@infers_contrib("GatherPacked", type_attribute("output_dtype"))
def gather_packed(call: Call) -> Output:
    return (*call.shape(1), call.attribute("K"))


@infers("GatherElements")
def gather_elements(call: Call) -> Output:
    return call[1].shape


@infers("GatherND")
@infers_contrib("GatherND")
def gather_nd(call: Call) -> Output:
    *leading, depth = call.shape(1)
    if not isinstance(depth, int):
        raise Unknown
    return (*leading, *call.shape()[call.attribute("batch_dims", 0) + depth :])


@infers("Scatter ScatterElements ScatterND")
def scatter(call: Call) -> Output:
    return call[0].shape


def _slices(call: Call) -> list[tuple[int, Any, Any, Any]]:
    starts, ends = call.items(1, "starts"), call.items(2, "ends")
    axes = call.integers(3, "axes", default=range(len(starts)))
    steps = call.items(4, default=[1] * len(starts))
    return list(zip(axes, starts, ends, steps, strict=True))


@infers("Slice")
@infers("DynamicSlice", 0)
def slice_(call: Call) -> Output:
    source = call.shape()
    sizes: list[Size | None] = list(source)
    try:
        slices = _slices(call)
    except Unknown:
        return (None,) * len(sizes)
    for axis, start, end, step in slices:
        if step == 0:
            raise Contradiction("a step is 0")
        axis = call.axis(axis, len(sizes))
        known = isinstance(step, int) and start is not None and end is not None
        sizes[axis] = _slice_length(call, source[axis], start, end, step) if known else None
    return tuple(sizes)


def _slice_length(call: Call, size: Size, start: Size, end: Size, step: int) -> Size | None:
    if step < 0 and isinstance(end, int) and end >= _TO_THE_END:
        return None  # the spec says nothing is left, and ONNX Runtime says all is
    first, last = _position(call, start, size), _position(call, end, size)
    if first is None or last is None:
        return None
    # A bound past the far end gives a negative length, which becomes 0 without being clamped.
    if step > 0:
        first = first if call.is_nonnegative(first) else maximum(first, 0)
        length = minimum(last, size) - first
    else:
        length = minimum(maximum(first, 0), size - 1) - maximum(last, -1)
    count = ceil_divide(length, abs(step))
    return count if call.is_nonnegative(length) else maximum(count, 0)


def _position(call: Call, index: Size, size: Size) -> Size | None:
    """An index counted from the front, and not yet clamped."""
    if isinstance(index, int) and abs(index) >= _TO_THE_END and not isinstance(size, int):
        return size if index > 0 else -1
    if call.is_nonnegative(index):
        return index
    if at_most(index, -1) or index == -size:  # which is the front even if both are 0
        return index + size
    if call.is_nonnegative(-index):
        return call.assuming(f"{-index} is not 0", index + size)
    return call.assuming(f"{index} is not negative", index)


@computes("Slice")
def sliced(call: Call, _: Fact) -> Any:
    values = call[0].values
    if values is None:
        return None
    index = [slice(None)] * values.ndim
    for axis, start, end, step in _slices(call):
        if not all(isinstance(item, int) for item in (start, end, step)):
            return None
        index[axis] = slice(max(start, -values.shape[axis]), end, step)
    return values[tuple(index)]


@infers("TopK")
def top_k(call: Call) -> Outputs:
    sizes: list[Size | None] = list(call.shape())
    sizes[call.axis(call.attribute("axis", -1), len(sizes))] = call.item(1, "k")
    return [tuple(sizes)] * 2


def _count_of_true(fact: Fact) -> int | None:
    items = [None] if fact.values is None else list(fact.values.flat)
    return sum(map(bool, items)) if all(isinstance(i, int | float) for i in items) else None


@infers("NonZero")
def non_zero(call: Call) -> Output:
    # For a scalar, the spec gives no rows and ONNX Runtime one.
    return (call[0].rank or None, _count_of_true(call[0]))


@infers("Compress")
def compress(call: Call) -> Output:
    axis = call.attribute("axis")
    if axis is None:
        return (None if call[0].shape is None else _count_kept(call, product(call.shape())),)
    sizes, axis = call.shape(), call.axis(axis, len(call.shape()))
    return (*sizes[:axis], _count_kept(call, sizes[axis]), *sizes[axis + 1 :])


def _count_kept(call: Call, size: Size) -> Size | None:
    """ONNX Runtime ignores the part of a condition that lies past the end of the data."""
    if (count := _count_of_true(call[1])) is None:
        return None
    condition = call.items(1)
    if isinstance(size, int):
        return sum(map(bool, condition[:size]))
    if at_most(len(condition), size):
        return count
    return call.assuming(f"{size} is at least {len(condition)}", count)


@infers("Unique")
def unique(call: Call) -> Outputs:
    sizes, axis, values = call.shape(), call.attribute("axis"), call[0].values
    count: Size = call.engine.fresh(call.node)
    if values is not None and all(isinstance(i, int | float) and i == i for i in values.flat):
        count = np.unique(np.array(values.tolist()).reshape(values.shape), axis=axis).shape[
            axis or 0
        ]
    if axis is None:
        return [(count,), (count,), (product(sizes),), (count,)]
    axis = call.axis(axis, len(sizes))
    return [(*sizes[:axis], count, *sizes[axis + 1 :]), (count,), (sizes[axis],), (count,)]


@infers_contrib("Unique", [0, DataType.INT64])
def contrib_unique(call: Call) -> Outputs:
    count = call.engine.fresh(call.node)
    return [(count,), call.shape(0, rank=1), (count,)]


@infers_contrib("DynamicTimeWarping", DataType.INT32)
def dynamic_time_warping(_: Call) -> Output:
    return (2, None)
