"""Slices and Concats that merge."""

from typing import TypeAlias

import onnx_ir as ir

from qwright.graph.operators import attribute, is_read, operator, producer, reader_count, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import feeder, integer_constant, integers, op_with_list
from qwright.rewrite.rule import rule

Cuts: TypeAlias = dict[int, tuple[int, int, int]]  # start, end and step, by axis
_NO_END = 2**63 - 1
_MOST_PARTS = 32


def cuts_of(node: ir.Node, edit: Editor) -> Cuts | None:
    starts, ends = integers(node, 1, "starts"), integers(node, 2, "ends")
    if starts is None or ends is None:
        return None
    axes = integers(node, 3, "axes", default=range(len(starts)))
    steps = integers(node, 4, default=[1] * len(starts))
    rank = edit.shapes[required(node)].rank
    if axes is None or steps is None or (rank is None and min(axes, default=0) < 0):
        return None
    axes = [axis + (rank or 0) if axis < 0 else axis for axis in axes]
    return dict(zip(axes, zip(starts, ends, steps, strict=False), strict=False))


@rule("Slice", Fidelity.EXACT)
def merge_slices(node: ir.Node, edit: Editor) -> None:
    """Slice -> Slice becomes one Slice, when their bounds are constant."""
    first = feeder(node, "Slice")
    cuts, later = first and cuts_of(first, edit), first and cuts_of(node, edit)
    if first is None or not cuts or not later:
        return
    for axis, (start, end, step) in later.items():
        if axis in cuts:
            offset, limit, stride = cuts[axis]
            if min(start, end, offset, limit) < 0 or min(step, stride) < 1:
                return
            start, end = (min(offset + index * stride, _NO_END) for index in (start, end))
            end, step = min(end, limit), min(step * stride, _NO_END)
        cuts[axis] = (start, end, step)
    starts, ends, steps = zip(*cuts.values(), strict=True)
    if edit.opset < 10:
        merged = edit.op(node, "Slice", required(first), starts=starts, ends=ends, axes=list(cuts))
    else:
        lists = {"starts": starts, "ends": ends, "axes": list(cuts), "steps": steps}
        bounds = [integer_constant(edit, node, items, name) for name, items in lists.items()]
        merged = edit.op(node, "Slice", required(first), *bounds)
    edit.replace(node.outputs[0], merged)


def _part(node: ir.Node, edit: Editor) -> tuple[int, range, int] | None:
    """The axis, the indices taken and the axis's length, of a Slice that takes one run of it."""
    cuts = cuts_of(node, edit) if operator(node) == "Slice" else None
    shape = edit.shapes.shape(required(node)) if cuts else None
    if cuts is None or shape is None or len(cuts) != 1:
        return None
    ((axis, (start, end, step)),) = cuts.items()
    size = shape[axis] if 0 <= axis < len(shape) else None
    return (axis, range(size)[start:end], size) if isinstance(size, int) and step == 1 else None


@rule("Slice", Fidelity.EXACT)
def slices_to_split(node: ir.Node, edit: Editor) -> None:
    """Slices that share out all of one axis become a Split."""
    source = required(node)
    own = _part(node, edit) if 1 < reader_count(source) <= _MOST_PARTS else None
    if own is None or own[1].start != 0 or not own[1] or not is_read(node.outputs[0]):
        return
    axis, first, size = own
    siblings = [n for n, index in source.uses() if index == 0 and n.graph is node.graph]
    found = [(n, part[1]) for n in siblings if (part := _part(n, edit)) and part[0] == axis]
    by_start = {taken.start: (n, taken) for n, taken in found if taken}
    parts = [(node, first)]
    while (stop := parts[-1][1].stop) in by_start:
        parts.append(by_start[stop])
    if stop == size and len(parts) > 1:
        earliest, sizes = min((n for n, _ in parts), key=edit.position), [len(t) for _, t in parts]
        split = op_with_list(
            edit, earliest, "Split", source, "split", sizes, axis=axis, outputs=len(sizes)
        )
        for (part_node, _), value in zip(parts, split.outputs, strict=True):
            edit.replace(part_node.outputs[0], value)


def _axis_of(node: ir.Node, edit: Editor) -> int:
    axis: int = attribute(node, "axis", 0)
    return axis + (edit.shapes[node.outputs[0]].rank or 0) if axis < 0 else axis


@rule("Concat", Fidelity.EXACT)
def merge_concats(node: ir.Node, edit: Editor) -> None:
    """Concat takes in the Concats that feed it, drops empty parts and undoes a Split."""
    axis = _axis_of(node, edit)
    parts: list[ir.Value | None] = []
    split = producer(required(node), "Split")
    if split is not None and tuple(split.outputs) == node.inputs and _axis_of(split, edit) == axis:
        edit.replace(node.outputs[0], required(split))
        return
    for index in range(len(node.inputs)):
        inner, shape = feeder(node, "Concat", index=index), edit.shapes.shape(required(node, index))
        if inner is not None and _axis_of(inner, edit) == axis and len(inner.inputs) <= _MOST_PARTS:
            parts += inner.inputs
        elif shape is None or shape[axis : axis + 1] != (0,):
            parts.append(required(node, index))
    if parts and tuple(parts) != node.inputs:
        edit.replace(node.outputs[0], edit.copy(node, node, parts).outputs[0])
