"""Pads in the forms that a target which compiles for fixed shapes takes and computes correctly."""

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import attribute, is_read, operand, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import integer_constant, integers
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.rewrite.rules.padding import is_dilated, pads_of

_NO_FIXED_SHAPE = Declined("the shape is not fixed")
_POOLS = ("AveragePool", "MaxPool")
_EDGE_RANK = 4  # an edge Pad over more axes fails to compile


@rule(("Conv", "ConvTranspose", *_POOLS), Fidelity.EXACT)
def make_auto_pad_explicit(node: ir.Node, edit: Editor) -> Outcome:
    """auto_pad becomes pads, on a target with fixed shapes."""
    mode = attribute(node, "auto_pad", "NOTSET")
    if not edit.target.needs_fixed_shapes or mode == "NOTSET":
        return None
    shape, kernel = edit.shapes[required(node)].static_shape(), _kernel(node, edit)
    if shape is None or kernel is None:
        return _NO_FIXED_SHAPE
    if attribute(node, "output_shape"):
        return Declined("output_shape decides the pads")
    if node.op_type in _POOLS and (is_dilated(node) or attribute(node, "ceil_mode")):
        return Declined("runtimes disagree on auto_pad beside dilations or ceil_mode")
    totals = [0] * len(kernel) if mode == "VALID" else _same_totals(node, shape[2:], kernel)
    if min(totals) < 0:
        return Declined("the stride outruns the window, and runtimes disagree on where that starts")
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    pads = more + less if mode == "SAME_LOWER" else less + more
    del node.attributes["auto_pad"]
    edit.set_attribute(node, "pads", pads)
    return None


def _kernel(node: ir.Node, edit: Editor) -> list[int] | None:
    if node.op_type in _POOLS:
        return list(attribute(node, "kernel_shape"))
    weight = edit.shapes[required(node, 1)].static_shape()
    return None if weight is None else list(weight[2:])


def _same_totals(node: ir.Node, sizes: tuple[int, ...], kernel: list[int]) -> list[int]:
    """What SAME adds to each axis, at both ends together."""
    strides, dilations = (attribute(node, n, [1] * len(kernel)) for n in ("strides", "dilations"))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    if node.op_type == "ConvTranspose":
        extras = attribute(node, "output_padding", [0] * len(kernel))
        return [s + e - stride for s, e, stride in zip(spans, extras, strides, strict=True)]
    totals = [
        span - 1 - (size - 1) % stride
        for span, size, stride in zip(spans, sizes, strides, strict=True)
    ]
    return [0 if total == -1 else total for total in totals]  # the last element is merely unread


@rule(_POOLS, Fidelity.ROUNDING)
def replace_ceil_mode(pool: ir.Node, edit: Editor) -> Outcome:
    """A pool's ceil_mode becomes pads at the ends, on a target with fixed shapes."""
    if not edit.target.needs_fixed_shapes or not attribute(pool, "ceil_mode"):
        return None
    x, kernel = required(pool), attribute(pool, "kernel_shape")
    if (shape := edit.shapes[x].static_shape()) is None:
        return _NO_FIXED_SHAPE
    if is_dilated(pool) or attribute(pool, "auto_pad", "NOTSET") != "NOTSET":
        return Declined("runtimes disagree on ceil_mode beside dilations or auto_pad")
    if any(map(is_read, pool.outputs[1:])):
        return Declined("the indices are read")
    rank = len(kernel)
    pads, strides = attribute(pool, "pads", [0] * 2 * rank), attribute(pool, "strides", [1] * rank)
    begins, ends = list(pads[:rank]), list(pads[rank:])
    extras = list(map(_overhang, shape[2:], kernel, strides, begins, ends))
    changes: dict[str, int | None] = {"ceil_mode": None}
    if any(extras) and attribute(pool, "count_include_pad"):  # it counts its own pads, not these
        if any(pads) and edit.opset < 11:
            return Declined("its own pads need a Pad of opset 11 or later")
        if any(pads):
            border = integer_constant(edit, pool, [0, 0, *begins, 0, 0, *ends], "pads")
            x, begins, ends = edit.op(pool, "Pad", x, border), [0] * rank, [0] * rank
        changes["count_include_pad"] = None
    ends = [end + extra for end, extra in zip(ends, extras, strict=True)]
    twin = edit.copy(pool, pool, [x], pads=begins + ends, **changes)
    edit.replace(pool.outputs[0], twin.outputs[0])
    return None


def _overhang(size: int, window: int, stride: int, begin: int, end: int) -> int:
    """How far the last window passes the pads. One that would start in them does not count."""
    slack = size + begin + end - window
    extra = -slack % stride
    return extra if slack + extra < size + begin else 0


@rule("Pad", Fidelity.EXACT)
def pad_every_axis(pad: ir.Node, edit: Editor) -> Outcome:
    """A Pad with a list of axes gets pads for all of them, on a target with fixed shapes."""
    if not edit.target.needs_fixed_shapes or operand(pad, 3) is None:
        return None
    if (pads := pads_of(pad, edit)) is None:
        return Declined("the pads or the axes are not known before the model runs")
    inputs = [required(pad), integer_constant(edit, pad, pads, "pads"), operand(pad, 2)]
    edit.replace(pad.outputs[0], edit.copy(pad, pad, list(filter(None, inputs))).outputs[0])
    return None


@rule("Pad", Fidelity.EXACT)
def pad_with_slices(pad: ir.Node, edit: Editor) -> Outcome:
    """A Pad that wraps, crops and reflects, or repeats a volume's edge becomes Slice and Concat."""
    x, mode, pads = required(pad), attribute(pad, "mode", "constant"), integers(pad, 1)
    if not edit.target.needs_fixed_shapes or mode == "constant" or operand(pad, 3) is not None:
        return None
    shape = edit.shapes[x].static_shape()
    if shape is None or pads is None or constant_tensor(x) is not None:
        return None
    is_taken = {"reflect": min(pads) >= 0, "edge": len(shape) <= _EDGE_RANK}.get(mode, False)
    if is_taken:
        return None
    borders = list(zip(shape, pads, pads[len(shape) :], strict=False))
    for size, begin, end in borders:
        kept = size + min(begin, 0) + min(end, 0)
        if kept < 1 or (mode != "edge" and max(begin, end) > kept - (mode == "reflect")):
            return Declined("a border is wider than what it copies")
    for axis, (size, begin, end) in enumerate(borders):
        start, stop = -min(begin, 0), size + min(end, 0)
        x = x if (start, stop) == (0, size) else _slice(pad, x, axis, start, stop, edit)
        if mode != "reflect" and max(begin, end) > 0:
            x = _with_border(pad, x, axis, stop - start, max(begin, 0), max(end, 0), edit)
    if mode == "reflect":
        grown = integer_constant(edit, pad, [max(width, 0) for width in pads], "pads")
        x = edit.copy(pad, pad, [x, grown]).outputs[0]
    edit.replace(pad.outputs[0], x)
    return None


def _with_border(
    pad: ir.Node, x: ir.Value, axis: int, size: int, begin: int, end: int, edit: Editor
) -> ir.Value:
    if attribute(pad, "mode") == "wrap":
        cuts = [(size - begin, size)] * (begin > 0), [(0, end)] * (end > 0)
    else:
        cuts = [(0, 1)] * begin, [(size - 1, size)] * end
    head, tail = ([_slice(pad, x, axis, *cut, edit) for cut in side] for side in cuts)
    return edit.op(pad, "Concat", *head, x, *tail, axis=axis)


def _slice(
    before: ir.Node, x: ir.Value, axis: int, start: int, stop: int, edit: Editor
) -> ir.Value:
    bounds = (integer_constant(edit, before, [number], "slice") for number in (start, stop, axis))
    return edit.op(before, "Slice", x, *bounds)
