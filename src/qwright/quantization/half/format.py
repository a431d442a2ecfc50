"""float16 and bfloat16 from first plan to edited model."""

import math
from collections.abc import Hashable, Sequence
from pathlib import Path

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.quantization.half.emit import emit_halves
from qwright.quantization.half.evidence import observe_sizes
from qwright.quantization.half.plan import plan_halves
from qwright.quantization.half.wiring import Wiring
from qwright.quantization.search.ranking import Lab, Offer, Raised, Ranking
from qwright.quantization.search.twin import Twin
from qwright.quantization.settings import Settings
from qwright.report import Change, Decline, progress
from qwright.rewrite.editor import Editor
from qwright.runtime.session import Feed
from qwright.runtime.signature import Signature

_STRETCHES = 12


class Halves:
    """The model's names must be unique, and it must have no local functions."""

    def __init__(
        self,
        model: ir.Model,
        settings: Settings,
        signature: Signature,
        feeds: Sequence[Feed],
        scratch: Path,
    ) -> None:
        assert settings.half is not None
        self._settings, self._wiring = settings, Wiring(model, settings.half, settings.target)
        self._signature = signature
        self._seen = observe_sizes(model, self._wiring, feeds, scratch) if feeds else {}

    def rank(self, lab: Lab) -> Ranking:
        """Every node rounds, and each island costs Casts. So a unit is a stretch of nodes."""
        nodes = list(dict.fromkeys(self._wiring.nodes.values()))
        length = max(1, math.ceil(len(nodes) / _STRETCHES))
        stretches = {start: nodes[start : start + length] for start in range(0, len(nodes), length)}
        offers: dict[Hashable, list[Offer]] = {}
        for start, own in stretches.items():
            progress(f"Measuring stretch {start // length + 1} of {len(stretches)}")
            noise = lab.noise_of({key: other for key, other in stretches.items() if key != start})
            weights = map(constant_tensor, {value for node in own for value in node.inputs})
            nbytes = sum(weight.nbytes for weight in weights if weight is not None)
            time = nbytes + len(own)  # 16 bits gain by moving half the memory
            half = Offer([], noise, time / 2, nbytes // 2)
            if noise:  # or else it converts nothing that matters
                offers[start] = [half, Offer(own, 0, time, nbytes, is_float=True)]
        return Ranking(offers)

    def carry_out(self, raised: Raised, twin: Twin) -> tuple[list[Change], list[Decline]]:
        seen = {twin[value]: sizes for value, sizes in self._seen.items()}
        wide = {twin[node] for stretch in raised.values() for node in stretch}
        plan = plan_halves(twin.model, self._settings, self._signature, seen, wide)
        told = plan.changes(), plan.declines()
        emit_halves(plan, Editor(twin.model, self._settings.target))
        return told
