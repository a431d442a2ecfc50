"""Attention that exporters spell out, for a target with a kernel for it."""

import math

import onnx_ir as ir

from qwright.graph.operators import (
    MICROSOFT,
    RESHAPES,
    attribute,
    is_read,
    operand,
    producer,
    required,
)
from qwright.report import Fidelity
from qwright.rewrite.attention import LOWEST, Mask, SpelledAttention
from qwright.rewrite.builder import Builder
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import Declined, Outcome, needs_opset, rule
from qwright.rewrite.value_ranges import Ranges
from qwright.shapes.dim import equal
from qwright.shapes.facts import Shape
from qwright.targets import Target

_HEADS_SECOND = (0, 2, 1, 3)  # from [batch, tokens, heads, size], and back
_SCALES = (1e-30, 1e30)  # which float32 holds. The kernel takes 0 for its default.


def _has_kernel(target: Target) -> bool:
    return target.has_attention_kernel


@rule(
    ("MatMul", "Attention"),
    Fidelity.ROUNDING,
    on_request=True,
    needed_by=_has_kernel,
    builds_on=("widen-attention-bias",),
)
def fuse_attention(node: ir.Node, edit: Editor) -> Outcome:
    """softmax(Q K' * scale + mask) V becomes ONNX Runtime's MultiHeadAttention."""
    if edit.shapes[required(node)].dtype != ir.DataType.FLOAT:
        return None
    product = _spelled_out(node, edit) if node.op_type == "Attention" else node
    found = product and SpelledAttention.ending_in(product, edit)
    return _fuse(product, found, edit) if product and found else None


def _fuse(node: ir.Node, found: SpelledAttention, edit: Editor) -> Outcome:
    if _is_cache(found.queries, found.values, edit):
        return None
    if edit.opset < 11:
        return needs_opset("Fused attention", 11)
    operands = (found.queries, found.turned_keys, found.values)
    queries, keys, values = (edit.shapes.shape(value) or () for value in operands)
    if not (len(queries) == len(keys) == len(values) in (3, 4)):
        return None
    if not _are_heads(queries, keys, values):
        return Declined("queries, keys and values may differ in their batch or heads")
    if not found.keeps_shape:
        return Declined("the mask may be larger than the scores")
    if not found.adds_masks or not _SCALES[0] < found.scale < _SCALES[1]:
        return None
    build, ranges = Builder(edit, node), Ranges(edit.shapes)
    masks = [mask for mask in found.masks if not _hides_nothing(mask, ranges)]
    lengths = queries[-2], keys[-1]
    if masks and not build.knows(*lengths):
        return None
    bias = _bias(masks, len(queries), lengths, build) if masks else None
    result = _attend(found, bias, build)
    if found.zeroes_nan and bias is not None and ranges.of(bias) is None:
        result = build("Where", build("IsNaN", result), 0.0, result)
    if len(values) == 4:
        parted = build("Reshape", result, [0, 0, *_fixed(values[1], values[3])])
        result = build.transpose(parted, _HEADS_SECOND)
    edit.replace(node.outputs[0], result)
    return None


def _are_heads(queries: Shape, keys: Shape, values: Shape) -> bool:
    sizes = (*queries[1:-2], queries[-1], values[-1])
    leading = zip(queries[:-2], keys[:-2], values[:-2], strict=True)
    return len(_fixed(*sizes)) == len(sizes) and all(
        equal(q, k) and equal(q, v) for q, k, v in leading
    )


def _fixed(*sizes: object) -> list[int]:
    return [size for size in sizes if isinstance(size, int) and size > 0]


def _hides_nothing(mask: Mask, ranges: Ranges) -> bool:
    neutral = 0 if mask.filling is None or mask.fills_where else 1
    return ranges.of(mask.value) == (neutral, neutral)


def _bias(masks: list[Mask], rank: int, lengths: Shape, build: Builder) -> ir.Value:
    """Return the masks as the kernel takes them: [batch or 1, heads or 1, queries, keys]."""
    bias = masks[0].applied_to(None, build)
    for mask in masks[1:]:
        bias = mask.applied_to(bias, build)
    shape = build.edit.shapes.shape(bias) or ()
    axes = [1] if len(shape) == rank == 3 else range(4 - len(shape))
    bias = build.unsqueeze(bias, *axes)
    return bias if shape[-2:] == lengths else build("Expand", bias, build.shape(*lengths))


def _attend(found: SpelledAttention, bias: ir.Value | None, build: Builder) -> ir.Value:
    """The Transposes and Reshapes that this adds cancel the exporter's."""
    edit, queries, values = build.edit, found.queries, found.values
    shape = edit.shapes.shape(values) or ()
    if len(shape) == 3:  # the batch holds the heads too
        operands = [queries, build.transpose(found.turned_keys, (0, 2, 1)), values]
    else:
        orders = (
            (queries, _HEADS_SECOND),
            (found.turned_keys, (0, 3, 1, 2)),
            (values, _HEADS_SECOND),
        )
        operands = [_by_token(value, order, build) for value, order in orders]
    return edit.op(
        build.before,
        "MultiHeadAttention",
        *operands,
        *([None, None, bias] if bias else []),
        domain=MICROSOFT,
        num_heads=shape[1] if len(shape) == 4 else 1,
        scale=found.scale,
    )


def _is_cache(queries: ir.Value, values: ir.Value, edit: Editor) -> bool:
    """Whether the values are kept from step to step. There the kernel is no faster."""
    lengths = [(edit.shapes.shape(value) or ())[-2:-1] for value in (queries, values)]
    while not values.is_graph_output() and (step := producer(values, "Expand", *RESHAPES)):
        values = required(step)
    is_given = values.producer() is None or producer(values, "Concat") is not None
    return values.is_graph_output() or (is_given and lengths[0] != lengths[1])


def _by_token(value: ir.Value, order: tuple[int, ...], build: Builder) -> ir.Value:
    shape = build.edit.shapes.shape(value) or ()
    width = math.prod(_fixed(shape[order[2]], shape[order[3]]))
    return build("Reshape", build.transpose(value, order), [0, 0, width])


def _spelled_out(node: ir.Node, edit: Editor) -> ir.Node | None:
    """Replace a standard Attention that does no more than the kernel. Returns its last product."""
    options = {name for name, stated in node.attributes.items() if stated.value}
    has_more = any(node.inputs[4:]) or any(map(is_read, node.outputs[1:]))
    queries, keys, values = (edit.shapes.shape(required(node, i)) or () for i in range(3))
    has_more = has_more or _is_cache(required(node), required(node, 2), edit)
    if has_more or not options <= {"scale", "softmax_precision"}:
        return None
    if not (len(queries) == len(keys) == len(values) == 4 and _are_heads(queries, keys, values)):
        return None
    mask, build = operand(node, 3), Builder(edit, node)
    if mask is not None:  # a shorter one would be padded
        *sizes, length = edit.shapes.shape(mask) or (None,)
        pairs = zip(reversed(sizes), reversed(queries[:3]), strict=False)
        if length != keys[2] or any(size not in (1, whole) for size, whole in pairs):
            return None
    scale = attribute(node, "scale") or _fixed(queries[3])[0] ** -0.5
    turned = build.transpose(required(node, 1), (0, 1, 3, 2))
    scores = build("Mul", build("MatMul", required(node), turned), float(scale))
    if mask is not None and edit.shapes[mask].dtype == ir.DataType.BOOL:
        mask = build("Where", mask, 0.0, -math.inf)
    elif mask is not None:  # ONNX Runtime gives 0 for a query that the lowest number hides all from
        mask = build("Where", build("Equal", mask, LOWEST), -math.inf, mask)
    weights = build("Softmax", scores if mask is None else build("Add", scores, mask))
    weights = build("Where", build("IsNaN", weights), 0.0, weights)
    product = edit.add(node, "MatMul", [weights, required(node, 2)])
    edit.replace(node.outputs[0], product.outputs[0])
    return product
