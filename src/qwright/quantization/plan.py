"""Choose a scheme for each layer, or the reason to leave it in float, before any edit."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, attribute, operand, operator, producer, required
from qwright.graph.walk import all_graphs, known_names, label, values_of
from qwright.graph.weights import chunks
from qwright.kernels.blocks import BlockFormat
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.layers import (
    CONVOLUTIONS,
    FLOAT_TYPES,
    SEEN_THROUGH,
    Layer,
    find_layers,
    is_on_the_left,
)
from qwright.quantization.search.ranking import RAISED
from qwright.quantization.search.twin import Twin
from qwright.quantization.settings import Settings
from qwright.quantization.sites import observable_nodes
from qwright.quantization.smoothing import smoothing_factors
from qwright.quantization.statistics import Moments
from qwright.report import Change, Decline, Fidelity
from qwright.targets import Scheme

NEEDS_DATA = "a convolution only runs faster with ranges measured on samples (--data)"
_COMPUTES_IN_FLOAT = "it computes in float to reach the goal"
_NARROWEST_TABLE = 8  # each row also stores a scale, which a narrower one does not repay


@dataclass(frozen=True, eq=False)
class Choice:
    layer: Layer
    scheme: Scheme
    refusal: str | None  # why the layer stays as it is, if it does
    smoothing: Array | None = None  # a factor for each channel of the layer's input
    output_smoothing: Array | None = None  # the next convolution's factors, which this divides by
    shift: Array | None = None  # taken from each channel of its input, and given back as a bias
    grid: QuantParams | None = None  # of its input, where that has a static range
    moments: Moments | None = None
    why_float: str | None = None  # why it computes in float, though its weight is stored as int8
    blocks: BlockFormat | None = None

    @property
    def name(self) -> str:
        """In a report."""
        return f"int{self.blocks.bits}-{self.scheme}" if self.blocks else str(self.scheme)

    @property
    def rounding_key(self) -> Hashable:
        return self.layer.weight_key, self.blocks

    @property
    def nbytes(self) -> int:
        """Of its weight once quantized, roughly."""
        layer = self.layer
        if self.refusal is not None:
            return _bytes([layer])
        if self.blocks is None or layer.weight is None:
            return layer.size
        sizes = layer.inner_size, layer.size // layer.inner_size, int(layer.weight.dtype.itemsize)
        return self.blocks.nbytes(*sizes)

    def in_float(self, *, keeps_codes: bool = False) -> "Choice":
        """A convolution keeps its smoothing, which its neighbours count on."""
        smoothing = self.smoothing if self.layer.kernel else None
        plain = replace(self, smoothing=smoothing, shift=None, grid=None)
        if keeps_codes:
            return replace(plain, scheme=Scheme.INT8_WEIGHT, why_float=_COMPUTES_IN_FLOAT)
        return replace(plain, refusal=RAISED)


@dataclass(frozen=True)
class Plan:
    choices: list[Choice]
    weight_bytes: int  # of the whole model, with the layers that are quantized already
    outputs: dict[ir.Node, QuantParams] = field(default_factory=dict)  # nodes that give codes

    def with_choices(self, choices: Iterable[Choice]) -> "Plan":
        new = {choice.layer: choice for choice in choices}
        return replace(self, choices=[new.get(choice.layer, choice) for choice in self.choices])

    def on(self, twin: Twin) -> "Plan":
        choices = [replace(choice, layer=twin.layer(choice.layer)) for choice in self.choices]
        outputs = {twin[node]: grid for node, grid in self.outputs.items()}
        return replace(self, choices=choices, outputs=outputs)

    def converted(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.refusal is None]

    def changes(self) -> list[Change]:
        counts = Counter(choice.name for choice in self.converted())
        return [Change(name, Fidelity.LOSSY, n) for name, n in counts.most_common()]

    def declines(self) -> list[Decline]:
        """The reason that keeps the most bytes in float comes first."""
        groups: dict[tuple[str, str], list[Layer]] = defaultdict(list)
        for choice in self.choices:
            if reason := choice.refusal or choice.why_float:
                # A layer that does get `int8-weight` is declined only its integer arithmetic.
                groups[choice.name if choice.refusal else "int8", reason].append(choice.layer)
        ordered = sorted(groups.items(), key=lambda group: -_bytes(group[1]))
        return [Decline(*key, [label(layer.node) for layer in layers]) for key, layers in ordered]

    def result_bytes(self) -> int:
        """Of all weights once the plan is carried out, roughly."""
        converted = {choice.layer.weight_key: choice for choice in self.converted()}.values()
        saved = _bytes([choice.layer for choice in converted])
        return self.weight_bytes - saved + sum(choice.nbytes for choice in converted)

    def share_needing_data(self) -> float:
        """Of the weights' bytes."""
        waiting = [choice.layer for choice in self.choices if choice.refusal == NEEDS_DATA]
        return _bytes(waiting) / max(1, self.weight_bytes)


def make_plan(model: ir.Model, settings: Settings) -> Plan:
    """What can be decided without running the model."""
    layers = list(find_layers(model))
    readers = Counter(layer.stored for layer in layers)
    observable = set(observable_layers(model, layers))
    choices = []
    for layer in layers:
        scheme, why_float = _scheme(layer, layer in observable, settings)
        kept = any(matches(pattern, layer) for pattern in settings.keep)
        refusal = "--keep matches it" if kept else _refusal(layer, scheme, settings)
        # Smoothing changes the weight, so a shared one could no longer be stored once.
        smooth = not refusal and scheme is Scheme.DYNAMIC_INT8 and readers[layer.stored] == 1
        smoothing = _smoothing(layer) if smooth else None
        choices.append(
            Choice(layer, scheme, refusal, smoothing, why_float=why_float, blocks=settings.blocks)
        )
    converted = {choice.layer.node for choice in choices if choice.refusal is None}
    for index, choice in enumerate(choices):
        is_table = choice.layer.node.op_type == "Gather" and choice.refusal is None
        if is_table and _is_read_in_float(choice.layer.stored, converted):
            refusal = "its table is also read in float, so the file would grow"
            choices[index] = replace(choice, refusal=refusal)
    tensors = (constant_tensor(value) for graph in all_graphs(model) for value in values_of(graph))
    return Plan(choices, sum(tensor.nbytes for tensor in tensors if tensor is not None))


def opset_needed(plan: Plan, settings: Settings) -> int:
    """With data, any layer may get a static range, and so a DQ with a scale for each channel."""
    if (form := settings.blocks) is not None:
        return 11 if settings.target.has_block_kernels else 25 if form.bits == 2 else 21
    if all(choice.scheme is Scheme.INT8_TABLE for choice in plan.converted()):
        return 9  # for integer Constants
    return 21 if settings.activations.endswith("16") else 13 if settings.has_data else 11


def observable_layers(model: ir.Model, layers: Sequence[Layer]) -> list[Layer]:
    nodes = set(observable_nodes(model.graph))
    return [x for x in layers if x.node in nodes and not attribute(x.node, "transA")]


def _scheme(layer: Layer, is_observed: bool, settings: Settings) -> tuple[Scheme, str | None]:
    node = layer.node
    if settings.blocks is not None:
        return Scheme.BLOCKED_TABLE if node.op_type == "Gather" else Scheme.BLOCKED, None
    if node.op_type == "Gather":
        return Scheme.INT8_TABLE, None
    if node.op_type not in CONVOLUTIONS and (is_observed or not settings.is_static_only):
        return Scheme.DYNAMIC_INT8, None
    if not settings.has_data or settings.ranges == "dynamic":
        return Scheme.STATIC_INT8, None
    if not is_observed:
        return Scheme.INT8_WEIGHT, "no static range is measured there, so it computes in float"
    is_float32 = layer.weight is not None and layer.weight.dtype == ir.DataType.FLOAT
    has_fixed_bias = operand(node, 2) is None or constant_tensor(operand(node, 2)) is not None
    if (
        settings.target.runs_faster(node.op_type, Scheme.STATIC_INT8)
        and is_float32
        and has_fixed_bias
    ):
        return Scheme.STATIC_INT8, None
    return Scheme.INT8_WEIGHT, "the target has no integer kernel for it, so it computes in float"


def _is_read_in_float(weight: ir.Value, converted: set[ir.Node]) -> bool:
    return weight.is_graph_output() or any(
        _is_read_in_float(node.outputs[0], converted)
        if operator(node) in SEEN_THROUGH
        else node not in converted
        for node in weight.consumers()
    )


def _smoothing(layer: Layer) -> Array | None:
    if layer.weight is None or attribute(layer.node, "transA", 0):
        return None
    channels = layer.weight.shape.numpy()[1 - layer.channel_axis]
    return smoothing_factors(required(layer.node), channels)


def matches(pattern: re.Pattern[str], layer: Layer) -> bool:
    return matches_node(pattern, layer.node) or bool(pattern.search(layer.stored.name or ""))


def matches_node(pattern: re.Pattern[str], node: ir.Node) -> bool:
    return bool(pattern.fullmatch(node.op_type)) or any(map(pattern.search, known_names(node)))


def _refusal(layer: Layer, scheme: Scheme, settings: Settings) -> str | None:
    name, weight, target = operator(layer.node), layer.weight, settings.target
    if layer.is_quantized:
        return "its weight is already quantized"
    if name != "Gather" and not settings.blocks and producer(required(layer.node), DQ):
        return (
            "its input is already quantized"
            " (`qwright optimize --allow quantize-weight-bias` quantizes the weight to match)"
        )
    if weight is None:
        return (
            "its weight is also an input, which a caller may override"
            " (`qwright optimize --allow freeze-default-input` makes it constant)"
        )
    if settings.blocks and not target.runs_faster(name, scheme):
        return f"the {target.name} target has no form of {name} for blocked weights"
    if name in CONVOLUTIONS and not settings.has_data:
        return NEEDS_DATA
    if name in CONVOLUTIONS and settings.ranges == "dynamic":
        return "a convolution is slower with dynamic ranges than in float"
    if not target.runs_faster(name, scheme):
        return f"the {target.name} target has no faster int8 form of {name}"
    if weight.dtype not in FLOAT_TYPES:
        return f"its weight is {weight.dtype.numpy().name}"
    if (len(weight.shape) > 2) != (name in CONVOLUTIONS) or weight.size == 0:
        return "its weight is not one matrix"
    if is_on_the_left(layer):
        return "integer kernels take the weight as the second operand only"
    if (
        scheme is Scheme.INT8_TABLE
        and weight.shape.numpy()[1 - layer.channel_axis] < _NARROWEST_TABLE
    ):
        return "its rows are too short to pay for their scales"
    if settings.blocks and name == "Gather" and attribute(layer.node, "axis", 0) % 2:
        return "it looks up columns, and blocks lie along rows"
    if settings.blocks and layer.inner_size <= settings.blocks.size // 2:
        return "its inner size is too small to fill a block"
    if not all(np.isfinite(chunk).all() for chunk in chunks(weight)):
        return "its weight holds NaN or infinity"
    return None


def _bytes(layers: Sequence[Layer]) -> int:
    weights = map(constant_tensor, {layer.stored for layer in layers})
    return sum(weight.nbytes for weight in weights if weight is not None)
