"""Which values differ from one run to the next."""

import onnx_ir as ir
from onnx import helper

from qwright.graph.constants import constant
from qwright.graph.operators import MICROSOFT, Functions, nodes_run_by, operand, operator
from qwright.graph.skeleton import Skeleton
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
_NOISES = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulNBits", "MatMulInteger")
_NO_SPREAD = 1e-20  # the runtime aborts on 0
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


def random_values(model: ir.Model, *, with_noise: bool = True) -> dict[ir.Value, ir.Node]:
    """Each value of the main graph that depends on chance, with a node that draws for it.

    Unless `with_noise`, that is in the model as `without_noise` makes it.
    """
    drawn_by: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        cause = next((drawn_by[value] for value in reads(node) if value in drawn_by), None)
        is_noise = not with_noise and operator(node) in _NOISES
        if cause is not None or (is_random(node, model.functions) and not is_noise):
            drawn_by.update(dict.fromkeys(node.outputs, cause or node))
    return drawn_by


def has_latent_noise(model: ir.Model) -> bool:
    """Return whether layers read noise that the model draws, as in a speech synthesizer."""
    drawn, otherwise = random_values(model), random_values(model, with_noise=False)
    results = (node.outputs[0] for node in model.graph if node.op_type in _LAYERS)
    return any(value in drawn and value not in otherwise for value in results)


def without_noise(skeleton: Skeleton) -> Skeleton:
    """Return the model with each normal or uniform draw of its main graph held at its mean."""
    proto = skeleton.copy_of_proto()
    for node in (node for node in proto.graph.node if node.op_type in _NOISES and not node.domain):
        stated = {
            attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
        }
        middle = (stated.get("low", 0.0) + stated.get("high", 1.0)) / 2
        fixed = (
            {"scale": _NO_SPREAD} if "Normal" in node.op_type else {"low": middle, "high": middle}
        )
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(*item) for item in (stated | fixed).items())
    return Skeleton(proto, skeleton.weights)
