"""Attention as one thing, in whichever way an exporter or a rule has written it."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import (
    MASKED_BRANCH,
    MICROSOFT,
    MULTI_HEAD_ATTENTION,
    attribute,
    is_read,
    operator,
    producer,
    reader_count,
    required,
)
from qwright.rewrite.builder import Builder
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import either_order, private_producer, scalar

HIDES = -9000.0  # a score this much lower gets no weight. Older models add -10,000.
_ABSORBS = -1e30  # any score that is added to it
LOWEST = float(np.finfo(np.float32).min)
_MOST_STEPS = 6  # between the product of queries and keys, and the Softmax


@dataclass(frozen=True)
class Mask:
    """Is added to the scores or, if it has a `filling`, selects those that become this."""

    value: ir.Value
    filling: float | None = None
    fills_where: bool = True

    def applied_to(self, bias: ir.Value | None, build: Builder) -> ir.Value:
        """Return a bias that does what an earlier one and then this mask do."""
        if self.filling is None:
            return self.value if bias is None else build("Add", bias, self.value)
        sides = self.filling if self.filling <= _ABSORBS else LOWEST, bias or 0.0
        return build("Where", self.value, *(sides if self.fills_where else sides[::-1]))


@dataclass(frozen=True)
class SpelledAttention:
    """`softmax(scale * queries @ turned_keys + masks) @ values`"""

    queries: ir.Value
    turned_keys: ir.Value
    values: ir.Value
    scale: float
    masks: tuple[Mask, ...]
    zeroes_nan: bool  # as PyTorch does for a query that sees nothing
    keeps_shape: bool  # no mask or factor broadcasts the scores to a larger shape

    @staticmethod
    def ending_in(node: ir.Node, edit: Editor) -> "SpelledAttention | None":
        weights = required(node)
        guarded = _before_nan_guard(weights)
        softmax = producer(guarded, "Softmax") or private_producer(weights, "Softmax")
        rank = edit.shapes[weights].rank
        if softmax is None or softmax.graph is not node.graph or rank not in (3, 4):
            return None
        if attribute(softmax, "axis", 1 if edit.opset < 13 else -1) % rank != rank - 1:
            return None
        if (found := _scores(required(softmax), _MOST_STEPS)) is None:
            return None
        product, scale, masks = found
        (queries, first), (keys, second) = (_unscaled(required(product, i), edit) for i in (0, 1))
        keeps_shape = edit.shapes.same_shape(product.outputs[0], weights)
        scale, values = scale * first * second, required(node, 1)
        return SpelledAttention(queries, keys, values, scale, masks, bool(guarded), keeps_shape)

    @property
    def adds_masks(self) -> bool:
        """Whether adding a number does what each filling does, also to a row that is all filled."""
        limit = HIDES if len(self.masks) == 1 else _ABSORBS
        return all(mask.filling is None or mask.filling <= limit for mask in self.masks)


@dataclass(frozen=True)
class MaskedAttention:
    """A MultiHeadAttention of tokens with a bias, or the If that `skip-hidden-keys` made of it."""

    node: ir.Node
    kernel: ir.Node

    @staticmethod
    def at(node: ir.Node, edit: Editor) -> "MaskedAttention | None":
        kernel = node
        while operator(kernel) == "If":
            branch = attribute(kernel, "else_branch")
            if branch.name != MASKED_BRANCH or (last := branch.outputs[0].producer()) is None:
                return None
            kernel = last
        if operator(kernel) != MULTI_HEAD_ATTENTION or attribute(kernel, "unidirectional"):
            return None
        given = [index for index, value in enumerate(kernel.inputs) if value]
        facts = [edit.shapes[required(kernel, index)] for index in given]
        is_plain = given == [0, 1, 2, 5] and [fact.rank for fact in facts] == [3, 3, 3, 4]
        if not is_plain or any(map(is_read, kernel.outputs[1:])):
            return None
        found = MaskedAttention(node, kernel)
        if kernel is not node and any(
            x.graph is kernel.graph for x in (*found.operands, found.bias)
        ):
            return None  # its tokens are packed already
        widths = [(fact.shape or ())[2] for fact in facts[:3]]
        fits = facts[0].dtype == ir.DataType.FLOAT and all(isinstance(x, int) for x in widths)
        return found if fits else None

    @property
    def operands(self) -> list[ir.Value]:
        """The queries, the keys and the values."""
        return [required(self.kernel, index) for index in range(3)]

    @property
    def bias(self) -> ir.Value:
        bias = required(self.kernel, 5)
        is_widened = self.kernel is not self.node and bias.graph is self.kernel.graph
        return required(step) if is_widened and (step := producer(bias, "Expand")) else bias

    def again(self, build: Builder, *operands: ir.Value, masked: bool = False) -> ir.Value:
        """Return the same attention of other queries, keys and values."""
        inputs = [*operands, None, None, self.bias] if masked else operands
        return build("MultiHeadAttention", *inputs, domain=MICROSOFT, **self.kernel.attributes)


def _before_nan_guard(weights: ir.Value) -> ir.Value | None:
    where = private_producer(weights, "Where")
    test = where and private_producer(required(where), "IsNaN")
    if where is None or test is None or scalar(required(where, 1)) != 0:
        return None
    value = required(test)
    is_guarded = value is required(where, 2) and reader_count(value) == 2
    return value if is_guarded and not value.is_graph_output() else None


def _scores(value: ir.Value, steps: int) -> tuple[ir.Node, float, tuple[Mask, ...]] | None:
    """Return the product that they come from, its factor, and the masks."""
    node = private_producer(value, "MatMul", "Mul", "Div", "Add", "Where")
    if node is None or not steps:
        return None
    if node.op_type == "MatMul":
        return node, 1.0, ()
    if (scaled := _scaled(node)) is not None:
        inner = _scores(scaled[0], steps - 1)
        return (inner[0], inner[1] * scaled[1], ()) if inner and not inner[2] else None
    options = [(x, Mask(other)) for x, other in either_order(node)] * (node.op_type == "Add")
    for place in (1, 2) if node.op_type == "Where" else ():
        if (filling := scalar(required(node, place))) is not None:
            mask = Mask(required(node), filling, fills_where=place == 1)
            options.append((required(node, 3 - place), mask))
    for scores, mask in options:
        if (inner := _scores(scores, steps - 1)) is not None:
            return inner[0], inner[1], (*inner[2], mask)
    return None


def _scaled(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    if node is None or operator(node) not in ("Mul", "Div"):
        return None
    for value, other in list(either_order(node))[: 1 + (node.op_type == "Mul")]:
        if (number := scalar(other)) and math.isfinite(number):
            return value, number if node.op_type == "Mul" else 1 / number
    return None


def _unscaled(value: ir.Value, edit: Editor) -> tuple[ir.Value, float]:
    scaled = _scaled(value.producer())
    return scaled if scaled and edit.shapes.same_shape(scaled[0], value) else (value, 1.0)
