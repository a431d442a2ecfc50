"""Q and DQ on both sides of nodes that only move data, for a target that runs only node units."""

import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import (
    DQ,
    RESHAPES,
    Q,
    is_read,
    operator,
    producer,
    required,
)
from qwright.graph.qdq import arithmetic_type
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import exceeds_rank, feeder, integer_constant, is_private
from qwright.rewrite.quantizers import NOT_CONSTANT, add_quantizer, mismatch
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.rewrite.rules.padding import fill_of
from qwright.rewrite.rules.propagation import (
    CROSSED,
    differs_on_codes,
    moves_a_weight,
    read_outputs,
)
from qwright.rewrite.rules.qdq_pairs import changes_codes

_ACTIVATION_CODES = ("int8", "uint8", "int16", "uint16")


@rule(CROSSED, Fidelity.EXACT)
def wrap_node_on_codes(node: ir.Node, edit: Editor) -> Outcome:
    """Q -> Reshape becomes Q -> DQ -> Reshape -> Q, on a target that runs only node units."""
    q = producer(required(node), Q)
    if q is None or not _should_be_a_unit(node, edit) or is_weight(required(q)):
        return None
    grid = _shared_grid(node, q, required(q), edit)
    if isinstance(grid, Declined):
        return grid
    real = add_quantizer(node, DQ, required(node), grid, edit)
    twin = edit.copy(node, node, [real, *node.inputs[1:]])
    results = [
        (old, edit.copy(q, node, [new, *q.inputs[1:]]).outputs[0])
        for old, new in read_outputs(node, twin)
    ]
    for old, new in results:
        edit.replace(old, new)
    return None


@rule(CROSSED | {"Concat", "Pad"}, Fidelity.EXACT)
def requantize_moved_data(node: ir.Node, edit: Editor) -> Outcome:
    """DQ -> Reshape gains a Q -> DQ on the same grid, on a target that runs only node units."""
    dq = producer(required(node), DQ)
    if dq is None or not _should_be_a_unit(node, edit) or moves_a_weight(node):
        return None
    if all(map(_is_only_quantized, filter(is_read, node.outputs))) or _will_merge(node):
        return None
    for value in node.inputs[1:] if node.op_type == "Concat" else ():
        if (other := producer(value, DQ)) is None or mismatch(dq, other, edit):
            return Declined("its inputs are not all on one grid")
    if node.op_type == "Pad" and fill_of(node) != 0:
        return Declined("it pads with a value that may have no code")
    grid = _shared_grid(node, dq, required(node), edit)
    if isinstance(grid, Declined):
        return grid
    twin = edit.copy(node, node, node.inputs)
    results = [
        (old, add_quantizer(node, DQ, add_quantizer(node, Q, new, grid, edit), grid, edit))
        for old, new in read_outputs(node, twin)
    ]
    for old, new in results:
        edit.replace(old, new)
    return None


@rule(Q, Fidelity.EXACT)
def quantize_before_moving(q: ir.Node, edit: Editor) -> Outcome:
    """Reshape -> Q gains a Q -> DQ before it, on a target that runs only node units."""
    return _quantize_input(feeder(q, *(CROSSED - {"Split"})), q, edit)


@rule(Q, Fidelity.EXACT)
def quantize_before_clamp(q: ir.Node, edit: Editor) -> Outcome:
    """A Relu or Clip that Q does not absorb becomes a unit, on a target that runs only those."""
    # Or the layer before it would run in float. Q is monotonic, so it commutes with a clamp.
    return _quantize_input(feeder(q, "Relu", "Clip"), q, edit)


def _quantize_input(node: ir.Node | None, q: ir.Node, edit: Editor) -> Outcome:
    if node is None or not _should_be_a_unit(node, edit):
        return None
    source = required(node)
    if producer(source, DQ) or is_weight(source):
        return None
    grid = _shared_grid(node, q, source, edit)
    if isinstance(grid, Declined):
        return grid
    codes = edit.copy(q, node, [source, *q.inputs[1:]]).outputs[0]
    twin = edit.copy(node, node, [add_quantizer(node, DQ, codes, grid, edit), *node.inputs[1:]])
    edit.replace(node.outputs[0], twin.outputs[0])
    return None


@rule(RESHAPES, Fidelity.EXACT)
def merge_reshape_units(node: ir.Node, edit: Editor) -> None:
    """Two Reshapes on one grid become one, on a target that runs only node units."""
    middle = feeder(node, DQ) if _should_be_a_unit(node, edit) else None
    q = middle and feeder(middle, Q)
    first = q and feeder(q, *RESHAPES)
    dq = first and producer(required(first), DQ)
    if middle is None or q is None or dq is None or mismatch(q, middle, edit):
        return
    shape, real = edit.shapes[node.outputs[0]].static_shape(), dq.outputs[0]
    same_type = edit.shapes[real].dtype == edit.shapes[node.outputs[0]].dtype
    if shape is None or 0 in shape or not same_type or changes_codes(dq, q, edit):
        return
    if not isinstance(_shared_grid(node, dq, real, edit), Declined):
        target = integer_constant(edit, node, shape, "shape")
        edit.replace(node.outputs[0], edit.op(node, "Reshape", real, target))


def _should_be_a_unit(node: ir.Node, edit: Editor) -> bool:
    return edit.target.quantizes_every_tensor and not any(
        exceeds_rank(value, edit) for value in (required(node), node.outputs[0])
    )


def _shared_grid(
    node: ir.Node, quantizer: ir.Node, real: ir.Value, edit: Editor
) -> QuantParams | Declined:
    """The parameters of a Q or DQ, if a round trip on the node's other side changes nothing."""
    grid = edit.params(quantizer)
    if grid is None:
        return NOT_CONSTANT
    if grid.axis is not None or grid.storage.name not in _ACTIVATION_CODES:
        return Declined("a unit needs 8 or 16-bit codes with one scale")
    dtype = edit.shapes[real].dtype
    if dtype is None or not dtype.numpy() == grid.scale.dtype == arithmetic_type(quantizer, grid):
        return Declined("the scale is not of the tensor's type")
    if not grid.scale > 0:
        return Declined("the scale is not positive")
    return differs_on_codes(node, grid, edit) or changes_codes(quantizer, quantizer, edit) or grid


def _is_only_quantized(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(operator(n) == Q for n in value.consumers())


def _will_merge(node: ir.Node) -> bool:
    """A pair between two Reshapes, or two Transposes, would keep them apart."""
    family = RESHAPES if node.op_type in RESHAPES else {"Transpose"}
    result = node.outputs[0]
    return node.op_type in family and is_private(result) and result.consumers()[0].op_type in family
