"""Which operators work token by token, and how such nodes are given fewer tokens."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from qwright.graph.operators import (
    DQ,
    MICROSOFT,
    MULTI_HEAD_ATTENTION,
    RESHAPES,
    attribute,
    is_read,
    operand,
    operator,
    producer,
    required,
)
from qwright.rewrite.builder import Builder
from qwright.rewrite.editor import Editor
from qwright.rewrite.elementwise import ELEMENTWISE
from qwright.rewrite.patterns import integers, permutation
from qwright.shapes.dim import equal
from qwright.shapes.facts import Shape

Axes: TypeAlias = dict[int, int]
"""By an input's place among a node's inputs, its axis that runs along one axis of the outputs."""

_Finder: TypeAlias = Callable[[ir.Node, int, Shape, Editor], Axes | None]
_MAT_MUL_N_BITS = f"{MICROSOFT}.MatMulNBits"
PACKED, READ = "real_tokens", "read_tokens"  # end the names of tensors that have only those
PRODUCTS = ("MatMul", "Gemm", _MAT_MUL_N_BITS, MULTI_HEAD_ATTENTION)


def input_axes(node: ir.Node, axis: int, edit: Editor) -> Axes | None:
    """Return where each position along an axis of the outputs comes from, if from no other.

    The inputs that are left out are the same for every position. A quantized node gives None,
    since anything between it and its DQ would cost it its integer kernel.
    """
    find = _FINDERS.get(operator(node))
    if find is None or any(producer(value, DQ) for value in node.inputs):
        return None
    if node.op_type != "Split" and any(map(is_read, node.outputs[1:])):
        return None
    shapes = [edit.shapes.shape(value) for value in (node.outputs[0], *node.inputs) if value]
    return None if shapes[0] is None or None in shapes else find(node, axis, shapes[0], edit)


def reads_only_shape(node: ir.Node) -> bool:
    return operator(node) == "Shape"


def shape_readers(values: Iterable[ir.Value]) -> Iterator[ir.Node]:
    return (node for value in values for node in value.consumers() if reads_only_shape(node))


def knows_shapes(readers: Iterable[ir.Node], build: Builder) -> bool:
    """Whether `detach_shapes` can do without the tensors that these Shape nodes read."""
    found = (build.edit.shapes[node.outputs[0]].values for node in readers)
    return all(x is not None and None not in x.tolist() and build.knows(*x) for x in found)


def detach_shapes(readers: Iterable[ir.Node], build: Builder) -> None:
    """Have Shape nodes give what they gave, whatever becomes of the tensors that they read."""
    for node in readers:
        sizes = build.edit.shapes[node.outputs[0]].values
        assert sizes is not None
        build.edit.replace(
            node.outputs[0], build.shape(*sizes) if sizes.size else build.constant([])
        )


def free_leading_sizes(node: ir.Node, axis: int, edit: Editor) -> None:
    """Make a Reshape take any sizes up to and along this axis. Other nodes do as they are."""
    if operator(node) == "Reshape":
        rest = (edit.shapes.shape(node.outputs[0]) or ())[axis + 1 :]
        target = [0] * (axis + 1) + [size if isinstance(size, int) else 0 for size in rest]
        edit.set_input(node, 1, Builder(edit, node).constant(target))
        node.attributes.pop("allowzero", None)


def _shape(node: ir.Node, index: int, edit: Editor) -> Shape:
    return edit.shapes.shape(required(node, index)) or ()


def _broadcast(
    node: ir.Node, axis: int, result: Shape, edit: Editor, slots: Iterable[int] | None = None
) -> Axes | None:
    found = {}
    for index in range(len(node.inputs)) if slots is None else slots:
        shape = _shape(node, index, edit) if operand(node, index) else ()
        if (own := axis - len(result) + len(shape)) >= 0 and shape[own] != 1:
            if not equal(shape[own], result[axis]):
                return None
            found[index] = own
    return found


def _before_last(node: ir.Node, axis: int, result: Shape, edit: Editor) -> Axes | None:
    return _broadcast(node, axis, result, edit) if axis < len(result) - 1 else None


def _before_axis(node: ir.Node, axis: int, result: Shape, edit: Editor) -> Axes | None:
    """Of an operator that works on the axes from one to the last, as Softmax once did."""
    default = 1 if node.op_type.endswith("Softmax") and edit.opset < 13 else -1
    is_apart = axis < attribute(node, "axis", default) % len(result)
    return _broadcast(node, axis, result, edit) if is_apart else None


def _first_before_last(_node: ir.Node, axis: int, result: Shape, _edit: Editor) -> Axes | None:
    return {0: axis} if axis < len(result) - 1 else None


def _mat_mul(node: ir.Node, axis: int, result: Shape, edit: Editor) -> Axes | None:
    if min(len(_shape(node, index, edit)) for index in (0, 1)) < 2:
        return None
    slots = [0] if axis == len(result) - 2 else [0, 1]
    return _broadcast(node, axis, result, edit, slots) if axis < len(result) - 1 else None


def _gemm(node: ir.Node, axis: int, result: Shape, edit: Editor) -> Axes | None:
    is_row = axis == 0 and len(result) == 2 and not attribute(node, "transA")
    return _broadcast(node, axis, result, edit, [0, 2]) if is_row else None


def _attention(node: ir.Node, axis: int, result: Shape, edit: Editor) -> Axes | None:
    """Each query is answered apart from the others."""
    is_plain = not (operand(node, 4) or any(node.inputs[6:]) or attribute(node, "unidirectional"))
    if axis != 1 or not is_plain or not operand(node, 1) or len(_shape(node, 0, edit)) != 3:
        return None
    if operand(node, 5) is None:
        return {0: 1}
    return {0: 1, 5: 2} if len(_shape(node, 5, edit)) == 4 else None


def _reshape(node: ir.Node, axis: int, result: Shape, edit: Editor) -> Axes | None:
    source = _shape(node, 0, edit)
    if source[: axis + 1] != result[: axis + 1]:
        return None
    if node.op_type == "Reshape":
        fits = all(
            source[at : at + 1] == (size,) or (isinstance(size, int) and size > 0)
            for at, size in enumerate(result)
        )
    elif node.op_type == "Flatten":
        fits = attribute(node, "axis", 1) == 1 and axis == 0
    else:
        rank, axes = max(len(source), len(result)), integers(node, 1, "axes")
        fits = bool(axes) and min(each % rank for each in axes or ()) > axis
    return {0: axis} if fits else None


def _transpose(node: ir.Node, axis: int, _result: Shape, edit: Editor) -> Axes | None:
    order = permutation(node, edit)
    return {0: order[axis]} if order else None


def _reduce(node: ir.Node, axis: int, result: Shape, edit: Editor) -> Axes | None:
    rank, axes = len(_shape(node, 0, edit)), integers(node, 1, "axes")
    return {0: axis} if axes and min(each % rank for each in axes) > axis else None


def _slice(node: ir.Node, axis: int, result: Shape, _edit: Editor) -> Axes | None:
    axes = integers(node, 3, "axes")
    return {0: axis} if axes and axis not in (each % len(result) for each in axes) else None


def _on_another_axis(node: ir.Node, axis: int, result: Shape, _edit: Editor) -> Axes | None:
    if attribute(node, "axis", 0) % len(result) == axis:
        return None
    return dict.fromkeys(range(len(node.inputs) if node.op_type == "Concat" else 1), axis)


def _gather(node: ir.Node, axis: int, _result: Shape, edit: Editor) -> Axes | None:
    first = attribute(node, "axis", 0) % len(_shape(node, 0, edit))
    return {0: axis} if axis < first else None


def _contrib(names: str) -> list[str]:
    return [f"{MICROSOFT}.{name}" for name in names.split()]


_FINDERS: dict[str, _Finder] = {
    **dict.fromkeys([*ELEMENTWISE, "Identity", *_contrib("Gelu QuickGelu")], _broadcast),
    **dict.fromkeys(_contrib("BiasGelu FastGelu"), _before_last),
    **dict.fromkeys(
        _contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"), _before_last
    ),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _before_axis),
    **dict.fromkeys(("SimplifiedLayerNormalization", "Softmax", "LogSoftmax"), _before_axis),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"), _reduce),
    **dict.fromkeys(("Concat", "Split"), _on_another_axis),
    **dict.fromkeys(RESHAPES, _reshape),
    "MatMul": _mat_mul,
    "Gemm": _gemm,
    _MAT_MUL_N_BITS: _first_before_last,
    MULTI_HEAD_ATTENTION: _attention,
    "Transpose": _transpose,
    "Slice": _slice,
    "Gather": _gather,
}
