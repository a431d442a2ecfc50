"""Integer convolutions: their ranges, their equalization, and the tensors between them."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from qwright.graph.walk import nodes_under
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.calibration.activations import Activation, clamped_output
from qwright.quantization.calibration.candidates import best
from qwright.quantization.layerwise.eligibility import UNOBSERVED
from qwright.quantization.layerwise.evidence import Evidence
from qwright.quantization.plan import Choice, Plan
from qwright.targets import Kernel


def with_ranges(plan: Plan, evidence: Evidence) -> Plan:
    """Give each convolution its input's range and its share of the equalization."""
    layers, params = set(evidence.convolutions), _image_params(evidence)
    choices: dict[ir.Node, Choice] = {c.node: c for c in plan.choices if c.layer in layers}
    for image in filter(evidence.candidates.__contains__, evidence.images):
        factors = best(evidence.candidates[image], Kernel.STATIC_INT8).smoothing
        choices |= equalized(choices, image, factors)
    for node, choice in choices.items():
        if {choice.layer.input, clamped_output(node)} <= params.keys():
            choices[node] = replace(choice, input_params=params[choice.layer.input])
        else:
            choices[node] = choice.with_float_arithmetic(UNOBSERVED)
    return plan.with_choices(choices.values())


def equalized(
    choices: Mapping[ir.Node, Choice], image: Activation, factors: Array | None
) -> dict[ir.Node, Choice]:
    """Return the choices that change if the writer divides by `factors`, and readers multiply."""
    if factors is None or image.writer is None:
        return {}
    readers = {x.node: replace(choices[x.node], smoothing=factors) for x in image.readers}
    return readers | {image.writer: replace(choices[image.writer], output_smoothing=factors)}


def quantized_outputs(plan: Plan, evidence: Evidence) -> dict[ir.Node, QuantParams]:
    """Return the scale and zero point of each node whose output is quantized.

    A sum that only float convolutions read is not quantized for the sake of the next sum alone.
    One that is computed in float is, if integer convolutions read it, so that a residual chain
    goes on in integers.
    """
    if evidence.calibration is None:
        return {}
    integer = {c.node for c in plan.converted() if c.layer.window and c.input_params}
    params = _image_params(evidence)
    by_writer = {x.writer: x for x in evidence.images if x.value in params}
    nodes = nodes_under(evidence.calibration.model.graph)
    images = {node: by_writer[node] for node in nodes if node in by_writer}

    def is_read(image: Activation) -> bool:
        return not integer.isdisjoint(image.value.consumers())

    written: set[ir.Value | None] = set()  # in integers
    summable: set[ir.Value | None] = set()
    connectors: set[ir.Node] = set()  # that could compute in integers
    for node, image in images.items():
        is_wanted = not image.readers or not integer.isdisjoint(around(image))
        given = summable if len(node.inputs) > 1 else written
        if node.op_type != "Conv" and is_wanted and given.issuperset(node.inputs):
            connectors.add(node)
        if node in integer or node in connectors:
            written.add(image.value)
        if image.value in written or is_read(image):
            summable.add(image.value)
    found: dict[ir.Node, QuantParams] = {}
    for node, image in reversed(images.items()):
        is_joined = not connectors.isdisjoint(image.value.consumers())
        if node in integer or is_joined or (node in connectors and is_read(image)):
            found[image.value.producer() or node] = params[image.value]
        else:
            connectors.discard(node)
    return found


def around(image: Activation) -> list[ir.Node]:
    """Return the convolutions that read or write an image."""
    writers = [image.writer] if image.writer and image.writer.op_type == "Conv" else []
    return list(dict.fromkeys([*writers, *(layer.node for layer in image.readers)]))


def _image_params(evidence: Evidence) -> dict[ir.Value, QuantParams]:
    found = ((x.value, evidence.candidates.get(x.decider)) for x in evidence.images)
    return {v: p for v, own in found if own and (p := best(own, Kernel.STATIC_INT8).params)}
