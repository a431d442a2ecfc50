"""What a model holds: its bytes by type, and how much of its arithmetic is quantized."""

import enum
import math
from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, attribute, operand, producer, required
from qwright.graph.walk import graphs_under, values_of
from qwright.shapes.facts import type_name
from qwright.verification.checking.sites import Site

# Where each product has its second factor.
_INTEGER_PRODUCTS = {
    "MatMulInteger": 1,
    "ConvInteger": 1,
    "QLinearMatMul": 3,
    "QLinearConv": 3,
    "QGemm": 3,
    "DynamicQuantizeMatMul": 1,
    "MatMulIntegerToFloat": 1,
}
_FLOAT_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "FusedMatMul", "FusedConv")
_PRODUCTS = _INTEGER_PRODUCTS | dict.fromkeys((*_FLOAT_PRODUCTS, "MatMulNBits"), 1)


class Arithmetic(enum.Enum):
    FLOAT = enum.auto()
    WEIGHT_ONLY = enum.auto()
    INTEGER = enum.auto()


def bytes_by_type(model: ir.Model) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for value in (value for graph in graphs_under(model.graph) for value in values_of(graph)):
        tensor = value.const_value if value.is_initializer() else constant_tensor(value)
        if tensor is not None:
            sizes[type_name(tensor.dtype)] += tensor.nbytes
    return dict(sizes.most_common())


def multiply_adds(sites: Iterable[Site]) -> Counter[Arithmetic]:
    """Of convolutions and matrix products. A dynamic dim counts as 1, and a loop's body once."""
    counts: Counter[Arithmetic] = Counter()
    for site in sites:
        if site.node.op_type in _PRODUCTS:
            counts[_arithmetic(site)] += _count(site)
    return counts


def _arithmetic(site: Site) -> Arithmetic:
    if site.node.op_type in _INTEGER_PRODUCTS or (site.codes(0) and site.codes(1)):
        return Arithmetic.INTEGER
    weight = operand(site.node, 1)
    while step := producer(weight, "Transpose", "Reshape", "Cast", "Identity"):
        weight = required(step)
    is_packed = site.node.op_type == "MatMulNBits" or producer(weight, DQ) is not None
    return Arithmetic.WEIGHT_ONLY if is_packed else Arithmetic.FLOAT


def _count(site: Site) -> int:
    def sizes(value: ir.Value | None) -> list[int]:
        shape = None if value is None else site.folded.shapes[value].shape
        return [size if isinstance(size, int) else 1 for size in shape or (1,)]

    node = site.node
    x, y = sizes(operand(node, 0)), sizes(node.outputs[0])
    if "Conv" in node.op_type:
        positions = x if node.op_type == "ConvTranspose" else y
        return math.prod(positions) * math.prod(sizes(operand(node, _PRODUCTS[node.op_type]))[1:])
    return math.prod(y) * (x[-2] if attribute(node, "transA") and len(x) > 1 else x[-1])
