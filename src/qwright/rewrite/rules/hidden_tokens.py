"""Work on the tokens that a mask hides. Each run reads the mask anew, so any padding will do."""

import onnx_ir as ir

from qwright.graph.operators import MULTI_HEAD_ATTENTION, attribute, operand, operator, required
from qwright.graph.walk import captured
from qwright.report import Fidelity
from qwright.rewrite.attention import MaskedAttention
from qwright.rewrite.builder import Builder
from qwright.rewrite.editor import Editor
from qwright.rewrite.packing import SEQUENCE_LOOP_OPSET, Packing, unexpanded
from qwright.rewrite.patterns import is_private
from qwright.rewrite.rule import Declined, Outcome, needs_opset, rule
from qwright.rewrite.selections import Selection
from qwright.rewrite.token_regions import Gate, TokenRegion
from qwright.rewrite.tokenwise import (
    PACKED,
    PRODUCTS,
    detach_shapes,
    free_leading_sizes,
    knows_shapes,
    reads_only_shape,
    shape_readers,
)
from qwright.shapes.facts import Shape
from qwright.targets import Target

_ATTENTIONS = (MULTI_HEAD_ATTENTION, "If")
_BASE = ("fuse-attention", "widen-attention-bias")
_OFFER = (
    "Padded positions reach an output, so they are still computed. If nothing reads them there,"
    " --allow unpad-tokens makes them 0 and padded batches faster."
)


def _runs_any_shape(target: Target) -> bool:
    return target.runs_any_shape


@rule(
    _ATTENTIONS,
    Fidelity.ROUNDING,
    on_request=True,
    needed_by=_runs_any_shape,
    waits=True,
    builds_on=_BASE,
)
def skip_padding(node: ir.Node, edit: Editor) -> Outcome:
    """Run the layers on real tokens only, where no padded position can reach an output."""
    return _unpad(node, edit, changes_outputs=False)


@rule(_ATTENTIONS, Fidelity.LOSSY, waits=True, builds_on=_BASE)
def unpad_tokens(node: ir.Node, edit: Editor) -> Outcome:
    """Run the layers on real tokens only, and give 0 at the padded positions of the outputs."""
    return _unpad(node, edit, changes_outputs=True)


@rule(
    MULTI_HEAD_ATTENTION,
    Fidelity.ROUNDING,
    on_request=True,
    needed_by=_runs_any_shape,
    waits=True,
    builds_on=_BASE,
)
def skip_hidden_keys(node: ir.Node, edit: Editor) -> Outcome:
    """Run attention without its mask, on the keys that each row shows, where that is the same."""
    attention = _with_padding_mask(node, edit)
    if attention is None or not all(map(is_private, attention.operands[1:])):
        return None  # a decoder, whose cache reads them too
    if _shape(unexpanded(attention.bias, edit), edit)[1] != 1:
        return None  # a bias for each head is more than a mask
    if edit.opset < SEQUENCE_LOOP_OPSET:
        return needs_opset("A Loop over the rows", SEQUENCE_LOOP_OPSET)
    tokens = _shape(attention.operands[1], edit)[:2]
    key = Packing, tokens, unexpanded(attention.bias, edit)
    if key not in edit.seen:
        edit.seen[key] = Packing(Builder(edit, node), tokens, [attention.bias], [])
    result = edit.seen[key].attend(attention, [False] * 3, _widths(attention, edit))
    edit.replace(node.outputs[0], result)
    return None


@rule(MULTI_HEAD_ATTENTION, Fidelity.EXACT, on_request=True, needed_by=_runs_any_shape, waits=True)
def widen_attention_bias(node: ir.Node, edit: Editor) -> None:
    """Give a batch's bias a row for each head, or ONNX Runtime 1.20 and 1.21 would misread it."""
    bias, heads, build = operand(node, 5), attribute(node, "num_heads"), Builder(edit, node)
    shape = () if bias is None else _shape(bias, edit)
    if len(shape) == 4 and shape[0] != 1 and shape[1] == 1 != heads:
        is_batch = build("Greater", build("Gather", build("Shape", bias), 0), 1)
        edit.set_input(
            node, 5, build("Expand", bias, build("Where", is_batch, [heads, 1, 1], [1] * 3))
        )


def _unpad(node: ir.Node, edit: Editor, *, changes_outputs: bool) -> Outcome:
    met = edit.seen.setdefault((TokenRegion, changes_outputs), set())
    if node in met or (first := _with_padding_mask(node, edit)) is None:
        return None
    region = TokenRegion(first, edit)
    met.update(region.attentions)
    outputs = [value for value in region.axes if value.is_graph_output()]
    if not region.packs_queries(first) or not any(operator(x) in PRODUCTS for x in region.steps):
        return None
    if changes_outputs and not outputs:
        return None  # which is for skip-padding
    if leaks := region.leaks():
        return Declined(f"{leaks[0].op_type} reads the padded positions too")
    selections = list(filter(None, (region.selection(*use) for use in region.exits())))
    deciding = [
        *(attention.bias for attention in region.attentions.values()),
        *(bound for selection in selections for bound in selection.bounds),
        *(gate.mask for gate in region.gates),
    ]
    if region.affects(deciding):
        return Declined("which tokens count depends on the layers' own results")
    build = Builder(edit, min([*region.steps, *region.attentions], key=edit.position))
    if not (build.knows(*region.tokens) and knows_shapes(shape_readers(region.axes), build)):
        return Declined("the tokens' shape is not known before the first layer")
    if outputs and not changes_outputs:
        return Declined(_OFFER, is_offer=True)
    if edit.opset < SEQUENCE_LOOP_OPSET:
        return needs_opset("A Loop over the rows", SEQUENCE_LOOP_OPSET)
    _pack(region, selections, build)
    return None


def _pack(region: TokenRegion, selections: list[Selection], build: Builder) -> None:
    edit = build.edit
    shapes = {value: _shape(value, edit) for value in region.axes}
    widths = {node: _widths(attention, edit) for node, attention in region.attentions.items()}
    detach_shapes(list(shape_readers(region.axes)), build)
    read = [_selected(each, region.tokens, build) for each in selections]
    read += [_passed(gate, build) for gate in region.gates]
    packing = Packing(build, region.tokens, [x.bias for x in region.attentions.values()], read)

    exits = list(region.exits())
    outputs = [(edit.set_output_apart(x), 0) for x in region.axes if x.is_graph_output()]
    for node, index in (*exits, *outputs):
        value, zeroed = required(node, index), (node, index) in outputs
        whole = packing.unpack(value, shapes[value], region.axes[value], zeroed=zeroed)
        edit.set_input(node, index, whole)
    for node, inputs in region.steps.items():
        result = next(value for value in node.outputs if value in shapes)
        free_leading_sizes(node, region.axes[result], edit)
        for index, layout in inputs.items():
            if (value := required(node, index)) not in region.axes:
                edit.set_input(node, index, packing.pack(value, *layout))
    for attention in region.attentions.values():
        for index, value in enumerate(attention.operands):
            if (index or region.packs_queries(attention)) and value not in region.axes:
                edit.set_input(attention.kernel, index, packing.pack(value, 1, 3))
    for node in (*region.steps, *region.attentions):
        if node in region.steps or node.outputs[0] in region.axes:
            edit.resize(node, PACKED)
    for node, attention in region.attentions.items():
        packed = [region.packs_queries(attention), True, True]
        edit.replace(node.outputs[0], packing.attend(attention, packed, widths[node]))
    edit.sort(edit.model.graph)


def _selected(selection: Selection, tokens: Shape, build: Builder) -> ir.Value:
    """Return a flag for each position: whether the selection takes it."""
    positions = build("Range", 0, build("Gather", build.shape(tokens[1]), 0), 1)
    taken = selection.take(positions, 0, build)
    none = build("Expand", False, build.shape(tokens[1]))
    return build("ScatterElements", none, taken, build("Expand", True, build("Shape", taken)))


def _passed(gate: Gate, build: Builder) -> ir.Value:
    """Return a flag for each position of each row: whether the gate lets any of it through."""
    mask, rank = gate.mask, len(_shape(gate.node.outputs[0], build.edit))
    missing = range(rank - len(_shape(mask, build.edit)))
    flags = build("Cast", build.unsqueeze(mask, *missing), to=ir.DataType.BOOL)
    if gate.node.op_type == "Where" and gate.slot == 2:
        flags = build("Not", flags)
    if others := [axis for axis in range(1, rank) if axis != gate.axis]:
        highest = build.reduce("ReduceMax", build("Cast", flags, to=ir.DataType.FLOAT), *others)
        return build("Cast", highest, to=ir.DataType.BOOL)
    return flags


def _with_padding_mask(node: ir.Node, edit: Editor) -> MaskedAttention | None:
    """Return an attention of the main graph whose bias depends on an input, not only on sizes."""
    attention = MaskedAttention.at(node, edit) if node.graph is edit.model.graph else None
    if attention is None or _shape(attention.operands[1], edit)[1] == 1:
        return None
    pending, seen = [attention.bias], set[ir.Node]()
    while pending:
        if (source := (value := pending.pop()).producer()) is None:
            if not value.is_initializer():
                return attention
        elif source not in seen and not reads_only_shape(source):
            seen.add(source)
            pending += captured(source)
    return None


def _shape(value: ir.Value, edit: Editor) -> Shape:
    return edit.shapes.shape(value) or ()


def _widths(attention: MaskedAttention, edit: Editor) -> list[int]:
    widths = (_shape(value, edit)[2] for value in attention.operands)
    return [width for width in widths if isinstance(width, int)]
