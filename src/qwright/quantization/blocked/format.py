"""Blocked weights from first plan to edited model."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qwright.graph.operators import operator
from qwright.graph.store import WeightStore
from qwright.quantization.blocked.calibrate import Harm, Rounded, calibrate_blocks, measure_harm
from qwright.quantization.blocked.emit import emit_blocks
from qwright.quantization.blocked.weights import BlockedWeight, round_blocks
from qwright.quantization.blocked.widths import choose_widths, widened
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.samples import Samples
from qwright.quantization.search.ranking import Lab, Offer, Raised, Ranking
from qwright.quantization.search.twin import Twin
from qwright.quantization.settings import Settings
from qwright.quantization.workers import ALL_ROOM, farm
from qwright.report import Change, Decline, progress
from qwright.rewrite.editor import Editor


class Blocked:
    """Unless it `widens`, the default plan is the smallest there is."""

    def __init__(
        self,
        plan: Plan,
        model: ir.Model,
        settings: Settings,
        samples: Samples | None,
        scratch: Path,
        store: WeightStore,
        *,
        widens: bool,
    ) -> None:
        self._narrowest, self._model, self._settings, self._store = plan, model, settings, store
        self._rounded: Rounded = {}
        self._harm: Harm = {}
        if samples is not None:
            found = calibrate_blocks(plan, model, settings, samples, scratch, store)
            self._rounded, self._harm = found
        self._plan = choose_widths(plan, self._harm) if widens else plan

    def rank(self, lab: Lab) -> Ranking:
        harm = self._harm
        if not harm:
            with lab.probing():
                plan, model = self._narrowest, self._model
                harm = measure_harm(plan, model, self._rounded, lab.samples, lab.scratch)
        typical = statistics.median(harm.values() or [1])
        sharing: dict[ir.Value, list[Choice]] = defaultdict(list)
        for choice in self._plan.converted():
            sharing[choice.layer.stored].append(choice)
        offers: dict[Hashable, list[Offer]] = {}
        for weight, choices in sharing.items():
            own = sum(
                {
                    c.layer.weight_key: harm.get(c.layer.weight_key, typical) for c in choices
                }.values()
            )
            options = [choices]
            while any(c.blocks and c.blocks.bits < 8 for c in options[-1]):
                options.append(list(map(widened, options[-1])))
            options.append([choice.in_float() for choice in choices])
            offers[weight] = [self._offer(option, own) for option in options]
        return Ranking(offers)

    def carry_out(self, raised: Raised, twin: Twin) -> tuple[list[Change], list[Decline]]:
        plan = self._plan.with_choices(choice for option in raised.values() for choice in option)
        waiting = {
            c.rounding_key: c for c in plan.converted() if c.rounding_key not in self._rounded
        }
        # One at a time here: each is spread over the cores in slabs.
        results = farm(_to_nearest, waiting.values(), nbytes=ALL_ROOM)
        for (key, choice), weight in zip(waiting.items(), results, strict=True):
            progress(f"Rounding {choice.layer.stored.name}")
            fitted = self._rounded.get((choice.layer.weight_key, self._settings.blocks), weight)
            self._rounded[key] = replace(weight.kept_in(self._store), centre=fitted.centre)
        rounded = {twin[c.layer.node]: self._rounded[c.rounding_key] for c in plan.converted()}
        told, edit = (plan.changes(), plan.declines()), Editor(twin.model, self._settings.target)
        emit_blocks(plan.on(twin), rounded, edit, self._settings)
        return told

    def _offer(self, choices: Sequence[Choice], harm: float) -> Offer:
        """`harm` was measured at the narrowest width, and goes with the square of the step."""
        first, narrowest, costs = choices[0], self._settings.blocks, self._settings.target.costs
        assert narrowest is not None and first.blocks is not None
        is_float = first.refusal is not None
        time = sum(
            c.layer.size * (1 if is_float else costs[operator(c.layer.node), c.scheme])
            for c in choices
            if c.layer.node.op_type != "Gather"
        )
        noise = 0 if is_float else harm * (narrowest.highest / first.blocks.highest) ** 2
        return Offer(choices, noise, time, first.nbytes, is_float)


def _to_nearest(choice: Choice) -> BlockedWeight:
    assert choice.blocks is not None
    return round_blocks(choice.layer, choice.blocks)
