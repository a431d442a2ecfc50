"""Give another graph's layers the choices that a plan made for the same weights."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from qwright.graph.digests import digest_of_bytes
from qwright.graph.weights import chunks
from qwright.quantization.layers import Layer
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.quantized_weight import QuantizedWeight


def transferred(
    leading: Iterable[Choice], weights: Mapping[Layer, QuantizedWeight], own: Plan
) -> tuple[Plan, dict[Layer, QuantizedWeight]]:
    """Return `own` with the leading choices, and the rounded weights of the layers that got one."""
    leaders, choices = dict(_by_weight(leading)), []
    found: dict[Layer, QuantizedWeight] = {}
    copies: dict[tuple[QuantizedWeight, ir.Value], QuantizedWeight] = {}
    for key, choice in _by_weight(own.choices):
        if choice.refusal is None and (leader := leaders.get(key)) is not None:
            choices.append(replace(leader, node=choice.node, own_layer=choice.layer))
            if (weight := weights.get(leader.layer)) is not None:
                # Layers share a stored weight if they share the object.
                found[choice.layer] = copies.setdefault(
                    (weight, choice.layer.stored), replace(weight)
                )
    return own.with_choices(choices), found


def _by_weight(choices: Iterable[Choice]) -> Iterator[tuple[Hashable, Choice]]:
    """Where a graph reads one weight several times, the order tells those layers apart."""
    digests: dict[ir.Value, tuple[str, ...]] = {}
    seen = Counter[Hashable]()
    for choice in choices:
        layer, matrix = choice.layer, choice.layer.matrix
        if layer.stored not in digests:
            digests[layer.stored] = tuple(
                digest_of_bytes(x.tobytes()) for x in chunks(matrix.tensor)
            )
        key = digests[layer.stored], matrix.shape, matrix.axes, matrix.dtype, layer.weight.kernels
        seen[key, layer.node.graph] += 1
        yield (key, seen[key, layer.node.graph]), choice
