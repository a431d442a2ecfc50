"""Things that are computed or stored twice."""

from collections.abc import Hashable

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, is_read, operator
from qwright.graph.weights import digest, sample
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import is_pure
from qwright.rewrite.quantizers import readers_by_grid
from qwright.rewrite.rule import ANY_NODE, INITIALIZER, rule
from qwright.shapes.dim import Dim

_PLAIN = {
    ir.AttributeType[kind + many] for kind in ("INT", "FLOAT", "STRING") for many in ("", "S")
}


@rule(INITIALIZER, Fidelity.EXACT)
def merge_equal_initializers(value: ir.Value, edit: Editor) -> None:
    """Store equal constants once."""
    tensor = constant_tensor(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
        return
    # Each test is dearer than the last, and is only made of tensors that the last left together.
    shape = tensor.shape.numpy()
    key: tuple[Hashable, ...] = (value.graph, tensor.dtype, shape, _bound_grids(value, edit))
    for test in (sample, digest):
        first = edit.seen.setdefault(key, value)
        if first is value:
            return
        if first is not None and (earlier := constant_tensor(first)) is not None:
            edit.seen[*key, test(earlier)] = first
        edit.seen[key] = None
        key = (*key, test(tensor))
    first = edit.seen.setdefault(key, value)
    if first is not value and first.is_initializer():
        edit.redirect(value, first)


@rule(ANY_NODE, Fidelity.EXACT)
def merge_equal_nodes(node: ir.Node, edit: Editor) -> None:
    """Compute a common subexpression once. DQ nodes stay apart: each may complete a node unit."""
    if operator(node) in ("", "Identity", DQ):
        return
    key = _signature(node, edit)
    other = edit.seen.get(key)
    if other is None or edit.is_erased(other) or _signature(other, edit) != key:
        edit.seen[key] = node
    elif other is not node and is_pure(node):
        dropped, kept = sorted((node, other), key=edit.position, reverse=True)
        if (dtype := edit.shapes[node.outputs[0]].dtype) and dtype.is_floating_point():
            edit.lineage.merged(dropped, kept)
        edit.seen[key] = _keep_earlier(node, other, edit)


def _bound_grids(value: ir.Value, edit: Editor) -> Hashable:
    """Return the parameters that the target takes as part of these codes, if it does."""
    return frozenset(readers_by_grid(value, edit)) if edit.target.binds_scale_to_codes else None


def _signature(node: ir.Node, edit: Editor) -> Hashable:
    attributes = frozenset((name, _frozen(a)) for name, a in node.attributes.data.items())
    slots = tuple((bool(value.name), _bound_grids(value, edit)) for value in node.outputs)
    return node.graph, node.op_identifier(), node.inputs, attributes, slots


def _frozen(attribute: ir.Attr) -> Hashable:
    """Floats go by their text, in which 0 and -0 differ."""
    value = attribute.value
    if attribute.type is ir.AttributeType.TENSOR and value.dtype != ir.DataType.STRING:
        return value.dtype, value.shape.numpy(), digest(value)
    return repr(value) if attribute.type in _PLAIN else id(value)


@rule(ANY_NODE, Fidelity.EXACT)
def merge_equal_shapes(node: ir.Node, edit: Editor) -> None:
    """Compute once the small tensors that shape inference proves equal, such as a batch size."""
    if len(node.outputs) != 1 or not (fact := edit.shapes[node.outputs[0]]).may_have_values:
        return
    if operator(node) in ("", "Constant", "Identity") or fact.values is None:
        return
    items = tuple(fact.values.flat)
    if all(isinstance(item, int | Dim) for item in items) and any(
        isinstance(i, Dim) for i in items
    ):
        key = (node.graph, fact.dtype, fact.shape, items)
        other = edit.seen.get(key)
        edit.seen[key] = (
            node if other is None or edit.is_erased(other) else _keep_earlier(node, other, edit)
        )


def _keep_earlier(one: ir.Node, other: ir.Node, edit: Editor) -> ir.Node:
    kept, dropped = sorted((one, other), key=edit.position)
    for old, new in zip(dropped.outputs, kept.outputs, strict=True):
        if old is not new and is_read(old):
            edit.replace(old, new)
    return kept
