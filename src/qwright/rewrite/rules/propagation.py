"""Move Q up and DQ down across operators that only move data, so that those run on the codes."""

import onnx
import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import (
    DQ,
    MOVES_DATA,
    RESHAPES,
    Q,
    attribute,
    is_read,
    operator,
    producer,
    reader_count,
    required,
)
from qwright.kernels.formats import INTEGER_STORAGE
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import feeder, is_private, is_shared_weight, permutation
from qwright.rewrite.quantizers import NOT_CONSTANT, mismatch, parameter_inputs
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.rewrite.rules.padding import may_pool_only_padding
from qwright.rewrite.rules.slices import cuts_of
from qwright.shapes.dim import product

CROSSED = (MOVES_DATA | {"MaxPool", "Resize"}) - {"Identity"}
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_SIGNED_PAIR = Declined("parting this int8 pair would slow its product; --target cpu moves it")
_EIGHT_BITS_ONLY = ("MaxPool", "Resize", "DepthToSpace", "SpaceToDepth")  # in ONNX Runtime


@rule(CROSSED, Fidelity.EXACT)
def sink_dequantize(node: ir.Node, edit: Editor) -> Outcome:
    """DQ -> Reshape becomes Reshape -> DQ; likewise Transpose, Gather, MaxPool and their kin."""
    dq = producer(required(node), DQ)
    if dq is None or not (is_private(dq.outputs[0]) or _is_quantized_again(node, dq, edit)):
        return None
    if edit.target.quantizes_every_tensor and not moves_a_weight(node):
        return None
    if _holds_a_unit_together(producer(required(dq), Q), edit):
        return _SIGNED_PAIR
    params = _params_across(node, edit.params(dq), edit, forward=True)
    if isinstance(params, Declined):
        return params
    moved = edit.copy(node, node, [required(dq), *node.inputs[1:]])
    pairs = read_outputs(node, moved)
    for old, new in [(old, _like(dq, node, new, params, edit)) for old, new in pairs]:
        edit.replace(old, new)
    return None


def read_outputs(node: ir.Node, twin: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """Each output that is read, with the same output of the node's copy."""
    pairs = zip(node.outputs, twin.outputs, strict=False)
    return [(old, new) for old, new in pairs if is_read(old)]


def moves_a_weight(node: ir.Node) -> bool:
    """Then it can be done to the codes before the model runs."""
    return node.op_type in CROSSED and all(map(is_weight, filter(None, node.inputs)))


def _is_quantized_again(node: ir.Node, dq: ir.Node, edit: Editor) -> bool:
    """Then the new DQ meets its Q, and both go."""
    readers = node.outputs[0].consumers() if is_private(node.outputs[0]) else ()
    return any(operator(q) == Q and not mismatch(dq, q, edit) for q in readers)


@rule(Q, Fidelity.EXACT)
def hoist_quantize(q: ir.Node, edit: Editor) -> Outcome:
    """Reshape -> Q becomes Q -> Reshape; likewise Transpose, Slice, MaxPool and their kin."""
    node = feeder(q, *(CROSSED - {"Split"}))
    if node is None or edit.target.quantizes_every_tensor:
        return None
    source = required(node)
    picks_a_part = node.op_type in ("Gather", "Slice", "MaxPool")
    if is_shared_weight(source) or (
        picks_a_part and (reader_count(source) > 1 or source.is_graph_input())
    ):
        return Declined("Q would have more to do, and no operator would gain it as its output")
    if _holds_a_unit_together(q, edit):
        return _SIGNED_PAIR
    params = _params_across(node, edit.params(q), edit, forward=False)
    if isinstance(params, Declined):
        return params
    codes = _like(q, q, source, params, edit)
    edit.replace(q.outputs[0], edit.copy(node, q, [codes, *node.inputs[1:]]).outputs[0])
    return None


def _holds_a_unit_together(q: ir.Node | None, edit: Editor) -> bool:
    """ONNX Runtime only fuses int8 activations while it can turn Q and DQ to uint8 as one pair."""
    params = None if q is None else edit.params(q)
    if q is None or params is None or params.storage.name != "int8" or is_weight(required(q)):
        return False
    readers = (n for dq in q.outputs[0].consumers() if operator(dq) == DQ for n in dq.successors())
    return any(operator(node) in _PRODUCTS for node in (required(q).producer(), *readers))


def _like(
    model: ir.Node, before: ir.Node, source: ir.Value, params: QuantParams, edit: Editor
) -> ir.Value:
    """Another such Q or DQ, on `source`."""
    inputs = parameter_inputs(before, params, edit) if params.block_size else model.inputs[1:]
    layout = {"axis": params.axis, "block_size": params.block_size or None}
    return edit.copy(model, before, [source, *inputs], **layout).outputs[0]


def _params_across(
    node: ir.Node, params: QuantParams | None, edit: Editor, *, forward: bool
) -> QuantParams | Declined:
    """The same grid on the node's other side."""
    if params is None:
        return NOT_CONSTANT
    if params.storage not in INTEGER_STORAGE or not _runs_on(node, params, edit.opset):
        return Declined(f"{node.op_type} does not run on {params.storage} codes")
    if declined := differs_on_codes(node, params, edit):
        return declined
    if params.axis is None:
        return params
    if node.op_type == "Transpose" and (order := permutation(node, edit)):
        order = order if forward else [order.index(axis) for axis in range(len(order))]
        arrays = [
            a.transpose(order) if params.block_size else a
            for a in (params.scale, params.zero_point)
        ]
        return QuantParams(
            arrays[0], arrays[1], order.index(params.axis % len(order)), params.block_size
        )
    kept = {} if params.block_size else _kept_axes(node, edit)
    axis = (kept if forward else {new: old for old, new in kept.items()}).get(params.axis)
    if axis is None:
        return Declined("the axis that the scales lie along does not come through whole")
    return QuantParams(params.scale, params.zero_point, axis)


def differs_on_codes(node: ir.Node, params: QuantParams, edit: Editor) -> Declined | None:
    """Why the node may not do to the codes just what it does to their values."""
    if node.op_type == "MaxPool":
        if not (params.scale > 0).all():
            return Declined(
                "the scale is not positive, so the largest code is not the largest value"
            )
        if any(map(is_read, node.outputs[1:])):
            return Declined("rounding makes ties, which would change the indices")
        if may_pool_only_padding(node, edit):
            return Declined("a window may hold only padding, whose value differs on the codes")
    if node.op_type == "Resize":
        extrapolates = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
        if attribute(node, "mode", "nearest") != "nearest" or extrapolates:
            return Declined("this Resize makes new values")
    return None


def _runs_on(node: ir.Node, params: QuantParams, opset: int) -> bool:
    dtype = ir.DataType.from_numpy(params.storage)
    if dtype.bitwidth < 8 and node.op_type != "Transpose":
        return False
    if dtype.bitwidth != 8 and node.op_type in _EIGHT_BITS_ONLY:
        return False
    allowed = onnx.defs.get_schema(node.op_type, opset).inputs[0].types
    return f"tensor({params.storage.name})" in allowed


def _kept_axes(node: ir.Node, edit: Editor) -> dict[int, int]:
    """Each axis of the input along which an index keeps its meaning, with its new place."""
    before, after = edit.shapes.shape(required(node)), edit.shapes.shape(node.outputs[0])
    if before is None or after is None:
        return {}
    if node.op_type in RESHAPES:
        places = {(size, product(after[i + 1 :])): i for i, size in enumerate(after)}
        keys = {i: (size, product(before[i + 1 :])) for i, size in enumerate(before)}
        return {i: places[key] for i, key in keys.items() if key in places}
    rank, grown = len(before), len(after) - len(before)
    if node.op_type in ("Gather", "Split"):
        cut = attribute(node, "axis", 0) % rank
        return {i: i + grown * (i > cut) for i in range(rank) if i != cut}
    if node.op_type == "Slice":
        cuts = cuts_of(node, edit)
        return {} if cuts is None else {i: i for i in range(rank) if i not in cuts}
    if node.op_type in ("Expand", "Tile"):
        return {i: i + grown for i in range(rank) if before[i] == after[i + grown]}
    return {0: 0, 1: 1} if node.op_type == "MaxPool" else {}


@rule(DQ, Fidelity.EXACT)
def give_each_reader_its_dq(dq: ir.Node, edit: Editor) -> None:
    """Copy a shared DQ for each of its readers, on a target that fuses only whole node units."""
    value = dq.outputs[0]
    if not edit.target.wants_node_units or is_private(value):
        return
    uses = [use for use in value.uses() if use.node.graph is dq.graph]
    keeps_one = len(uses) == reader_count(value) and not value.is_graph_output()
    for reader, index in sorted(uses, key=lambda use: edit.position(use.node))[keeps_one:]:
        edit.set_input(reader, index, edit.copy(dq, reader, dq.inputs).outputs[0])
