"""Let the normalization or the product before a blocked layer divide by its smoothing factors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import producer
from qwright.kernels.formats import Array
from qwright.quantization.layers import Layer
from qwright.quantization.norms import affine_inputs
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.quantized_weight import QuantizedWeight
from qwright.quantization.rows import Rows
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import is_private
from qwright.targets import Kernel


def fold_smoothing(plan: Plan, weights: dict[Layer, QuantizedWeight], edit: Editor) -> set[ir.Node]:
    """Return the nodes whose input needs no Mul now. A product's entry in `weights` is replaced."""
    blocked = {c.node: c for c in plan.converted() if c.scheme.kernel is Kernel.BLOCKED}
    readers: dict[ir.Value, list[Choice]] = defaultdict(list)
    for choice in blocked.values():
        is_plain = choice.shift is None and choice.layer.weight.rows == Rows()
        if choice.smoothing is not None and is_plain:
            readers[choice.layer.input].append(choice)
    folded: set[ir.Node] = set()
    for value, own in readers.items():
        factors = own[0].smoothing
        assert factors is not None
        if _are_all_readers(value, own) and (
            _into_norm(value, factors, edit)
            or _into_product(value, factors, blocked, weights, edit)
        ):
            folded.update(choice.node for choice in own)
    return folded


def _are_all_readers(value: ir.Value, choices: Sequence[Choice]) -> bool:
    """Return whether only these layers read a tensor's values, and all with the same factors."""
    uses = {(node, slot) for node, slot in value.uses() if node.op_type != "Shape"}
    return (
        uses == {(choice.node, choice.layer.weight.rows_slot) for choice in choices}
        and all(choice.smoothing is choices[0].smoothing for choice in choices)
        and not value.is_graph_output()
    )


def _into_norm(value: ir.Value, factors: Array, edit: Editor) -> bool:
    places = affine_inputs(value, len(factors))
    nodes = list(dict.fromkeys(node for node, _ in places))
    if not (nodes and all(is_private(node.outputs[0]) for node in nodes[:-1])):
        return False
    for node, slot in places:
        old, vector = node.inputs[slot], constant(node.inputs[slot])
        assert old is not None and vector is not None
        divided = (vector / factors).astype(vector.dtype)
        edit.set_input(node, slot, edit.constant(node, divided, f"{old.name}_smoothed"))
    for node in nodes:
        edit.rescale(node.outputs[0])
    return True


def _into_product(
    value: ir.Value,
    factors: Array,
    blocked: Mapping[ir.Node, Choice],
    weights: dict[Layer, QuantizedWeight],
    edit: Editor,
) -> bool:
    """In a gated feed-forward layer, the scales of the product that is gated take the factors."""
    gating = producer(value, "Mul")
    for operand in filter(None, gating.inputs if gating else ()):
        source = operand.producer()
        if source is None or (choice := blocked.get(source)) is None or not is_private(operand):
            continue
        layer = choice.layer
        is_bare = layer.weight.gives_output and layer.bias is None and choice.shift is None
        is_alone = is_private(layer.stored) and layer.matrix.shape[1] == len(factors)
        if is_bare and is_alone and (scaled := weights[layer].with_columns_divided(factors)):
            weights[layer] = scaled
            edit.rescale(operand)
            edit.rescale(value)
            return True
    return False
