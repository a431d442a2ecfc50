"""Read arithmetic as products and sums, however an exporter ordered and grouped it."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.operators import required
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import either_order, private_producer, scalar

_MOST_NODES = 8  # in one product, which keeps a long chain linear
_TOLERANCE = {ir.DataType.FLOAT: 2**-22, ir.DataType.FLOAT16: 2**-10}  # a constant's rounding


@dataclass(frozen=True)
class Product:
    coefficient: float
    factors: list[ir.Value]


def is_fusable(value: ir.Value, edit: Editor) -> bool:
    """A fused operator has kernels for these types, and keeps their precision."""
    return edit.shapes[value].dtype in _TOLERANCE


def is_rounding_of(number: float | None, exact: float, like: ir.Value, edit: Editor) -> bool:
    tolerance = _TOLERANCE.get(edit.shapes[like].dtype or ir.DataType.UNDEFINED, 0)
    return number is not None and math.isclose(number, exact, rel_tol=tolerance)


def product_at(node: ir.Node) -> Product:
    """A Mul or Div, through the Muls, Divs by a number and cubes that only it reads."""
    coefficient, factors, nodes = 1.0, [], [node]
    for step in nodes:  # grows as it is read
        left, right = required(step, 0), required(step, 1)
        number = scalar(right)
        if step.op_type == "Mul":
            parts = [left, right]
        elif step.op_type == "Div" and number:
            coefficient, parts = coefficient / number, [left]
        elif step.op_type == "Pow" and number in (2, 3):
            parts = [left] * int(number or 0)
        else:
            factors.append(step.outputs[0])
            continue
        for part in parts:
            inner = private_producer(part, "Mul", "Div", "Pow") if parts.count(part) == 1 else None
            if (number := scalar(part)) is not None:
                coefficient *= number
            elif inner is not None and len(nodes) < _MOST_NODES:
                nodes.append(inner)
            else:
                factors.append(part)
    return Product(coefficient, factors)


def product_of(value: ir.Value) -> Product:
    node = private_producer(value, "Mul", "Div", "Pow")
    return Product(1.0, [value]) if node is None else product_at(node)


def plus_number(value: ir.Value) -> tuple[ir.Value, float] | None:
    """`x` and `c`, if this is `x + c` and has one reader."""
    add = private_producer(value, "Add")
    for term, other in either_order(add) if add else ():
        if (number := scalar(other)) is not None:
            return term, number
    return None
