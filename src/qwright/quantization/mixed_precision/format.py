"""float16 and bfloat16 as a `Format`."""

import math
from collections.abc import Hashable, Sequence
from pathlib import Path

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.quantization.allocation.goal import Goal
from qwright.quantization.allocation.ladder import Budget
from qwright.quantization.allocation.ranking import Offer, Ranking
from qwright.quantization.leftovers import weights_left_float
from qwright.quantization.mixed_precision.assignment import assign_types
from qwright.quantization.mixed_precision.emit import emit_types
from qwright.quantization.mixed_precision.evidence import observe_magnitudes
from qwright.quantization.mixed_precision.wiring import Wiring
from qwright.quantization.model_copy import ModelCopy
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.quantizer import Emitted, SearchContext
from qwright.quantization.samples import Samples
from qwright.quantization.schemes import Scheme
from qwright.quantization.settings import Settings
from qwright.report import Change, Fidelity, progress
from qwright.rewrite.editor import Editor
from qwright.targets import Kernel

_STRETCHES = 12


class MixedPrecision:
    """Its plan names only the nodes that must stay in float32. The rest follow from those.

    The model's names must be unique, and it must have no local functions.
    """

    def __init__(
        self, model: ir.Model, settings: Settings, samples: Samples, scratch: Path
    ) -> None:
        assert settings.half is not None and settings.float_format is not None
        self._settings, self._wiring = settings, Wiring(model, settings.half, settings.target)
        self._signature = samples.judge.signature
        self._scheme = Scheme(settings.float_format, Kernel.FLOAT, activation_bits=16)
        self._magnitudes = observe_magnitudes(model, self._wiring, samples, scratch)
        self.plan = Plan()

    def rank(self, search: SearchContext | None) -> Ranking:
        """Every node rounds, and each island costs Casts. So a unit is a stretch of nodes.

        No probe can add the error of 16-bit arithmetic, so each stretch is converted and run.
        """
        if search is None:
            return Ranking({})
        nodes = list(dict.fromkeys(self._wiring.nodes.values()))
        length = max(1, math.ceil(len(nodes) / _STRETCHES))
        stretches = {
            start: [Choice(node, self._scheme).in_float() for node in nodes[start : start + length]]
            for start in range(0, len(nodes), length)
        }
        offers: dict[Hashable, list[Offer]] = {}
        for start, own in stretches.items():
            progress(f"Measuring stretch {start // length + 1} of {len(stretches)}")
            loss = search.loss_of({key: other for key, other in stretches.items() if key != start})
            weights = map(
                constant_tensor, {value for choice in own for value in choice.node.inputs}
            )
            nbytes = sum(weight.nbytes for weight in weights if weight is not None)
            time = nbytes + len(own)  # 16 bits gain by moving half the memory
            if loss:  # or else it converts nothing that matters
                half = Offer([], loss, time / 2, nbytes // 2)
                offers[start] = [half, Offer(own, 0, time, nbytes, is_float=True)]
        return Ranking(offers)

    def default_budgets(self, ranking: Ranking, goal: Goal) -> Sequence[Budget]:
        return []

    def emit(self, plan: Plan, copy: ModelCopy) -> Emitted:
        magnitudes = {copy[value]: found for value, found in self._magnitudes.items()}
        in_float32 = {copy[choice.node] for choice in plan.choices}
        types = assign_types(copy.model, self._settings, self._signature, magnitudes, in_float32)
        plan, left = types.plan(self._scheme), types.plan(self._scheme, of_constants=True)
        clamped = Change("clamp-mask", Fidelity.LOSSY, len(types.masks.uses))
        emitted = Emitted.of(
            plan, weights_left_float(copy.model, left, self._settings, wider_than=16), [clamped]
        )
        emit_types(types, Editor(copy.model, self._settings.target))
        return emitted
