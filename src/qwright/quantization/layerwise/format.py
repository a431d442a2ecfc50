"""int8, int4 and int2 as a `Format`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from qwright.graph.walk import all_nodes, first_output
from qwright.kernels.params import QuantParams
from qwright.quantization.allocation.goal import Goal
from qwright.quantization.allocation.ladder import Budget
from qwright.quantization.allocation.ranking import Offer, Ranking
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.calibration.observers import Calibration
from qwright.quantization.emission.emitter import Emitter
from qwright.quantization.emission.shielding import shield
from qwright.quantization.layers import Layer
from qwright.quantization.layerwise import convolutions
from qwright.quantization.layerwise.channel_scales import with_channel_scales
from qwright.quantization.layerwise.durations import Durations
from qwright.quantization.layerwise.eligibility import NEEDS_DATA, UNOBSERVED, first_plan
from qwright.quantization.layerwise.evidence import Evidence
from qwright.quantization.layerwise.offers import (
    Group,
    groups_of,
    has_kernel,
    options_for,
    with_float_arithmetic,
)
from qwright.quantization.layerwise.paying import DOES_NOT_PAY, must_pay, not_paying, pays
from qwright.quantization.layerwise.pricing import Prices, likely_sensitive
from qwright.quantization.layerwise.transfer import transferred
from qwright.quantization.leftovers import weights_left_float
from qwright.quantization.model_copy import ModelCopy
from qwright.quantization.plan import Plan
from qwright.quantization.quantized_weight import QuantizedWeight
from qwright.quantization.quantizer import Emitted, SearchContext
from qwright.quantization.rounding import Rounder
from qwright.quantization.samples import Samples
from qwright.quantization.settings import PROBING, Settings
from qwright.quantization.timing.sizes import Sizes
from qwright.rewrite.editor import Editor
from qwright.runtime.decoder import Decoder
from qwright.runtime.joining import ENCODER
from qwright.targets import Kernel

WITHOUT_DATA, FLOAT_ARITHMETIC = "the plan without data", "int8 weights with float arithmetic"
_SLACK = 0.06  # what accuracy may cost int8, as a share of the fastest plan's time
_GROWTH = 0.04  # what it may cost blocked weights, as a share of their bytes
_SPENT = 0.96  # of what cheaper scales save. The rest pays for Casts and AWQ's factors.
_SPARE = 0.9  # of the exporter's notes. Those of the layers' own nodes would have gone anyway.
_LEAST_GAIN = 0.002  # of all the loss. A step that removes less is not worth anything.
_LARGE_GAIN = 0.25  # a step that removes this much may take the slack a second time
_TOLERABLE = 0.03  # 15 dB. A plan that nothing will repair aims under this loss.
_ROWS_PER_PROBED_TOKEN = 2000  # over all layers. Only a decoder's samples can be cut short.


class Layerwise:
    """`samples` are the user's or, if the settings have no data, generated ones."""

    def __init__(
        self,
        plan: Plan,
        model: ir.Model,
        settings: Settings,
        samples: Samples | None,
        cache: StatisticsCache,
    ) -> None:
        self._model, self._settings = model, settings
        calibration = Calibration.cached(model, samples, cache) if samples else None
        self._cache = calibration.cache if calibration else cache
        self._evidence = evidence = Evidence(plan, settings, calibration)
        self._rounder = Rounder(settings, self._cache, evidence.hessians)
        plan = with_channel_scales(convolutions.with_ranges(plan, evidence), evidence.hessians)
        sizes = Sizes.planned(model, samples, settings.latency_at)
        self._durations = Durations(plan, model, sizes, evidence, settings)
        self._must_pay = must_pay(self._durations, settings)
        self._options: dict[Hashable, list[Group]] = {
            group[0].layer: self._cheapest_first(options_for(group, evidence, settings))
            for group in groups_of(plan)
        }
        # Against outliers these have 8-bit blocks or, where those do not pay, float arithmetic.
        self._with_blocks = {
            choice.layer
            for own in self._options.values()
            for option in own
            for choice in option
            if choice.scheme.blocks
        }
        if self._must_pay:
            self._keep_what_pays()
        self.plan = plan.with_choices(c for own in self._options.values() for c in own[0])
        evidence.follow(self.plan)
        evidence.measure_inputs(settings.effort)
        if settings.bits < 8 and samples and self._can_afford_probes(samples):
            evidence.measure_weights(settings.effort, self._rounder)

    def rank(self, search: SearchContext | None) -> Ranking:
        if search is not None:
            with search.measuring():
                self._measure_the_rest(search.samples)
        favours = bool(self._settings.target.costs) and not self._must_pay
        prices = Prices(self.plan, self._evidence, self._durations, favours_kernels=favours)
        offers: dict[Hashable, list[Offer]] = {
            unit: list(map(prices.offer, own)) for unit, own in self._options.items()
        }
        units = {choice.node: unit for unit, own in self._options.items() for choice in own[0]}
        alternatives = self._alternatives(prices) if search else {}
        return Ranking(offers, list(prices.links(units)), alternatives)

    def default_budgets(self, ranking: Ranking, goal: Goal) -> Sequence[Budget]:
        evidence, plan = self._evidence, self.plan
        quantized = Budget("size", least_gain=_LEAST_GAIN, allows=lambda x: not x.is_float)
        if self._settings.blocks:
            room = _room_to_grow(plan)
            if evidence.is_measured:  # what cheaper scales save buys accuracy
                plain = _with_plain_scales(plan, self._settings.blocks.size)
                saved = plain.quantized_bytes() - plan.quantized_bytes()
                room = _room_to_grow(plain) + _SPENT * saved + _SPARE * self._settings.spare_bytes
            enough = 0 if evidence.is_measured else _TOLERABLE
            # Under --max-size the search spends all that there is.
            return [] if goal.max_bytes else [replace(quantized, nbytes=room, enough=enough)]
        safe = replace(quantized, prefer="speed", enough=_TOLERABLE, allows=self._is_for_outliers)
        if not self._settings.has_data:
            return [safe]
        fastest = sum(own[0].time for own in ranking.offers.values())
        # Smoothing is always within reach, though beside a tiny layer it costs more than its share.
        passes = sum(map(_cost_of_smoothing, ranking.offers.values()))
        slack = max(_SLACK * fastest, passes * (1 + 1e-6))
        first = replace(quantized, prefer="speed", time=slack, counts_savings=False)
        # Float arithmetic costs more than the blocks that it stands in for.
        second = replace(first, least_gain=_LARGE_GAIN, allows=self._is_for_outliers)
        budgets = [first, second] if self._must_pay else [first]
        return budgets if self._settings.is_tried else [*budgets, safe]

    def emit(self, plan: Plan, copy: ModelCopy) -> Emitted:
        plan = self._paying(plan)
        weights = self._rounder.round(plan.converted(), copy)
        outputs = convolutions.quantized_outputs(plan, self._evidence)
        return self._emit(
            copy.model, plan.on(copy), weights, {copy[x]: outputs[x] for x in outputs}
        )

    def emit_in_part(self, plan: Plan, prefix: str, model: ir.Model, own: Plan) -> Emitted:
        """Edit one of the graphs that the planned model was joined from. `own` is its first plan.

        A weight that several graphs hold is rounded once, and so is the same in each.
        """
        plan, is_encoder = self._paying(plan), bool(prefix)
        leading = [c for c in plan.choices if c.layer.name.startswith(ENCODER) == is_encoder]
        own, weights = transferred(leading, self._rounder.round(plan.converted()), own)
        rest = [
            c.with_float_arithmetic(UNOBSERVED) if c.scheme.kernel is Kernel.STATIC_INT8 else c
            for c in own.converted()
            if c.layer not in weights
        ]
        weights |= Rounder(self._settings, replace(self._cache, shared=None), {}).round(rest)
        outputs = convolutions.quantized_outputs(plan, self._evidence)
        by_name = {first_output(node): params for node, params in outputs.items()}
        named = {node: by_name.get(prefix + first_output(node)) for node in all_nodes(model)}
        found = {node: params for node, params in named.items() if params is not None}
        return self._emit(model, own.with_choices(rest), weights, found)

    def _emit(
        self,
        model: ir.Model,
        plan: Plan,
        weights: Mapping[Layer, QuantizedWeight],
        outputs: Mapping[ir.Node, QuantParams],
    ) -> Emitted:
        edit = Editor(model, self._settings.target)
        emitted = Emitted.of(plan, weights_left_float(model, plan, self._settings))
        Emitter(edit, weights, self._settings).emit(plan, outputs)
        if not self._settings.blocks:
            shield(edit)
        return emitted

    def _cheapest_first(self, options: list[Group]) -> list[Group]:
        """Move the fastest of the integer options to the front."""
        integer = [x for x in options if any(choice.is_integer_product for choice in x)]
        first = min(integer or options[:1], key=lambda x: sum(map(self._durations.of, x)))
        return sorted(options, key=lambda option: option is not first)

    def _keep_what_pays(self) -> None:
        """Take away the options that are slower than float arithmetic."""
        durations, settings = self._durations, self._settings
        slow = not_paying({u: own[0] for u, own in self._options.items()}, durations, settings)
        for unit, (first, *others) in self._options.items():
            if unit in slow:
                self._options[unit] = [with_float_arithmetic(first, DOES_NOT_PAY), others[-1]]
            else:
                paying = (x for x in others if not has_kernel(x) or pays(x, durations, settings))
                self._options[unit] = [first, *paying]

    def _paying(self, plan: Plan) -> Plan:
        """Return a plan without the kernels that stopped paying as their neighbours left."""
        if not self._must_pay:
            return plan
        chosen = {choice.layer: choice for choice in plan.choices}
        groups = {u: [chosen[c.layer] for c in own[0]] for u, own in self._options.items()}
        slow = not_paying(groups, self._durations, self._settings)
        return plan.with_choices(
            choice
            for unit in slow
            for choice in with_float_arithmetic(self._options[unit][0], DOES_NOT_PAY)
        )

    def _is_for_outliers(self, offer: Offer) -> bool:
        """Return whether an offer keeps a kernel, or stands in for blocks that do not pay."""
        if offer.is_float or has_kernel(offer.choices):
            return not offer.is_float
        first = offer.choices[0].layer
        has_blocks = any(c.scheme.blocks for option in self._options[first] for c in option)
        return first in self._with_blocks and not has_blocks

    def _can_afford_probes(self, samples: Samples) -> bool:
        rows = self._evidence.usual_rows / len(samples.feeds) * len(self._options)
        limit = _ROWS_PER_PROBED_TOKEN * PROBING[self._settings.effort].tokens
        return rows <= limit or bool(limit and Decoder.of(self._model, samples.judge.signature))

    def _measure_the_rest(self, samples: Samples) -> None:
        """Measure the sensitivities that the default plan did without, whatever they cost."""
        if self._evidence.calibration is None:
            calibration = Calibration(self._model, samples, self._cache)
            self._evidence = Evidence(self.plan, self._settings, calibration)
        if not self._evidence.has_measured_inputs:
            self._evidence.measure_inputs("normal")
        if not self._evidence.weight_loss:
            self._evidence.measure_weights("normal", self._rounder)

    def _alternatives(self, prices: Prices) -> dict[str, dict[Hashable, Offer]]:
        """Return the plans that show whether the data, or integer arithmetic, does any good."""
        settings, first = self._settings, {unit: own[0] for unit, own in self._options.items()}
        integer = {u: own for u, own in first.items() if any(c.is_integer_product for c in own)}
        plans = {FLOAT_ARITHMETIC: {u: with_float_arithmetic(own) for u, own in integer.items()}}
        if settings.has_data and not settings.is_static_only:
            plain = first_plan(self._model, replace(settings, has_data=False, calibration="search"))
            # The report must not ask for the data that was given.
            found = {
                c.layer: c.with_float_arithmetic() if c.why_float == NEEDS_DATA else c
                for c in plain.choices
            }
            plans[WITHOUT_DATA] = {
                u: [replace(found[c.layer], uses_hessian=False) for c in own]
                for u, own in integer.items()
            }
        return {n: {u: prices.offer(x) for u, x in own.items()} for n, own in plans.items() if own}


def _room_to_grow(plan: Plan) -> float:
    """Return the bytes that it takes to widen the layers that are sensitive in most models."""
    suspects = likely_sensitive(plan)
    wider = [replace(c, scheme=c.scheme.wider()) for c in plan.choices if c.layer in suspects]
    needed = plan.with_choices(wider).quantized_bytes() - plan.quantized_bytes()
    return max(needed, _GROWTH * plan.quantized_bytes())


def _with_plain_scales(plan: Plan, block_size: int) -> Plan:
    """Return a plan with blocks of one size, and scales of the layers' own type."""
    return plan.with_choices(
        choice.with_blocks(size=block_size, prefers_float16=False) for choice in plan.converted()
    )


def _cost_of_smoothing(offers: Sequence[Offer]) -> float:
    """Return the most time that a unit's smoothing, centring or dynamic range can add."""

    def kernels(offer: Offer) -> set[Kernel]:
        return {c.scheme.kernel for c in offer.choices if c.is_integer_product}

    first = offers[0]
    alike = (x for x in offers if set() < kernels(x) <= {Kernel.DYNAMIC_INT8, *kernels(first)})
    return max((offer.time - first.time for offer in alike), default=0)
