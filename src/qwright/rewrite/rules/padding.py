"""Pad nodes that the next window operator can do itself."""

import math

import onnx_ir as ir

from qwright.graph.operators import attribute, is_read, operand, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import feeder, integers, is_never_negative, scalar
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.shapes.dim import at_most


@rule(("Conv", "AveragePool", "MaxPool"), Fidelity.ROUNDING)
def fold_pad(node: ir.Node, edit: Editor) -> Outcome:
    """Pad goes into a Conv's or a pool's own pads, where those are filled with the same value."""
    pad = feeder(node, "Pad")
    if pad is None:
        return None
    added = _spatial_pads(pad, edit)
    if added is None or attribute(pad, "mode", "constant") != "constant":
        return Declined("it does not add a constant border to the spatial axes alone")
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        return Declined("the operator finds its own pads from its input's size")
    own = (auto_pad == "NOTSET" and attribute(node, "pads")) or [0] * len(added)
    pads = [a + b for a, b in zip(own, added, strict=True)]
    fill = fill_of(pad)
    if node.op_type == "MaxPool":
        same_fill = fill == -math.inf or (fill == 0 and is_never_negative(required(pad)))
    else:
        counts_own = node.op_type == "Conv" or attribute(node, "count_include_pad") or not any(own)
        same_fill = fill == 0 and counts_own
    if not same_fill:
        return Declined(f"{node.op_type} pads with another value")
    if node.op_type != "Conv" and not _windows_stay_the_same(node, pads):
        return Declined("the pool would place its windows differently")
    if node.op_type != "Conv" and _may_pool_the_border_alone(node, required(pad), pads, edit):
        return Declined("an axis may be empty, which a pool does not accept")
    counted = {"count_include_pad": 1} if node.op_type == "AveragePool" else {}
    inputs = [required(pad), *node.inputs[1:]]
    edit.replace(
        node.outputs[0],
        edit.copy(node, node, inputs, pads=pads, auto_pad=None, **counted).outputs[0],
    )
    return None


def fill_of(pad: ir.Node) -> float | None:
    return attribute(pad, "value", 0.0) if operand(pad, 2) is None else scalar(operand(pad, 2))


def pads_of(pad: ir.Node, edit: Editor) -> list[int] | None:
    """What a Pad adds before each axis and then after each, even if it lists only some axes."""
    given = integers(pad, 1, "pads")
    if given is None or operand(pad, 3) is None:
        return given
    axes, rank = integers(pad, 3), edit.shapes[required(pad)].rank
    if axes is None or rank is None:
        return None
    pads = [0] * 2 * rank
    for axis, begin, end in zip(axes, given, given[len(axes) :], strict=False):
        pads[axis % rank], pads[axis % rank + rank] = begin, end
    return pads


def is_dilated(node: ir.Node) -> bool:
    return any(step != 1 for step in attribute(node, "dilations", ()))


def may_pool_only_padding(pool: ir.Node, edit: Editor) -> bool:
    """Return whether a window may miss the input: a dilated one can step over a short axis."""
    kernel, shape = attribute(pool, "kernel_shape"), edit.shapes.shape(required(pool))
    pads = attribute(pool, "pads", [0] * 2 * len(kernel))
    is_same = attribute(pool, "auto_pad", "NOTSET").startswith("SAME")
    for axis, step in enumerate(attribute(pool, "dilations", [1] * len(kernel))):
        before, after = pads[axis], pads[axis + len(kernel)]
        if max(before, after) > (kernel[axis] - 1) * step:
            return True
        if step > 1 and (before or is_same) and not (shape and at_most(step, shape[axis + 2])):
            return True
    return False


def _spatial_pads(pad: ir.Node, edit: Editor) -> list[int] | None:
    pads = pads_of(pad, edit)
    if pads is None or min(pads, default=0) < 0:
        return None
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return None if any(before[:2] + after[:2]) else before[2:] + after[2:]


def _may_pool_the_border_alone(pool: ir.Node, x: ir.Value, pads: list[int], edit: Editor) -> bool:
    kernel, shape = attribute(pool, "kernel_shape"), edit.shapes.shape(x)
    return any(
        pads[axis] + pads[axis + len(kernel)] >= size
        and not (shape and at_most(1, shape[axis + 2]))
        for axis, size in enumerate(kernel)
    )


def _windows_stay_the_same(pool: ir.Node, pads: list[int]) -> bool:
    """Each window must keep at least one real element, and no index may be read."""
    kernel = list(attribute(pool, "kernel_shape")) * 2
    if is_dilated(pool) or attribute(pool, "ceil_mode") or any(map(is_read, pool.outputs[1:])):
        return False
    return all(pad < size for pad, size in zip(pads, kernel, strict=True))
