"""Nodes that give back their input."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import is_read, required
from qwright.graph.randomness import is_random
from qwright.graph.weights import BIG
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import either_order, integers, permutation
from qwright.rewrite.rule import rule

_Test = Callable[[ir.Node, Editor], bool]


def _keeps_shape(node: ir.Node, edit: Editor, value: ir.Value | None = None) -> bool:
    return edit.shapes.same_shape(value or required(node), node.outputs[0])


def _keeps_type(node: ir.Node, edit: Editor) -> bool:
    source = edit.shapes[required(node)].dtype
    # A Cast between equal float8 types still saturates.
    return (
        source is not None
        and source == edit.shapes[node.outputs[0]].dtype
        and source != ir.DataType.FLOAT8E5M2
    )


def _slices_nothing(node: ir.Node, edit: Editor) -> bool:
    steps = integers(node, 4, default=[1])
    return steps is not None and min(steps, default=1) > 0 and _keeps_shape(node, edit)


def _keeps_order(node: ir.Node, edit: Editor) -> bool:
    order = permutation(node, edit)
    return order is not None and order == sorted(order)


_GIVES_FIRST_INPUT: dict[str, _Test] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Expand", "Tile"), _keeps_shape),
    **dict.fromkeys(("Concat", "Sum", "Mean", "Min", "Max"), lambda n, _: len(n.inputs) == 1),
    **dict.fromkeys(("Cast", "CastLike"), _keeps_type),
    "Slice": _slices_nothing,
    "Transpose": _keeps_order,
    "Split": lambda node, _: len(node.outputs) == 1,
    "Pad": lambda node, _: (pads := integers(node, 1, "pads")) is not None and not any(pads),
    "Dropout": lambda node, _: not is_random(node, {}) and not any(map(is_read, node.outputs[1:])),
}


@rule(_GIVES_FIRST_INPUT, Fidelity.EXACT)
def remove_no_op(node: ir.Node, edit: Editor) -> None:
    """Remove a Reshape, Cast, Slice, Pad, Dropout or the like that changes nothing."""
    if is_read(node.outputs[0]) and _GIVES_FIRST_INPUT[node.op_type](node, edit):
        edit.replace(node.outputs[0], required(node))


def _is_all(value: ir.Value | None, number: float) -> bool:
    """To the bit, so that 0 is not -0."""
    tensor = constant_tensor(value)
    if tensor is None or tensor.nbytes >= 16 * BIG or tensor.size == 0:
        return False
    array = tensor.numpy()
    return array.tobytes() == np.full(array.shape, number).astype(array.dtype).tobytes()


def _drop_neutral(node: ir.Node, edit: Editor, neutral: float) -> None:
    commutes = node.op_type in ("Add", "Mul", "And", "Or")
    for kept, other in list(either_order(node))[: 1 + commutes]:
        if _is_all(other, neutral) and _keeps_shape(node, edit, kept):
            edit.replace(node.outputs[0], kept)
            return


_NEUTRAL = {"Mul": 1.0, "Div": 1.0, "Sub": 0.0, "Add": -0.0, "And": 1.0, "Or": 0.0}


@rule(_NEUTRAL, Fidelity.EXACT)
def remove_neutral_operand(node: ir.Node, edit: Editor) -> None:
    """Remove x * 1, x / 1, x - 0, an integer x + 0, x and true, and x or false."""
    _drop_neutral(node, edit, _NEUTRAL[node.op_type])


@rule(("Add", "Pow"), Fidelity.ROUNDING)
def remove_neutral_float_operand(node: ir.Node, edit: Editor) -> None:
    """Remove x ** 1, and a float x + 0, which only turns -0 into 0."""
    _drop_neutral(node, edit, 0.0 if node.op_type == "Add" else 1.0)


@rule("Where", Fidelity.ROUNDING)
def remove_decided_where(node: ir.Node, edit: Editor) -> None:
    """Remove a Where whose condition is the same everywhere. Runtimes may drop the sign of -0."""
    for condition, index in ((1, 1), (0, 2)):
        if _is_all(required(node), condition) and _keeps_shape(node, edit, required(node, index)):
            edit.replace(node.outputs[0], required(node, index))
            return
