"""Reshape, Flatten, Squeeze and Unsqueeze: operators that only give the elements another shape."""

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import RESHAPES, attribute, producer, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import (
    exceeds_rank,
    feeder,
    integer_constant,
    integers,
    op_with_list,
    permutation,
)
from qwright.rewrite.rule import rule
from qwright.shapes.dim import at_most, product
from qwright.shapes.facts import Shape

_FLOAT8_OR_UNKNOWN = {None, *(dtype for dtype in ir.DataType if dtype.name.startswith("FLOAT8"))}


def _constant_target(source: Shape, wanted: Shape) -> list[int] | None:
    """Numbers that make Reshape give `wanted`: sizes, 0 to copy one, and -1 for what is left."""
    target = [
        size
        if isinstance(size, int) and size > 0
        else 0
        if source[axis : axis + 1] == (size,)
        else -1
        for axis, size in enumerate(wanted)
    ]
    if -1 not in target:
        return target
    # What is left has no meaning where another size may be 0.
    others = [size for size, item in zip(wanted, target, strict=True) if item != -1]
    return target if target.count(-1) == 1 and at_most(1, product(others)) else None


def _inserted_ones(short: Shape, long: Shape) -> list[int] | None:
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) : axis - len(axes) + 1] != (size,):
            axes.append(axis)
    fits = len(long) - len(axes) == len(short) and all(long[axis] == 1 for axis in axes)
    return axes if fits else None


def _reshaped(node: ir.Node, source: ir.Value, edit: Editor) -> ir.Value | None:
    """`source` in the shape of the node's output, by one node without computed inputs."""
    before, after = edit.shapes.shape(source), edit.shapes.shape(node.outputs[0])
    if before is None or after is None:
        return None
    if before == after:
        return source
    # In opsets 19 and 20, only Reshape takes float8.
    can_squeeze = edit.opset not in (19, 20) or edit.shapes[source].dtype not in _FLOAT8_OR_UNKNOWN
    if can_squeeze and (axes := _inserted_ones(before, after)):
        return op_with_list(edit, node, "Unsqueeze", source, "axes", axes).outputs[0]
    if can_squeeze and (axes := _inserted_ones(after, before)):
        return op_with_list(edit, node, "Squeeze", source, "axes", axes).outputs[0]
    if (target := _constant_target(before, after)) is not None:
        return edit.op(node, "Reshape", source, integer_constant(edit, node, target, "shape"))
    return None


@rule(RESHAPES, Fidelity.EXACT)
def merge_reshapes(node: ir.Node, edit: Editor) -> None:
    """A chain of Reshape, Flatten, Squeeze and Unsqueeze becomes one of them, or nothing."""
    first = producer(required(node), *RESHAPES)
    if first is None:
        return
    source = required(first)
    if node.op_type == "Reshape" and not edit.shapes.same_shape(source, node.outputs[0]):
        target = integers(node, 1)
        if attribute(node, "allowzero") or (target is not None and 0 not in target):
            edit.set_input(node, 0, source)  # it never looks at its input's shape
            return
    if (merged := _reshaped(node, source, edit)) is not None:
        edit.replace(node.outputs[0], merged)


@rule("Reshape", Fidelity.EXACT)
def make_reshape_constant(node: ir.Node, edit: Editor) -> None:
    """Give Reshape a constant in place of a computed shape, where 0 and -1 can say the same."""
    computed = len(node.inputs) > 1 and constant_tensor(required(node, 1)) is None
    if computed and (simple := _reshaped(node, required(node), edit)) is not None:
        edit.replace(node.outputs[0], simple)


@rule("Expand", Fidelity.EXACT)
def make_expand_constant(node: ir.Node, edit: Editor) -> None:
    """Give Expand a constant in place of a computed shape, where it only stretches fixed sizes."""
    before, after = edit.shapes.shape(required(node)), edit.shapes.shape(node.outputs[0])
    if before is None or after is None or constant_tensor(required(node, 1)) is not None:
        return
    padded = (1,) * (len(after) - len(before)) + before
    target = [1 if old == new else new for old, new in zip(padded, after, strict=True)]
    sizes = [size for size in target if isinstance(size, int)]
    if sizes == target:
        edit.set_input(node, 1, integer_constant(edit, node, sizes, "shape"))


@rule("Reshape", Fidelity.EXACT)
def transpose_without_reshapes(node: ir.Node, edit: Editor) -> None:
    """Reshape -> Transpose -> Reshape becomes a Transpose, when axes are only joined and parted."""
    transpose = feeder(node, "Transpose")
    first = transpose and producer(required(transpose), "Reshape")
    if transpose is None or first is None or exceeds_rank(required(first), edit):
        return
    source, joined = edit.shapes.shape(required(first)), edit.shapes.shape(first.outputs[0])
    order, result = permutation(transpose, edit), edit.shapes.shape(node.outputs[0])
    if source is None or joined is None or not order:
        return
    if order == [0, 2, 1] and _turns_keys(first, node, source, edit):
        joined, result = (source[0] * source[1], *source[2:]), (*source[:2], *source[:1:-1])
    groups, start = [], 0
    for size in joined:
        stop = next(
            (i for i in range(start + 1, len(source) + 1) if product(source[start:i]) == size), None
        )
        if stop is None:
            return
        groups.append(range(start, stop))
        start = stop
    axes = [axis for group in order for axis in groups[group]]
    if start == len(source) and result == tuple(source[a] for a in axes):
        edit.replace(node.outputs[0], edit.op(node, "Transpose", required(first), perm=axes))


def _turns_keys(first: ir.Node, last: ir.Node, source: Shape, edit: Editor) -> bool:
    """Whether two Reshapes are those with which PyTorch swaps the last axes of attention's keys.

    Inference cannot follow them, since a length of 0 would copy another size. But then the last
    one fails, and an empty batch only copies a 0.
    """
    if len(source) != 4 or not at_most(1, source[1]) or not at_most(1, source[3]):
        return False
    batch, heads, length, size = source
    targets = [edit.shapes[v].values for v in (*first.inputs[1:], *last.inputs[1:]) if v]
    wanted = [[-1, length, size], [batch, heads, size, length]]
    return [x is not None and x.tolist() for x in targets] == wanted
