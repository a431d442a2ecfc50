"""Static QDQ as a `Format`: 8 or 16 bits for each node's activations."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import operator
from qwright.quantization.allocation.goal import Goal
from qwright.quantization.allocation.ladder import Budget
from qwright.quantization.allocation.ranking import Link, Offer, Ranking
from qwright.quantization.calibration.observers import Calibration
from qwright.quantization.emission.emitter import Emitter
from qwright.quantization.layerwise.convolutions import equalized
from qwright.quantization.layerwise.eligibility import NO_KERNEL, first_plan
from qwright.quantization.leftovers import weights_left_float
from qwright.quantization.masks import Masks
from qwright.quantization.model_copy import ModelCopy
from qwright.quantization.plan import FLOAT_FOR_THE_GOAL, KEPT, Choice, Plan
from qwright.quantization.quantizer import Emitted, SearchContext
from qwright.quantization.rounding import Rounder
from qwright.quantization.schemes import Scheme
from qwright.quantization.settings import Settings
from qwright.quantization.static_qdq.emit import QdqEmitter
from qwright.quantization.static_qdq.evidence import Evidence
from qwright.quantization.static_qdq.mixed_scales import nodes_with_mixed_scales
from qwright.quantization.static_qdq.units import Units
from qwright.report import Change, Fidelity
from qwright.rewrite.editor import Editor
from qwright.targets import Kernel

_ENOUGH = 1e-3  # the loss that tensors at 8 bits may add to the default plan: 30 dB
_PASS = 8  # the time for one element of a cheap node or a conversion, in multiply-adds
_INT8_SHARE = 0.45  # of float's time. It is a guess, since no NPU was timed.
_DECLINED = Scheme("static", Kernel.STATIC_INT8)


class StaticQdq:
    def __init__(self, calibration: Calibration, settings: Settings, masks: Masks) -> None:
        model, self._settings, self._clamped = calibration.model, settings, len(masks.uses)
        self._units = units = Units(model, settings, nodes_with_mixed_scales(calibration))
        self._evidence = evidence = Evidence(calibration, units, settings, masks)
        self._rounder = Rounder(settings, calibration.cache, evidence.hessians)
        choices = {
            node: Choice(node, _DECLINED, evidence.layers.get(node)) for node in units.results
        }
        for activation, candidate in evidence.at_8_bits.items():
            choices |= equalized(choices, activation, candidate.smoothing)
        widths = [16 if settings.activations.endswith("16") else 8] + [16] * settings.mixes_widths
        self._options = {
            node: [*([self._at(choice, bits)] for bits in widths), [choice.in_float()]]
            for node, choice in choices.items()
        }
        refused = [Choice(node, _DECLINED, refusal=why) for node, why in units.refusals.items()]
        layers = (
            c
            for c in first_plan(model, settings).converted()
            if c.node in units.unsupported or c.node.graph is not model.graph
        )
        narrow = [choice.with_float_arithmetic(NO_KERNEL) for choice in layers]
        stored = {choice.node for choice in narrow}
        refused += (
            Choice(node, _DECLINED, refusal=KEPT if settings.keeps(node) else why)
            for node, why in units.inside_bodies.items()
            if node not in stored
        )
        self.plan = Plan([*(own[0][0] for own in self._options.values()), *refused, *narrow])
        self._losses = evidence.losses(settings.effort) if settings.mixes_widths else None

    def rank(self, search: SearchContext | None) -> Ranking:
        units, evidence, effort = self._units, self._evidence, self._settings.effort
        losses = self._losses
        if search is not None and (losses is None or effort == "low"):
            losses = evidence.losses("normal" if effort == "low" else effort)
        losses = losses or {}
        own_losses = evidence.weight_losses(losses) if losses else {}
        around: dict[ir.Value, dict[Hashable, None]] = defaultdict(dict)
        for node, results in units.results.items():
            roots = [units.root[value] for value in units.activations(node)]
            for root in (*roots, *map(units.root.__getitem__, results)):
                around[root][node] = None
            if operator(node) == "MatMul" and node not in evidence.layers:  # narrowed at any width
                own_losses[node] = sum(losses.get(root, 0) for root in roots[1:])
        return Ranking(
            {
                node: [self._offer(option, own_losses.get(node, 0)) for option in own]
                for node, own in self._options.items()
            },
            [Link(list(x), losses.get(v, 0), _PASS * self._elements(v)) for v, x in around.items()],
        )

    def default_budgets(self, ranking: Ranking, goal: Goal) -> Sequence[Budget]:
        enough = _ENOUGH + sum(own[0].loss for own in ranking.offers.values())
        return [Budget("speed", enough=enough, allows=lambda offer: not offer.is_float)]

    def emit(self, plan: Plan, copy: ModelCopy) -> Emitted:
        weights = self._rounder.round((c for c in plan.converted() if c.own_layer), copy)
        plan, edit = plan.on(copy), Editor(copy.model, self._settings.target)
        units = Units(copy.model, self._settings, {copy[node] for node in self._units.mixed})
        raised = [choice.node for choice in plan.choices if choice.refusal == FLOAT_FOR_THE_GOAL]
        units.leave_out(raised, FLOAT_FOR_THE_GOAL)
        clamped = Change("clamp-mask", Fidelity.LOSSY, self._clamped)
        emitted = Emitted.of(plan, weights_left_float(copy.model, plan, self._settings), [clamped])
        params = {(copy[root], bits): own for (root, bits), own in self._evidence.params.items()}
        QdqEmitter(Emitter(edit, weights, self._settings), units, params, self._settings).emit(plan)
        return emitted

    def _at(self, choice: Choice, bits: int) -> Choice:
        name = "" if self._units.only_moves(choice.node) else f"static-{bits}-bit"
        root = choice.own_layer and self._units.root[choice.layer.input]
        params = self._evidence.params[root, bits] if root else None
        scheme = Scheme(name, Kernel.STATIC_INT8, activation_bits=bits)
        return replace(choice, scheme=scheme, input_params=params)

    def _offer(self, option: Sequence[Choice], loss: float) -> Offer:
        (choice,), units = option, self._units
        node, bits = choice.node, 32 if choice.refusal else choice.scheme.activation_bits
        share = min(_INT8_SHARE * bits / 8, 1)
        each = choice.layer.inner_size if choice.own_layer else _PASS
        time = share * each * sum(map(self._elements, units.results[node]))
        tensors = (constant_tensor(node.inputs[index]) for index in units.data_inputs(node))
        stored_bits = 8 if bits == 16 and choice.own_layer else bits
        nbytes = sum(tensor.size for tensor in tensors if tensor is not None) * stored_bits // 8
        return Offer(option, loss * (bits < 32), time, nbytes, bits == 32, is_coarse=bits == 8)

    def _elements(self, value: ir.Value) -> int:
        return math.prod(self._units.shapes[value].static_shape() or ())
