"""Whole node units from first plan to edited model."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import operator
from qwright.graph.store import WeightStore
from qwright.quantization.masks import Masks
from qwright.quantization.samples import Samples
from qwright.quantization.search.ranking import RAISED, Lab, Link, Offer, Raised, Ranking
from qwright.quantization.search.twin import Twin
from qwright.quantization.settings import Settings
from qwright.quantization.weights import Roundings, smooth_in_float
from qwright.quantization.whole.emit import emit_whole
from qwright.quantization.whole.plan import WholePlan, WholeStudy
from qwright.quantization.whole.units import Units
from qwright.quantization.whole.widths import Costs
from qwright.report import Change, Decline
from qwright.rewrite.editor import Editor
from qwright.targets import Scheme

_FLOAT = 32  # as a width


class Whole:
    def __init__(
        self,
        model: ir.Model,
        settings: Settings,
        samples: Samples,
        masks: Masks,
        scratch: Path,
        store: WeightStore,
    ) -> None:
        self._settings, self._store, self._roundings = settings, store, Roundings(settings, store)
        self._study = WholeStudy(model, settings, samples, masks, scratch)
        self.plan = self._study.plan()

    def rank(self, lab: Lab) -> Ranking:
        """An option is a width."""
        plan, study = self.plan, self._study
        noise = study.noise("normal" if self._settings.effort == "low" else self._settings.effort)
        costs, in_weights = Costs(plan.units, study.layers), study.weight_noise(noise)
        at_8_bits = self._settings.target.costs["MatMul", Scheme.STATIC_INT8]
        shares = {8: at_8_bits, 16: min(2 * at_8_bits, 1), _FLOAT: 1}
        offers: dict[Hashable, list[Offer]] = {}
        for node in plan.units.results:
            own = in_weights.get(node, 0.0)
            if operator(node) == "MatMul" and node not in plan.choices:  # narrowed at any width
                own = sum(
                    noise.get(plan.units.root[v], 0) for v in list(plan.units.activations(node))[1:]
                )
            wider = [16] * (self._settings.mixes_widths and node not in plan.wide)
            offers[node] = [
                Offer(
                    width,
                    own * (width != _FLOAT),
                    shares[width] * costs.of_node(node),
                    _nbytes(node, plan, width),
                    is_float=width == _FLOAT,
                    is_coarse=width == 8,
                )
                for width in (plan.width(node), *wider, _FLOAT)
            ]
        links = [
            Link(list(nodes), noise.get(root, 0), costs.of_conversion(root))
            for root, nodes in costs.around.items()
        ]
        return Ranking(offers, links)

    def carry_out(self, raised: Raised, twin: Twin) -> tuple[list[Change], list[Decline]]:
        plan = replace(
            self.plan,
            wide=self.plan.wide | {n for n in self.plan.units.results if raised.get(n) == 16},
        )
        floats = [node for node in plan.units.results if raised.get(node) == _FLOAT]
        rounded = self._roundings.of(
            replace(choice, grid=plan.input_grid(node))
            for node, choice in plan.choices.items()
            if raised.get(node) != _FLOAT
        )
        units = Units(twin.model, self._settings, {twin[node] for node in plan.units.mixed})
        units.leave_out([twin[node] for node in floats], RAISED)
        plan = plan.on(twin, units)
        told, edit = (plan.changes(), plan.declines()), Editor(twin.model, self._settings.target)
        for node in floats:
            if (choice := plan.choices.get(twin[node])) is not None:
                smooth_in_float(choice, edit, self._store)
        rounded = {twin[node]: weight for node, weight in rounded.items()}
        emit_whole(plan, rounded, edit, self._settings, self._store)
        return told


def _nbytes(node: ir.Node, plan: WholePlan, width: int) -> int:
    tensors = (constant_tensor(node.inputs[index]) for index in plan.units.data_inputs(node))
    bits = 8 if width == 16 and node in plan.choices else width
    return sum(tensor.size for tensor in tensors if tensor is not None) * bits // 8
