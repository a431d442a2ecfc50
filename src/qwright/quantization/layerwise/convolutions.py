"""Integer convolutions: their ranges, their equalization, and the tensors between them."""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.calibration.activations import Activation, clamped_output, images_between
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
    """
    if evidence.calibration is None:
        return {}
    integer = {c.node: c.layer for c in plan.converted() if c.layer.window and c.input_params}
    params = _image_params(evidence)
    in_float = {
        image.value
        for image in evidence.images
        if image.value not in params or (image.readers and integer.keys().isdisjoint(around(image)))
    }
    images = images_between(evidence.calibration.model.graph, list(integer.values()), in_float)
    written = (image.value for image in images if image.writer is not None)
    return {node: params[value] for value in written if (node := value.producer())}


def around(image: Activation) -> list[ir.Node]:
    """Return the convolutions that read or write an image."""
    writers = [image.writer] if image.writer and image.writer.op_type == "Conv" else []
    return list(dict.fromkeys([*writers, *(layer.node for layer in image.readers)]))


def _image_params(evidence: Evidence) -> dict[ir.Value, QuantParams]:
    found = ((x.value, evidence.candidates.get(x.decider)) for x in evidence.images)
    return {v: p for v, own in found if own and (p := best(own, Kernel.STATIC_INT8).params)}
