"""The cheapest scheme for each layer, or the reason to leave it, before any sample is run."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import is_overridable
from qwright.graph.operators import DQ, operand, operator, producer
from qwright.graph.weights import chunks
from qwright.kernels.blocks import BlockFormat
from qwright.quantization.calibration.sequential import observable_nodes
from qwright.quantization.layers import Layer
from qwright.quantization.leftovers import OVERRIDABLE, readers_of
from qwright.quantization.norms import smoothing_after_norm
from qwright.quantization.operators import FLOAT_TYPES, find_layers
from qwright.quantization.operators.spec import Product
from qwright.quantization.plan import KEPT, Choice, Plan
from qwright.quantization.rows import Rows
from qwright.quantization.schemes import DYNAMIC_INT8, INT8_WEIGHT, STATIC_INT8, Scheme
from qwright.quantization.settings import LONG_BLOCK, Settings
from qwright.targets import Kernel

NEEDS_DATA = "its integer kernel needs ranges measured on samples (--data), so it computes in float"
UNOBSERVED = "its input could not be observed, so it computes in float"
NO_KERNEL = "the target has no integer kernel for it that pays, so it computes in float"
_DYNAMIC_IS_SLOWER = "with dynamic ranges it would be slower, so it computes in float"
# Each column also stores a scale, which fewer rows than these do not repay.
_LEAST_TABLE_WIDTH, _LEAST_INNER_SIZE = 8, 2
_SCALES_WORTH_A_CAST = 1024
_TABLES = (Kernel.INT8_TABLE, Kernel.BLOCKED_TABLE)


def first_plan(model: ir.Model, settings: Settings) -> Plan:
    layers, observable = list(find_layers(model)), set(observable_nodes(model.graph))
    refusals = {layer: _refusal(layer, settings) for layer in layers}
    # A kernel takes all of its node's weights quantized.
    partly_float = {layer.node for layer in layers if refusals[layer]}
    kernels = {layer: kernels_for(layer, settings) for layer in layers}
    in_blocks = {x.stored for x in layers if {Kernel.BLOCKED, Kernel.BLOCKED_TABLE} & kernels[x]}
    readers, choices = Counter(layer.stored for layer in layers), []
    for layer, refusal in refusals.items():
        own = kernels[layer] if refusal or layer.node not in partly_float else set()
        if settings.blocks:
            scheme, why_float = _blocked_scheme(layer, own, settings, in_blocks), None
        else:
            scheme, why_float = _int8_scheme(own, layer.node in observable, settings)
        # Smoothing changes the weight, so a shared one could no longer be stored once.
        smooths = not refusal and scheme == DYNAMIC_INT8 and readers[layer.stored] == 1
        smooths = smooths and layer.weight.rows == Rows() and layer.weight.rows_slot is not None
        smoothing = smoothing_after_norm(layer.input, layer.inner_size) if smooths else None
        choices.append(Choice(layer.node, scheme, layer, refusal, why_float, smoothing=smoothing))
    return Plan(_without_second_copies(choices))


def kernels_for(layer: Layer, settings: Settings) -> set[Kernel]:
    """Return the kernels that the layer's spec can emit and that the target runs."""
    spec, target = layer.spec, settings.target
    found = {kernel for kernel in layer.weight.kernels if target.runs(spec.priced_as, kernel)}
    if isinstance(spec, Product) or layer.matrix.dtype == ir.DataType.FLOAT:
        return found
    return found.intersection(_TABLES)


def opset_needed(plan: Plan, settings: Settings) -> int:
    """Return the oldest opset for a plan. With data, any layer may get a DQ for each channel."""
    if (form := settings.blocks) is not None and not settings.target.has_block_kernels:
        return 25 if form.bits == 2 else 21
    if all(choice.scheme.kernel is Kernel.INT8_TABLE for choice in plan.converted()):
        return 9  # for integer Constants
    return 21 if settings.activations.endswith("16") else 13 if settings.has_data else 11


def _int8_scheme(
    kernels: Collection[Kernel], is_observable: bool, settings: Settings
) -> tuple[Scheme, str | None]:
    if Kernel.INT8_TABLE in kernels:
        return Scheme.of(Kernel.INT8_TABLE), None
    if Kernel.DYNAMIC_INT8 in kernels and not settings.is_static_only:
        return DYNAMIC_INT8, None
    if Kernel.STATIC_INT8 not in kernels:
        return INT8_WEIGHT, NO_KERNEL
    if not settings.has_data:
        return INT8_WEIGHT, NEEDS_DATA
    if settings.ranges == "dynamic":
        return INT8_WEIGHT, _DYNAMIC_IS_SLOWER
    return (STATIC_INT8, None) if is_observable else (INT8_WEIGHT, UNOBSERVED)


def _blocked_scheme(
    layer: Layer, kernels: Collection[Kernel], settings: Settings, in_blocks: Collection[ir.Value]
) -> Scheme:
    """Return blocks, or plain int8 where a layer is narrow or has 8 bits and no kernel."""
    form = settings.blocks
    assert form is not None
    if layer.inner_size <= form.size // 2:
        return Scheme.of(Kernel.INT8_TABLE) if Kernel.INT8_TABLE in kernels else INT8_WEIGHT
    for kernel in (Kernel.BLOCKED, Kernel.BLOCKED_TABLE):
        if kernel in kernels:
            return Scheme.of(kernel, _narrowest(layer, form, settings))
    gains = form.bits < 8 and layer.inner_size > 2 * form.size
    is_blocked = gains or layer.stored in in_blocks
    return Scheme.of(Kernel.FLOAT, _narrowest(layer, form, settings)) if is_blocked else INT8_WEIGHT


def _narrowest(layer: Layer, form: BlockFormat, settings: Settings) -> BlockFormat:
    """Return the format with the fewest bytes. The layers that share a weight get the same."""
    if settings.chooses_block_sizes and not layer.inner_size % LONG_BLOCK:
        form = replace(form, size=LONG_BLOCK)
    is_float32 = layer.matrix.dtype == ir.DataType.FLOAT and not settings.half
    pays = layer.size // form.size >= _SCALES_WORTH_A_CAST
    return replace(form, prefers_float16=is_float32 and pays and settings.target.has_block_kernels)


def _refusal(layer: Layer, settings: Settings) -> str | None:
    tensor, target = layer.matrix.tensor, settings.target
    is_table = not set(_TABLES).isdisjoint(layer.weight.kernels)
    if settings.keeps(layer.node, layer.stored):
        return KEPT
    if layer.is_quantized:
        return "its weight is already quantized"
    is_blocked = settings.blocks and Kernel.BLOCKED in layer.weight.kernels
    if not is_blocked and producer(operand(layer.node, layer.weight.rows_slot or 0), DQ):
        return (
            "its input is already quantized"
            " (`qwright optimize --allow quantize-weight-bias` quantizes the weight to match)"
        )
    if is_overridable(layer.stored):
        return OVERRIDABLE
    if settings.blocks and not target.runs("MatMul", Kernel.BLOCKED):
        return f"the {target.name} target has no form of {operator(layer.node)} for blocked weights"
    if layer.matrix.dtype not in FLOAT_TYPES:
        return f"its weight is {tensor.dtype.numpy().name}"
    if not tensor.size or layer.inner_size < (_LEAST_TABLE_WIDTH if is_table else 1):
        return "its rows are too short to pay for their scales"
    largest = np.finfo(layer.matrix.dtype.numpy()).max  # a Cast may make a value infinite
    if not all((np.abs(chunk) <= largest).all() for chunk in chunks(tensor)):
        return "its weight holds NaN or infinity"
    return None


def _without_second_copies(choices: Iterable[Choice]) -> list[Choice]:
    """Refuse to store a weight twice, or in more bytes, where no kernel gains time from that."""
    choices = list(choices)
    converted: dict[ir.Value, set[tuple[ir.Node, int]]] = defaultdict(set)
    for choice in choices:
        if choice.refusal is None:
            converted[choice.layer.stored].add((choice.node, choice.layer.weight.slot))
    in_float = {w for w, readers in converted.items() if not readers.issuperset(readers_of(w))}

    def refusal(choice: Choice) -> str | None:
        if choice.refusal or choice.scheme.kernel not in (Kernel.FLOAT, *_TABLES):
            return choice.refusal
        if choice.layer.stored in in_float:
            return "its weight is also read in float, so the file would grow"
        is_narrow = choice.layer.inner_size < _LEAST_INNER_SIZE
        return "its rows are too short to pay for their scales" if is_narrow else None

    return [replace(choice, refusal=refusal(choice)) for choice in choices]
