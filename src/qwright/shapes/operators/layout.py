"""Operators that rearrange a tensor's elements without choosing among them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qwright.shapes.call import Call, Contradiction, Unknown
from qwright.shapes.dim import Size, at_most, ceil_divide, equal, product
from qwright.shapes.facts import Fact, Shape
from qwright.shapes.operators.arithmetic import operands
from qwright.shapes.registry import Output, Outputs, computes, infers, infers_contrib


@infers("Reshape")
def reshape(call: Call) -> Output:
    wanted, source = call.items(1, "shape"), call[0].shape
    if wanted.count(-1) > 1:
        raise Contradiction("only one size may be -1")
    sizes = [_reshaped_size(call, wanted, axis) for axis in range(len(wanted))]
    known = [size for size in sizes if size is not None]
    if source is None:
        return tuple(sizes)
    total = product(call.shape())
    if len(known) == len(sizes) and equal(total, product(known)) is False:
        raise Contradiction(f"{total} elements do not fill the shape {sizes}")
    if len(known) == len(sizes) - 1 and product(known) != 0:
        if isinstance(rest := total % product(known), int) and rest:
            raise Contradiction(f"{total} elements do not fill the shape {wanted}")
        gap = sizes.index(None)
        # A size that is not -1 is only implied while the others cannot be 0.
        if wanted[gap] == -1 or at_most(1, product(known)):
            sizes[gap] = total // product(known)
    return tuple(sizes)


def _reshaped_size(call: Call, wanted: list[Any], axis: int) -> Size | None:
    """Unless `allowzero` is set, 0 copies the input's size. A symbol may turn out to be 0."""
    size: Size | None = wanted[axis]
    source, copies = call[0].shape, not call.attribute("allowzero")
    own = source[axis] if source is not None and axis < len(source) else None
    if size is None or size == -1:
        return None
    if size == own or (size == 0 and copies):
        return own
    if isinstance(size, int):
        if size < 0:
            raise Contradiction(f"a size is {size}")
        return size
    if not call.is_nonnegative(size):
        return call.assuming(f"{size} is positive", size)
    nothing_to_copy = source is not None and (own is None or own % size == 0)
    others = [other for index, other in enumerate(wanted) if index != axis]
    implied = all(isinstance(other, int) and other > 0 for other in others)
    if implied and source is not None and product(call.shape()) == size * product(others):
        return size
    if not copies or nothing_to_copy or at_most(1, size):
        return size
    return call.assuming(f"{size} is not 0", size)


@infers("Flatten")
def flatten(call: Call) -> Output:
    if call[0].shape is None:
        return (None, None)
    sizes, axis = call.shape(), call.attribute("axis", 1)
    return (product(sizes[:axis]), product(sizes[axis:]))


@infers("Squeeze")
def squeeze(call: Call) -> Output:
    sizes, axes = call.shape(), call.integers(1, "axes", default=())
    if not axes:
        if any(equal(size, 1) is None for size in sizes):
            raise Unknown("which axes go depends on the sizes at run time")
        if 1 in sizes and call.has(1):
            raise Unknown("runtimes disagree on what empty axes mean")
        return tuple(size for size in sizes if not equal(size, 1))
    gone = {call.axis(axis, len(sizes)) for axis in axes}
    call.same(1, *(sizes[axis] for axis in gone))
    return tuple(size for axis, size in enumerate(sizes) if axis not in gone)


@infers("Unsqueeze")
@infers_contrib("ExpandDims")
def unsqueeze(call: Call) -> Output:
    sizes, axes = list(call.shape()), call.items(1, "axes")
    rank = len(sizes) + len(axes)
    if not all(isinstance(axis, int) for axis in axes):
        return (None,) * rank
    for axis in sorted(call.axis(axis, rank) for axis in axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


@computes("Reshape Flatten Squeeze Unsqueeze")
def same_values(call: Call, _: Fact) -> Any:
    return call[0].values


@infers("Transpose")
def transpose(call: Call) -> Output:
    order = call.attribute("perm")
    if order is None:
        return call.shape()[::-1]
    sizes = call.shape(0, rank=len(order))
    return tuple(sizes[axis] for axis in order)


@computes("Transpose")
def transposed(call: Call, _: Fact) -> Any:
    return operands(call)[0].transpose(call.attribute("perm"))


@infers("Expand")
def expand(call: Call) -> Output:
    return call.broadcast(call.shape(), call.items(1))


@computes("Expand")
def expanded(call: Call, result: Fact) -> Any:
    return (
        None
        if call[0].values is None
        else np.broadcast_to(call[0].values, result.static_shape() or ())
    )


@infers("Tile")
def tile(call: Call) -> Output:
    repeats = call.items(1)
    sizes = call.shape(0, rank=len(repeats))
    return tuple(None if n is None else size * n for size, n in zip(sizes, repeats, strict=True))


@computes("Tile")
def tiled(call: Call, _: Fact) -> Any:
    return np.tile(operands(call)[0], call.integers(1))


def joined(call: Call, shapes: Sequence[Shape], axis: int) -> Shape:
    if len({len(shape) for shape in shapes}) > 1:
        raise Contradiction("their ranks must be equal")
    axis = call.axis(axis, len(shapes[0]))
    # ONNX Runtime overlooks the other sizes of a part that has no elements along the axis.
    columns = zip(*([s for s in shapes if s[axis] != 0] or shapes[:1]), strict=True)
    return tuple(sum(sizes) if i == axis else call.same(*sizes) for i, sizes in enumerate(columns))


@infers("Concat")
def concat(call: Call) -> Output:
    rank = next((fact.rank for fact in call.inputs if fact and fact.rank is not None), None)
    shapes = [
        call.shape(i, None if call[i].shape is not None else rank) for i in range(len(call.inputs))
    ]
    return joined(call, shapes, call.attribute("axis", 1))


@infers_contrib("QLinearConcat", 1)
def quantized_concat(call: Call) -> Output:
    return joined(
        call, [call.shape(i) for i in range(2, len(call.inputs), 3)], call.attribute("axis")
    )


@computes("Concat")
def concatenated(call: Call, _: Fact) -> Any:
    return np.concatenate(operands(call), call.attribute("axis", 1))


@infers("Split")
def split(call: Call) -> Outputs:
    sizes, count = call.shape(), len(call.node.outputs)
    axis = call.axis(call.attribute("axis", 0), len(sizes))
    if call.has(1) or "split" in call.attributes:
        unknown = call.has(1) and call[1].values is None
        parts: list[Any] = [None] * count if unknown else call.items(1, "split")
        if None not in parts:
            call.same(sizes[axis], sum(parts))
    elif "num_outputs" in call.attributes:
        part = ceil_divide(sizes[axis], count)
        parts = [part] * (count - 1) + [sizes[axis] - part * (count - 1)]
    else:
        parts = [sizes[axis] // count] * count
    shapes = [(*sizes[:axis], part, *sizes[axis + 1 :]) for part in parts]
    if call[0].values is None or not all(isinstance(part, int) for part in parts):
        return [*shapes]
    pieces = np.split(call[0].values, np.cumsum(parts)[:-1], axis)
    return [Fact(call[0].dtype, piece.shape, piece) for piece in pieces]


@infers("Pad")
@infers_contrib("Pad")
def pad(call: Call) -> Output:
    sizes: list[Size | None] = list(call.shape())
    try:
        pads, axes = call.items(1, "pads"), call.integers(3, default=range(len(sizes)))
    except Unknown:
        return (None,) * len(sizes)
    if len(pads) != 2 * len(axes):
        raise Contradiction(f"{len(axes)} axes need {2 * len(axes)} pads")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        sizes[axis] = None if before is None or after is None else sizes[axis] + before + after
    return tuple(sizes)


@infers("DepthToSpace")
def depth_to_space(call: Call) -> Output:
    (batch, channels, height, width), block = call.shape(0, rank=4), call.attribute("blocksize")
    return (batch, channels // (block * block), height * block, width * block)


@infers("SpaceToDepth")
def space_to_depth(call: Call) -> Output:
    (batch, channels, height, width), block = call.shape(0, rank=4), call.attribute("blocksize")
    return (batch, channels * block * block, height // block, width // block)


@infers("Col2Im")
def columns_to_image(call: Call) -> Output:
    (batch, columns, _), block = call.shape(0, rank=3), call.items(2)
    return (batch, None if None in block else columns // product(block), *call.items(1))


@infers_contrib("UnfoldTensor")
def unfold(call: Call) -> Output:
    sizes, size = list(call.shape()), call.attribute("size")
    axis = call.attribute("dim", -1)
    sizes[axis] = (sizes[axis] - size) // call.attribute("step", 1) + 1
    return (*sizes, size)
