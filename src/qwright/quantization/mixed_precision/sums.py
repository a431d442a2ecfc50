"""Products whose running sum a target would keep in 16 bits for too many terms."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from qwright.graph.operators import attribute, operator, required
from qwright.shapes import Shapes
from qwright.shapes.dim import Size

LONG_SUM = "the target would round its long sum to {half} at every term; its weight is still halved"


def long_sums(nodes: Iterable[ir.Node], shapes: Shapes, longest: int | None) -> list[ir.Node]:
    """Find the products whose running sum is too long for 16 bits, where that length is fixed."""
    return [node for node in nodes if longest is not None and _terms(node, shapes) > longest]


def _terms(node: ir.Node, shapes: Shapes) -> int:
    name = operator(node)
    if name not in ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"):
        return 0
    if name == "Einsum":
        return _fixed_product(_summed_sizes(node, shapes))
    left, right = (shapes.shape(required(node, index)) or () for index in (0, 1))
    if name == "Conv":
        return _fixed_product(right[1:])
    if name == "ConvTranspose":
        overlap = math.prod(attribute(node, "strides", [])) * attribute(node, "group", 1)
        return int(_fixed_product(right[:1] + right[2:]) // overlap)
    rows = right[-1:] if attribute(node, "transB") else right[-2:][:1]
    columns = left[-2:][:1] if attribute(node, "transA") else left[-1:]
    return max(_fixed_product(rows), _fixed_product(columns))


def _summed_sizes(einsum: ir.Node, shapes: Shapes) -> Iterable[Size | None]:
    operands, arrow, result = attribute(einsum, "equation", "").replace(" ", "").partition("->")
    sizes: dict[str, Size | None] = {}
    for index, letters in enumerate(operands.split(",")):
        shape = shapes.shape(required(einsum, index)) or ()
        first, _, last = letters.partition("...")
        sizes.update(zip(first, shape, strict=False))
        sizes.update(zip(last[::-1], shape[::-1], strict=False))
    kept = result if arrow else [letter for letter in sizes if operands.count(letter) == 1]
    return [size for letter, size in sizes.items() if letter not in kept]


def _fixed_product(sizes: Iterable[Size | None]) -> int:
    return math.prod(size for size in sizes if isinstance(size, int))
