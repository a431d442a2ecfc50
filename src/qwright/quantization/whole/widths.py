"""Choose 8 or 16 bits for each node's activations."""

import math
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from qwright.quantization.cut import NEVER, Network
from qwright.quantization.layers import Layer
from qwright.quantization.whole.units import Units

GOAL_DB = 30.0  # what the tensors that stay at 8 bits must leave of the outputs
_PASS = 8  # the time for one element of a cheap node or a conversion, in multiply-adds
_WIDE, _NARROW = "wide", "narrow"


def wide_nodes(
    units: Units, layers: Mapping[ir.Node, Layer], noise: Mapping[ir.Value, float], goal_db: float
) -> set[ir.Node]:
    """`noise` is what each root does to the outputs at 8 bits. At 16, that is next to nothing.

    A tensor has 16 bits only if its writer and its readers all do.
    """
    around: dict[ir.Value, dict[ir.Node, None]] = defaultdict(dict)
    for node, results in units.results.items():
        for value in (*units.activations(node), *results):
            around[units.root[value]][node] = None

    def elements(value: ir.Value) -> int:
        return math.prod(units.shapes[value].static_shape() or ())

    def cost(node: ir.Node) -> int:
        each = layers[node].inner_size if node in layers else _PASS
        return each * sum(map(elements, units.results[node]))

    network, left = Network(), sum(noise.values())
    for root in sorted(noise, key=lambda v: -noise[v] / max(1, sum(map(cost, around[v])))):
        if left > 10 ** (-goal_db / 10):
            left -= noise[root]
            for node in around[root]:
                network.link(_WIDE, node, NEVER)
    # A cheap node between wide ones is better wide too than between two conversions.
    for node in units.results:
        network.link(node, _NARROW, cost(node))
    for root, nodes in around.items():
        network.link_all(nodes, _PASS * elements(root))
    return {node for node in network.source_side(_WIDE, _NARROW) if isinstance(node, ir.Node)}
