"""Choose float32 or the 16-bit type for every node, before any edit."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import MOVES_DATA, attribute, operator
from qwright.quantization.allocation.min_cut import NEVER, Network
from qwright.quantization.masks import Masks, find_masks
from qwright.quantization.mixed_precision.evidence import Magnitude, observed_hazards
from qwright.quantization.mixed_precision.hazards import Hazards
from qwright.quantization.mixed_precision.limits import Limits
from qwright.quantization.mixed_precision.sums import LONG_SUM, long_sums
from qwright.quantization.mixed_precision.wiring import FIXED, INTERFACE, Unit, Wiring
from qwright.quantization.plan import FLOAT_FOR_THE_GOAL, KEPT, Choice, Plan
from qwright.quantization.schemes import Scheme
from qwright.quantization.settings import Settings
from qwright.runtime.signature import InputRole, Signature

# What each costs. The Casts at inputs and outputs are the price of converting at all.
_CAST, _CAST_AT_INTERFACE, _FLOAT32_ARITHMETIC, _FLOAT32_MOVE = 100, 5, 30, 1
_FLOAT32_WEIGHT = 10**6
_WEIGHT_BYTES = 1 << 14
_HEAVY = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_HALF = "half"

_SEQUENCE = "it shares a sequence, which cannot be cast, with something in float32"
_CRASHES = "ONNX Runtime crashes when it fuses this Transpose with a MatMul in {half}"
_FEWER_CASTS = "it lies beside float32 tensors, where {half} would take more Casts"


@dataclass(frozen=True)
class TypeAssignment:
    name: str  # fp16 or bf16
    half: ir.DataType
    wiring: Wiring
    masks: Masks
    in_float32: dict[Unit, str]  # with the reason

    def is_half(self, unit: Unit) -> bool:
        return unit in self.wiring.nodes and unit not in self.in_float32

    def stores_half(self, unit: Unit) -> bool:
        """Whether its constants may be stored in the 16-bit type."""
        return self.is_half(unit) or self.in_float32.get(unit) == LONG_SUM

    def plan(self, scheme: Scheme, *, of_constants: bool = False) -> Plan:
        """Return it as a plan: of how the nodes compute, or of how their constants are stored."""
        words = {"half": self.half.numpy().name, "whole": Limits.of(self.half).whole}
        choices = []
        for unit, node in self.wiring.nodes.items():
            if self.stores_half(unit):
                choices.append(Choice(node, scheme))
            reason = None if of_constants and self.stores_half(unit) else self.in_float32.get(unit)
            if reason is not None and (reason, operator(node)) != (_FEWER_CASTS, "Cast"):
                text = reason if unit in self.wiring.lacking else reason.format(**words)
                choices.append(Choice(node, scheme, refusal=text))
        return Plan(choices)


def assign_types(
    model: ir.Model,
    settings: Settings,
    signature: Signature,
    seen: Mapping[ir.Value, Magnitude],
    in_float32: Collection[ir.Node],
) -> TypeAssignment:
    half = settings.half
    assert half is not None and settings.float_format is not None
    wiring = Wiring(model, half, settings.target)
    masks = find_masks(model, Limits.of(half).mask)
    hazards = Hazards(model.graph, wiring, masks, half, seen, signature.inputs_in(InputRole.MASK))
    forced = {
        unit: KEPT for unit, node in wiring.nodes.items() if settings.keeps(node)
    } | wiring.lacking
    for value, reason in (observed_hazards(seen, masks, Limits.of(half)) | hazards.values).items():
        for unit in wiring.units_at(value) if value else ():
            forced.setdefault(unit, reason)
    for node, reason in hazards.nodes.items():
        forced.setdefault(node, reason)
    for unit, node in wiring.nodes.items():
        if node in in_float32:
            forced.setdefault(unit, FLOAT_FOR_THE_GOAL)
        elif _moves_batch_into_product(node):
            forced.setdefault(unit, _CRASHES)
    for node in long_sums(wiring.nodes.values(), wiring.shapes, settings.target.longest_half_sum):
        forced.setdefault(node, LONG_SUM)
    return TypeAssignment(settings.float_format, half, wiring, masks, _fewest_casts(wiring, forced))


def _moves_batch_into_product(node: ir.Node) -> bool:
    order = list(attribute(node, "perm", ())) if operator(node) == "Transpose" else []
    moves = len(order) > 2 and order[:-2] == list(range(1, len(order) - 1)) and 0 in order[-2:]
    return moves and any(reader.op_type == "MatMul" for reader in node.outputs[0].consumers())


def _fewest_casts(wiring: Wiring, forced: dict[Unit, str]) -> dict[Unit, str]:
    """Return the units in float32, by a minimum cut. One Cast serves all readers of a value."""
    network, in_sequences = Network(), set[Unit]()
    for unit in (INTERFACE, *forced):
        network.link(FIXED, unit, NEVER)
    for unit, node in wiring.nodes.items():
        network.link(unit, _HALF, _cost_in_float32(unit, node))
    for value in wiring.writer:
        units = dict.fromkeys(wiring.units_at(value))
        if not wiring.is_tensor(value):
            cost = NEVER
            in_sequences.update(units)
        else:
            cost = _CAST_AT_INTERFACE if INTERFACE in units else _CAST
        network.link_all(units, cost)
    wide = network.source_side(FIXED, _HALF)
    return {
        unit: forced.get(unit, _SEQUENCE if unit in in_sequences else _FEWER_CASTS)
        for unit in wiring.nodes
        if unit in wide
    }


def _cost_in_float32(unit: Unit, node: ir.Node) -> int:
    stored = (constant_tensor(value) for value in node.inputs)
    if operator(node) in _HEAVY or any(t is not None and t.nbytes >= _WEIGHT_BYTES for t in stored):
        return _FLOAT32_WEIGHT
    only_moves = unit is not node or operator(node) in (*MOVES_DATA, "Cast", "Concat")
    return _FLOAT32_MOVE if only_moves else _FLOAT32_ARITHMETIC
