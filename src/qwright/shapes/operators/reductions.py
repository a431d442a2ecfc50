"""Operators that reduce along axes."""

from onnx_ir import DataType

from qwright.shapes.call import Call, Unknown
from qwright.shapes.facts import Shape
from qwright.shapes.registry import Output, infers, infers_contrib


def _reduced(call: Call, axes: list[int]) -> Shape:
    sizes = call.shape()
    gone = {call.axis(axis, len(sizes)) for axis in axes} if axes else range(len(sizes))
    if call.attribute("keepdims", 1):
        return tuple(1 if axis in gone else size for axis, size in enumerate(sizes))
    return tuple(size for axis, size in enumerate(sizes) if axis not in gone)


@infers(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd"
    " ReduceSum ReduceSumSquare"
)
def reduce(call: Call) -> Output:
    axes, keeps = call.items(1, "axes", default=()), call.attribute("keepdims", 1)
    if not axes and call.attribute("noop_with_empty_axes"):
        return call[0].shape
    if not axes and not keeps:
        return ()
    if not all(isinstance(axis, int) for axis in axes):
        if not keeps:
            raise Unknown
        return tuple(1 if size == 1 else None for size in call.shape())
    return _reduced(call, axes)


@infers_contrib("QLinearReduceMean")
@infers_contrib(
    "ReduceSumInteger",
    lambda c: DataType.UINT32 if c[0].dtype == DataType.UINT8 else DataType.INT32,
)
def reduce_by_attribute(call: Call) -> Output:
    return _reduced(call, list(call.attribute("axes", ())))


@infers("ArgMax ArgMin")
def arg_extreme(call: Call) -> Output:
    return _reduced(call, [call.attribute("axis", 0)])
