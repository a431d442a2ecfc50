"""What a table can ask about a node together with its neighbours."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q, attribute, operator, producer, required
from qwright.targets.rows import OUTPUT
from qwright.verification.checking.folding import Folded
from qwright.verification.checking.sites import LAYERS, Codes, Site

_SAME_SCALE = 1e-2  # float16 scales round, and a bias that is off by less does no harm


def _beside(node: ir.Node | None, name: str, number: float, folded: Folded) -> ir.Value | None:
    """The other input of a binary node that has this number for one."""
    if node is None or operator(node) != name:
        return None
    for index in (1,) if name == "Div" else (1, 0):
        found = folded.small_constant(required(node, index))
        if found is not None and found.size == 1 and abs(float(found.item()) - number) < 1e-4:
            return required(node, 1 - index)
    return None


def _in_gelu(site: Site) -> bool:
    """Of an Erf: 0.5 * x * (1 + Erf(x / sqrt(2))), with the half at either end."""
    folded, before = site.folded, required(site.node).producer()
    x = _beside(before, "Div", math.sqrt(2), folded)
    x = x or _beside(before, "Mul", math.sqrt(0.5), folded)
    add = folded.only_reader(site.node.outputs[0])
    if x is None or add is None or _beside(add, "Add", 1, folded) is None:
        return False
    product = folded.only_reader(add.outputs[0])
    if product is None or operator(product) != "Mul":
        return False
    if folded.only_reader(required(site.node)) is None:
        return False
    other = required(product, int(product.inputs[0] is add.outputs[0]))
    if other is x:
        return _beside(folded.only_reader(product.outputs[0]), "Mul", 0.5, folded) is not None
    return _beside(other.producer(), "Mul", 0.5, folded) is x


def _is_dynamic_product(node: ir.Node | None, folded: Folded) -> bool:
    """DynamicQuantizeLinear -> MatMulInteger with a stored weight -> Cast -> Mul."""
    if node is None or operator(node) != "MatMulInteger":
        return False
    if not producer(required(node), "DynamicQuantizeLinear"):
        return False
    cast = folded.only_reader(node.outputs[0])
    if cast is None or operator(cast) != "Cast" or not folded.is_constant(required(node, 1)):
        return False
    return operator(folded.only_reader(cast.outputs[0])) == "Mul"


def _in_dynamic_product(site: Site) -> bool:
    is_product = site.operator == "MatMulInteger"
    products = [site.node] if is_product else site.folded.readers(site.node.outputs[0])
    return all(_is_dynamic_product(node, site.folded) for node in products)


def _has_misscaled_bias(site: Site) -> bool:
    """An integer kernel adds the bias's codes to the sum of products as they are."""
    ends = [site.codes(index) for index in range(3)]
    x, weight, bias = (None if codes is None else codes.scale for codes in ends)
    if site.operator not in LAYERS or x is None or weight is None or bias is None:
        return False
    if x.size != 1 or (weight.size != bias.size and 1 not in (weight.size, bias.size)):
        return False
    wanted = attribute(site.node, "alpha", 1) * x.item() * weight.ravel()
    return not np.allclose(bias.ravel(), wanted, rtol=_SAME_SCALE, atol=0)


def _reads_computed_codes(site: Site) -> bool:
    """Codes that no Q made, and that are neither stored nor an input."""
    ends = filter(None, map(site.codes, range(len(site.node.inputs))))
    stored = (site.folded.source(codes.stored) for codes in ends)
    makers = (value.producer() for value in stored if not site.folded.is_constant(value))
    return any(maker is not None and operator(maker) != Q for maker in makers)


def _is_half_quantized(site: Site) -> bool:
    """The runtime quantizes a float bias before any clamps and a Q, even if no unit comes of it.

    A float weight fares the same, which only a Gemm minds.
    """
    stored = (1, 2) if site.operator == "Gemm" else (2,)
    if site.unit_codes or not site.codes(0):
        return False
    if not any(site.is_constant(index) and not site.codes(index) for index in stored):
        return False
    node = site.node
    while len(readers := list(filter(None, site.folded.readers(node.outputs[0])))) == 1:
        if operator(node := readers[0]) not in ("Relu", "Clip"):
            return operator(node) == Q
    return False


def _is_stored_output(site: Site) -> bool:
    return site.is_constant(0) and None in site.folded.readers(site.node.outputs[0])


def _has_negative_scale(site: Site) -> bool:
    ends = filter(None, map(site.codes, (OUTPUT, *range(len(site.node.inputs)))))
    return any(codes.scale is not None and (codes.scale < 0).any() for codes in ends)


def _has_codes_of_two_grids(site: Site, *, stored: bool) -> bool:
    """Codes that it reads have another scale or zero point at their Q, or at another DQ."""
    for codes in filter(None, map(site.codes, range(len(site.node.inputs)))):
        if site.folded.is_constant(codes.stored) == stored:
            readers = (n for n, index in codes.stored.uses() if index == 0 and operator(n) == DQ)
            others = filter(None, (producer(codes.stored, Q), *readers))
            if any(_differ(codes, Codes(other, site.folded)) for other in others):
                return True
    return False


def _differ(one: Codes, other: Codes) -> bool:
    if one.node.inputs[1:] == other.node.inputs[1:]:
        return False
    pairs = (one.scale, other.scale, _SAME_SCALE), (one.zero_point, other.zero_point, 0)
    return any(
        (a.size != b.size and 1 not in (a.size, b.size))
        or not np.allclose(a.ravel(), b.ravel(), rtol=tolerance, atol=0)
        for a, b, tolerance in pairs
        if a is not None and b is not None
    )


PATTERNS: dict[str, Callable[[Site], bool]] = {
    "unit": lambda site: site.unit_codes is not None,
    "misscaled bias": _has_misscaled_bias,
    "computed codes": _reads_computed_codes,
    "half quantized": _is_half_quantized,
    "stored output": _is_stored_output,
    "negative scale": _has_negative_scale,
    "constant of two grids": lambda site: _has_codes_of_two_grids(site, stored=True),
    "activation of two grids": lambda site: _has_codes_of_two_grids(site, stored=False),
    "gelu": _in_gelu,
    "dynamic product": _in_dynamic_product,
}
