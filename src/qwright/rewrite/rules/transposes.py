"""Transposes that merge or cancel."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import operator, producer, required
from qwright.graph.weights import deferred
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.elementwise import CORRECTLY_ROUNDED, ELEMENTWISE
from qwright.rewrite.patterns import is_private, is_shared_weight, permutation
from qwright.rewrite.rule import rule

_LARGEST_REGION = 32


@rule("Transpose", Fidelity.EXACT)
def merge_transposes(node: ir.Node, edit: Editor) -> None:
    """Transpose -> Transpose becomes one Transpose, or nothing."""
    first = producer(required(node), "Transpose")
    inner, outer = first and permutation(first, edit), permutation(node, edit)
    if first is None or not inner or not outer or len(inner) != len(outer):
        return
    order = [inner[axis] for axis in outer]
    if order == sorted(order):
        edit.replace(node.outputs[0], required(first))
    elif is_private(first.outputs[0]):
        edit.replace(node.outputs[0], edit.op(node, "Transpose", required(first), perm=order))


@rule("Transpose", Fidelity.EXACT)
def cancel_transposes(node: ir.Node, edit: Editor) -> None:
    """Remove Transposes that undo each other across exact elementwise operators, such as Add."""
    _cancel(node, edit, CORRECTLY_ROUNDED)


@rule("Transpose", Fidelity.ROUNDING)
def cancel_transposes_around_functions(node: ir.Node, edit: Editor) -> None:
    """Remove Transposes that undo each other across any elementwise operators, such as Sigmoid."""
    _cancel(node, edit, ELEMENTWISE)


def _cancel(last: ir.Node, edit: Editor, elementwise: frozenset[str]) -> None:
    if operator(required(last).producer()) not in elementwise:
        return
    order = permutation(last, edit)
    found = order and _region(last, order, edit, elementwise)
    if not order or not found:
        return
    region, moved = found
    for node in sorted(region, key=edit.position):
        inputs = [
            v and (moved.get(v) or _transposed_constant(node, v, order, edit)) for v in node.inputs
        ]
        moved[node.outputs[0]] = edit.copy(node, node, inputs).outputs[0]
    edit.replace(last.outputs[0], moved[required(last)])


def _region(
    last: ir.Node, order: list[int], edit: Editor, elementwise: frozenset[str]
) -> tuple[list[ir.Node], dict[ir.Value, ir.Value]] | None:
    """The elementwise nodes that only feed `last`, and what stands for each of their inputs."""
    undone = np.argsort(order).tolist()
    region: list[ir.Node] = []
    moved: dict[ir.Value, ir.Value] = {}
    pending, cancels = [required(last)], False
    while pending:
        value = pending.pop()
        node, shape = value.producer(), edit.shapes.shape(value)
        if node is not None and operator(node) == "Transpose" and permutation(node, edit) == undone:
            moved[value], cancels = required(node), True
        elif shape is not None and len(shape) <= len(order) and all(size == 1 for size in shape):
            moved[value] = value
        elif _can_transpose(value):
            continue
        elif node is None or operator(node) not in elementwise or node.graph is not last.graph:
            return None
        elif node not in region:
            region.append(node)
            pending += (value for value in node.inputs if value is not None)
        if len(region) > _LARGEST_REGION:
            return None
    inside = {last, *region}
    results = [node.outputs[0] for node in region]
    closed = all(not v.is_graph_output() and set(v.consumers()) <= inside for v in results)
    return (region, moved) if cancels and closed and region else None


def _can_transpose(value: ir.Value) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.dtype != ir.DataType.STRING and not is_shared_weight(value)


def _transposed_constant(
    reader: ir.Node, value: ir.Value, order: list[int], edit: Editor
) -> ir.Value:
    tensor = constant_tensor(value)
    assert tensor is not None
    shape = (1,) * (len(order) - len(tensor.shape)) + tuple(tensor.shape.numpy())
    moved = deferred(
        lambda: tensor.numpy().reshape(shape).transpose(order),
        tensor.dtype,
        [shape[axis] for axis in order],
    )
    return edit.constant(reader, moved, f"{value.name}_transposed")
