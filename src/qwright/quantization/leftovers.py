"""List the weights that a plan leaves in float, each with the reason."""

from collections.abc import Iterator

import onnx_ir as ir

from qwright.graph.constants import constant_tensor, is_overridable
from qwright.graph.operators import DQ, MICROSOFT, Q, operator
from qwright.graph.walk import all_graphs, values_of
from qwright.graph.weights import BIG
from qwright.quantization.layers import SEEN_THROUGH
from qwright.quantization.plan import KEPT, Plan
from qwright.quantization.settings import Settings
from qwright.report import FloatWeight, byte_size

OVERRIDABLE = (
    "it is also an input, which a caller may override"
    " (`qwright optimize --allow freeze-default-input` makes it constant)"
)
_LONG_VECTOR = 1 << 16  # bytes. Shorter ones are biases and gains, which are meant to stay.
_WARNING_SHARE = 0.1
_READ_SCALES = (Q, DQ, f"{MICROSOFT}.MatMulNBits", f"{MICROSOFT}.GatherBlockQuantized")


def readers_of(weight: ir.Value) -> Iterator[tuple[ir.Node, int] | None]:
    """Yield each node and input that reads it, and None where it is an output of a graph."""
    pending = [weight]
    while pending:
        value = pending.pop()
        yield from [None] * value.is_graph_output()
        for node, slot in value.uses():
            if operator(node) in SEEN_THROUGH:
                pending += node.outputs
            else:
                yield node, slot


def weights_left_float(
    model: ir.Model, plan: Plan, settings: Settings, wider_than: int = 8
) -> list[FloatWeight]:
    """Return them, the largest first. The plan must not have been carried out yet."""
    choices = {(c.node, c.own_layer and c.layer.weight.slot): c for c in plan.choices}
    of_layers = {choice.layer.stored for choice in plan.choices if choice.own_layer}

    biases = {(c.node, c.layer.spec.bias_slot) for c in plan.choices if c.own_layer}

    def reason(reader: tuple[ir.Node, int] | None) -> str | None:
        if reader is None:
            return "it is an output"
        node, slot = reader
        if choice := choices.get((node, slot)) or choices.get((node, None)):
            return choice.refusal
        if (node, slot) in biases or (slot and operator(node) in _READ_SCALES):
            return None
        if settings.keeps(node):
            return KEPT
        return f"qwright has no narrower form for what {node.op_type} reads there"

    found = []
    for value in (value for graph in all_graphs(model) for value in values_of(graph)):
        tensor = value.const_value if is_overridable(value) else constant_tensor(value)
        if tensor is None or not tensor.dtype.is_floating_point():
            continue
        if tensor.dtype.bitwidth > wider_than and (
            value in of_layers or _is_weight(tensor, is_overridable(value))
        ):
            why = next(filter(None, map(reason, readers_of(value))), None)
            if is_overridable(value) and why != KEPT:
                why = OVERRIDABLE
            found += [FloatWeight(str(value.name), tensor.nbytes, why)] if why else []
    return sorted(found, key=lambda weight: -weight.bytes)


def _is_weight(tensor: ir.TensorProtocol, is_input: bool) -> bool:
    is_matrix = sum(size > 1 for size in tensor.shape.numpy()) > 1
    return bool(tensor.nbytes >= (BIG if is_matrix or is_input else _LONG_VECTOR))


def leftover_warnings(weights: list[FloatWeight], before: int, after: int) -> Iterator[str]:
    """Warn of a result, of `after` bytes, that is larger than its user has reason to expect."""
    unasked = [weight for weight in weights if weight.reason != KEPT]
    if (left := sum(weight.bytes for weight in unasked)) > _WARNING_SHARE * before:
        yield (
            f"Weights of {byte_size(left)}, {left / before:.0%} of the model, stay in float."
            f" The largest is '{unasked[0].name}': {unasked[0].reason}."
        )
    if after > before:
        why = (
            "a weight is kept in float too"
            if weights
            else "the new nodes and scales take more than is saved"
        )
        yield f"The result is bigger than the input, by {byte_size(after - before)}: {why}."
