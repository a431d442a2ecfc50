"""Which values differ from one run to the next."""

import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import MICROSOFT, Functions, nodes_run_by, operand
from qwright.graph.walk import reads

RANDOM_OPERATORS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        f"{MICROSOFT}.Sampling",
    }
)
_DROPOUTS = {  # with the input that turns training mode on
    "Dropout": 2,
    f"{MICROSOFT}.BitmaskDropout": 2,
    f"{MICROSOFT}.BiasDropout": 4,
    f"{MICROSOFT}.BitmaskBiasDropout": 4,
}


def is_random(node: ir.Node, functions: Functions) -> bool:
    """Whether the node draws random numbers, itself or in a subgraph or a called function."""
    return any(map(_draws, nodes_run_by(node, functions)))


def _draws(node: ir.Node) -> bool:
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    if name in _DROPOUTS and (training := operand(node, _DROPOUTS[name])) is not None:
        mode = constant(training)
        return mode is None or bool(mode.any())
    return name in RANDOM_OPERATORS


def random_values(model: ir.Model) -> dict[ir.Value, ir.Node]:
    """Each value of the main graph that depends on chance, with a node that draws for it."""
    drawn_by: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        cause = next((drawn_by[value] for value in reads(node) if value in drawn_by), None)
        if cause is not None or is_random(node, model.functions):
            drawn_by.update(dict.fromkeys(node.outputs, cause or node))
    return drawn_by
