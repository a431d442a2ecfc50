"""Read a graph as it was before a quantizer put Q -> DQ pairs into it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import DQ, Q, operator, producer, required
from qwright.kernels.formats import FLOAT32, Array
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import is_private
from qwright.rewrite.quantizers import mismatch

Polynomial: TypeAlias = dict[tuple[int, ...], float]  # coefficients, by each unknown's power

ARITHMETIC = ("Add", "Mul", "Div", "Pow")
_DEEPEST = 5


def maker(value: ir.Value, edit: Editor, *operators: str) -> ir.Node | None:
    """The node that computes `value`, or what was rounded to it, if it is one of these."""
    dq = producer(value, DQ)
    q = dq and producer(required(dq), Q)
    if dq is not None and q is not None and not mismatch(q, dq, edit):
        value = required(q)
    return producer(value, *operators)


def sole_reader(value: ir.Value, *operators: str) -> tuple[ir.Node, int] | None:
    """The one node that reads `value` or its rounding, with the input at which it does."""
    for step in (Q, DQ):
        if is_private(value) and operator(value.consumers()[0]) == step:
            value = value.consumers()[0].outputs[0]
    if not is_private(value):
        return None
    ((reader, index),) = value.uses()
    return (reader, index) if operator(reader) in operators else None


def is_same(one: ir.Value, other: ir.Value, edit: Editor) -> bool:
    """Each reader may have its own copy of a DQ."""
    a, b = producer(one, DQ), producer(other, DQ)
    return one is other or bool(a and b and required(a) is required(b) and not mismatch(a, b, edit))


def real_constant(value: ir.Value | None, edit: Editor) -> Array | None:
    """A constant, or what a DQ makes of constant codes or of a constant's Q."""
    dq = producer(value, DQ)
    if dq is None:
        return constant(value)
    q, codes, grid = producer(required(dq), Q), constant(required(dq)), edit.params(dq)
    if q and (source := constant(required(q))) is not None and (first := edit.params(q)):
        codes = first.quantize(source)
    return None if codes is None or grid is None else grid.dequantize(codes, FLOAT32)


def number(value: ir.Value, edit: Editor) -> float | None:
    shape = edit.shapes[value].static_shape()
    array = real_constant(value, edit) if shape is not None and set(shape) <= {1} else None
    return None if array is None else float(array.item())


def polynomial(
    value: ir.Value, unknowns: Sequence[ir.Value], edit: Editor, depth: int = _DEEPEST
) -> Polynomial | None:
    """`value` in terms of the unknowns, if a little arithmetic on them and on numbers gives it."""
    powers = tuple(int(is_same(value, unknown, edit)) for unknown in unknowns)
    if any(powers):
        return {powers: 1.0}
    if (found := number(value, edit)) is not None:
        return {powers: found}
    node = maker(value, edit, *ARITHMETIC) if depth else None
    left = node and polynomial(required(node), unknowns, edit, depth - 1)
    right = node and left and polynomial(required(node, 1), unknowns, edit, depth - 1)
    if node is None or not left or not right:
        return None
    if node.op_type == "Add":
        return {key: left.get(key, 0) + right.get(key, 0) for key in left | right}
    if node.op_type == "Mul":
        return _times(left, right)
    plain = right.get(powers) if len(right) == 1 else None
    if node.op_type == "Div":
        return _times(left, {powers: 1 / plain}) if plain else None
    square = _times(left, left)
    return {2.0: square, 3.0: _times(square, left)}.get(round(plain or 0, 3))


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for one, a in left.items():
        for other, b in right.items():
            product[tuple(i + j for i, j in zip(one, other, strict=True))] += a * b
    return product
