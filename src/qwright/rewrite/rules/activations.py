"""Activation functions that exporters spell out."""

import math

import onnx_ir as ir

from qwright.graph.operators import attribute, operand, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import either_order, private_producer, scalar
from qwright.rewrite.rule import Outcome, needs_opset, rule
from qwright.rewrite.terms import (
    Product,
    is_fusable,
    is_rounding_of,
    plus_number,
    product_at,
    product_of,
)

GELU_CUBIC = 0.044715


def _gated(node: ir.Node) -> list[tuple[float, ir.Value, ir.Value]]:
    """Each way to read the node as `coefficient * x * gate`."""
    product = product_at(node)
    if len(product.factors) != 2:
        return []
    a, b = product.factors
    return [(product.coefficient, a, b), (product.coefficient, b, a)]


def _fuse(
    node: ir.Node, x: ir.Value, op_type: str, since: int, edit: Editor, **options: str
) -> Outcome:
    if not is_fusable(x, edit) or not edit.shapes.same_shape(x, node.outputs[0]):
        return None
    if edit.opset < since:
        return needs_opset(op_type, since)
    edit.replace(node.outputs[0], edit.op(node, op_type, x, **options))
    return None


@rule(("Mul", "Div"), Fidelity.ROUNDING)
def fuse_gelu(node: ir.Node, edit: Editor) -> Outcome:
    """x/2 * (1 + erf(x/sqrt(2))), or its approximation with tanh, becomes Gelu."""
    for coefficient, x, gate in _gated(node):
        curve, one = plus_number(gate) or (None, 0)
        function = private_producer(curve, "Erf", "Tanh")
        if function is None or one != 1 or coefficient != 0.5:
            continue
        inner = product_of(required(function))
        if function.op_type == "Erf":
            if inner.factors == [x] and is_rounding_of(inner.coefficient, math.sqrt(0.5), x, edit):
                return _fuse(node, x, "Gelu", 20, edit)
        elif is_rounding_of(inner.coefficient, math.sqrt(2 / math.pi), x, edit) and _is_cubic(
            inner, x, edit
        ):
            return _fuse(node, x, "Gelu", 20, edit, approximate="tanh")
    return None


def _is_cubic(inner: Product, x: ir.Value, edit: Editor) -> bool:
    """Whether the factors are `x + c*x^3`, or `x` and `1 + c*x^2`."""

    def is_power(value: ir.Value, degree: int) -> bool:
        term = product_of(value)
        return term.factors == [x] * degree and is_rounding_of(
            term.coefficient, GELU_CUBIC, x, edit
        )

    rest = [factor for factor in inner.factors if factor is not x]
    add = private_producer(rest[0], "Add") if len(rest) == 1 else None
    if add is None:
        return False
    if len(inner.factors) == 1:
        return any(first is x and is_power(second, 3) for first, second in either_order(add))
    pairs = either_order(add) if len(inner.factors) == 2 else ()
    return any(scalar(first) == 1 and is_power(second, 2) for first, second in pairs)


@rule(("Mul", "Div"), Fidelity.ROUNDING)
def fuse_hard_swish(node: ir.Node, edit: Editor) -> Outcome:
    """x * clip(x + 3, 0, 6) / 6, or x * HardSigmoid(x), becomes HardSwish."""
    for coefficient, x, gate in _gated(node):
        if (sigmoid := private_producer(gate, "HardSigmoid")) is not None:
            slope = coefficient == 1 and attribute(sigmoid, "alpha", 0.2)
            fits = required(sigmoid) is x and attribute(sigmoid, "beta", 0.5) == 0.5
        elif (clip := private_producer(gate, "Clip")) is not None:
            bounds = [
                attribute(clip, n, scalar(operand(clip, i))) for i, n in ((1, "min"), (2, "max"))
            ]
            slope, fits = coefficient, bounds == [0, 6] and plus_number(required(clip)) == (x, 3)
        else:
            continue
        if fits and is_rounding_of(slope, 1 / 6, x, edit):
            return _fuse(node, x, "HardSwish", 14, edit)
    return None
