"""Choose 8 or 16 bits for each node's activations."""

import math
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from qwright.quantization.layers import Layer
from qwright.quantization.min_cut import NEVER, Network
from qwright.quantization.whole.units import Units

_GOAL_DB = 30.0  # what the tensors that stay at 8 bits must leave of the outputs
_PASS = 8  # the time for one element of a cheap node or a conversion, in multiply-adds
_WIDE, _NARROW = "wide", "narrow"


class Costs:
    """In multiply-adds. `around` has the nodes that read or write each root."""

    def __init__(self, units: Units, layers: Mapping[ir.Node, Layer]) -> None:
        self._units, self._layers = units, layers
        self.around: dict[ir.Value, dict[ir.Node, None]] = defaultdict(dict)
        for node, results in units.results.items():
            for value in (*units.activations(node), *results):
                self.around[units.root[value]][node] = None

    def of_node(self, node: ir.Node) -> int:
        each = self._layers[node].inner_size if node in self._layers else _PASS
        return each * sum(map(self._elements, self._units.results[node]))

    def of_conversion(self, value: ir.Value) -> int:
        return _PASS * self._elements(value)

    def _elements(self, value: ir.Value) -> int:
        return math.prod(self._units.shapes[value].static_shape() or ())


def wide_nodes(units: Units, costs: Costs, noise: Mapping[ir.Value, float]) -> set[ir.Node]:
    """`noise` is what each root does to the outputs at 8 bits. At 16, that is next to nothing.

    A tensor has 16 bits only if its writer and its readers all do.
    """

    def worth(root: ir.Value) -> float:
        return noise[root] / max(1, sum(map(costs.of_node, costs.around[root])))

    network, left = Network(), sum(noise.values())
    for root in sorted(noise, key=worth, reverse=True):
        if left > 10 ** (-_GOAL_DB / 10):
            left -= noise[root]
            for node in costs.around[root]:
                network.link(_WIDE, node, NEVER)
    # A cheap node between wide ones is better wide too than between two conversions.
    for node in units.results:
        network.link(node, _NARROW, costs.of_node(node))
    for root, nodes in costs.around.items():
        network.link_all(nodes, costs.of_conversion(root))
    return {node for node in network.source_side(_WIDE, _NARROW) if isinstance(node, ir.Node)}
