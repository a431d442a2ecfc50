"""Bring a model into shape for its format, and carry a plan out."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from qwright.graph.exporter_notes import drop_exporter_notes
from qwright.graph.former_names import inline_functions
from qwright.graph.names import Names
from qwright.graph.opset import opset_of
from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_nodes
from qwright.pipeline.capacity import size_warnings
from qwright.pipeline.job import Job
from qwright.pipeline.optimizing import require_fixed_shapes, rules_for
from qwright.pipeline.sampling import generated_text
from qwright.quantization import preparation
from qwright.quantization.allocation.goal import Goal
from qwright.quantization.allocation.ranking import Upgrades
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.calibration.observers import Calibration
from qwright.quantization.layerwise.eligibility import NEEDS_DATA, first_plan, opset_needed
from qwright.quantization.layerwise.format import Layerwise
from qwright.quantization.layerwise.offers import may_use_8_bit_blocks
from qwright.quantization.leftovers import leftover_warnings
from qwright.quantization.mixed_precision.format import MixedPrecision
from qwright.quantization.model_copy import ModelCopy
from qwright.quantization.plan import Plan, float_bytes
from qwright.quantization.quantizer import Emitted, Format, Quantizer
from qwright.quantization.samples import Samples
from qwright.quantization.settings import Settings, matches
from qwright.quantization.static_qdq.format import StaticQdq
from qwright.quantization.static_qdq.masks import clamp_for_static_ranges, with_padding
from qwright.report import (
    Change,
    Decline,
    Fidelity,
    FloatWeight,
    InputError,
    NothingToDo,
    Report,
    byte_size,
    counted,
    progress,
)
from qwright.rewrite.driver import History, rewrite
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import Rule
from qwright.rewrite.rules import select
from qwright.runtime.session import RunError
from qwright.shapes import with_opset
from qwright.verification.judge import Judge

# These show what is constant, bring convolutions and their neighbours together, and tidy up.
_FOLDING = ("lift-constant", "remove-identity", "remove-dead-node", "fold-constants")
_BEFORE = (*_FOLDING, "fold-batch-norm", "fold-scale-or-shift", "fold-pad")
_AFTER = (
    "drop-relu-before-quantize",
    "drop-clip-before-quantize",
    "fold-scale-or-shift",
    "merge-equal-initializers",
)
_AFTER_UNITS = ("give-each-scale-its-codes",)
_BEFORE_HALVES = (*_BEFORE, "cast-like-to-cast", "remove-no-op", "remove-unused-initializer")
_AFTER_HALVES = ("merge-casts", "remove-no-op")
_CAST_OPSET = 13  # for a model that has no standard operator yet
_NO_FLOAT32 = "the model computes nothing in float32"
_NO_LAYER = (
    "no operator that qwright quantizes reads a constant float matrix. If the model is quantized"
    " already, `qwright optimize` may still speed it up"
)
_6_BITS = (
    "Layers with 6 bits run as a 4-bit and a 2-bit product. They decode more slowly than others,"
    " and far more so before ONNX Runtime 1.29. --symmetric keeps to 4 and 8 bits."
)
_16_BIT_OPSET = 21
_BFLOAT16_OPSET = 22  # from which nearly every operator takes it
_SIZED_SAMPLES = {"low": 4, "normal": 16, "high": 256}


@dataclass
class Conversion:
    """Edits `job.model`, and collects what the report says about it."""

    job: Job
    settings: Settings
    samples: Samples | None
    cache: StatisticsCache
    verify: bool
    changes: list[Change] = field(default_factory=list)
    prepared: list[Change] = field(default_factory=list)  # by the rules that ran before and after
    declined: list[Decline] = field(default_factory=list)
    left_float: list[FloatWeight] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def prepare(self) -> None:
        """Make every weight a float32 or float16 constant that a layer reads directly."""
        job, settings = self.job, self.settings
        job.model.opset_imports.setdefault("", _CAST_OPSET)
        if settings.drops_notes and (nbytes := drop_exporter_notes(job.model)):
            self.settings = replace(settings, spare_bytes=nbytes)
            self.notes.append(
                f"The exporter's notes, such as stack traces, took {byte_size(nbytes)}."
                " They were left out, so that those bytes go to the weights."
            )
        if preparation.hides_weights_in_functions(job.model):
            self._inline_functions("since their layers depend on the caller")
        self._apply(preparation.unfusing_rules(job.model, settings))
        feeds = (data.feeds[0] for data in (job.data, self.samples) if data and data.feeds)
        fed, listed = {name for feed in feeds for name in feed}, len(job.model.graph.inputs)
        self._apply(preparation.freezing_rules(job.model, settings, fed))
        if frozen := listed - len(job.model.graph.inputs):
            self.notes.append(
                f"The model listed {counted(frozen, 'weight')} among its inputs. The result has"
                " constants there; --keep leaves a layer as it is."
            )
        if any(preparation.computed_weights(job.model, settings)):
            self._apply(self._named(_FOLDING))
        if count := preparation.narrow_float64(job.model, settings):
            self.prepared.append(Change("float64-to-float32", Fidelity.LOSSY, count))
            self._apply(self._named(_AFTER_HALVES))

    def narrow_to_fit(self, max_bytes: int) -> None:
        """Take 4 bits in place of 8, if those are too many and the other options allow it."""
        model, settings = self.job.model, self.settings
        try:
            narrow = replace(settings, to="int4")
        except InputError:
            return
        saved, narrow_saved = (first_plan(model, each).saved_bytes() for each in (settings, narrow))
        wide = self.job.draft(Skeleton.of(model)).size - saved
        if wide > max_bytes and narrow_saved > saved:
            self.settings = narrow
            self.notes.append(f"int8 would take {byte_size(wide)}, so the plan starts from int4.")

    def quantizer(self, goal: Goal) -> Quantizer:
        """Observe the model, and make the default plan."""
        if not self.settings.is_static_qdq:  # whose rules wait for its opset
            self._optimize()
        with _calibrating():
            if self.settings.is_static_qdq:
                return Quantizer(self._static_qdq(), goal)
            form = self._layerwise() if self.settings.integer_format else self._mixed_precision()
            return Quantizer(form, goal)

    def carry_out(
        self, quantizer: Quantizer, upgrades: Upgrades, copy: ModelCopy | None = None
    ) -> None:
        emitted = quantizer.emit(upgrades, copy or ModelCopy(self.job.model))
        if not isinstance(quantizer.format, MixedPrecision):
            self._finish_integers(emitted)
            return
        self.changes += emitted.changes
        self.declined += emitted.declined
        if not (self.changes or upgrades):
            raise _nothing_to_convert(self.declined, "node", _NO_FLOAT32)
        self._apply(self._named(_AFTER_HALVES))
        if not self.settings.integer_format:
            self.left_float = emitted.left_float
        else:  # what the integers left may have half its size now
            stored = self.job.model.graph.initializers
            for weight in self.left_float:
                tensor = stored[weight.name].const_value if weight.name in stored else None
                weight.bytes = weight.bytes if tensor is None else tensor.nbytes

    def follow(self, leader: Quantizer, upgrades: Upgrades, prefix: str) -> None:
        """Carry out a plan for a model that this one is a part of, under names with a `prefix`."""
        assert isinstance(leader.format, Layerwise)
        self._optimize()
        own = self._first_plan()
        self._finish_integers(
            leader.format.emit_in_part(leader.plan_with(upgrades), prefix, self.job.model, own)
        )

    def enter(self, report: Report, draft: Draft) -> None:
        """Say in a report what was done, and what was not."""
        counts = Counter[tuple[str, Fidelity]]()
        for change in self.prepared:
            counts[change.rule, change.fidelity] += change.count
        rules = [Change(*kind, n) for kind, n in counts.most_common()]
        rules.sort(key=lambda change: -list(Fidelity).index(change.fidelity))  # tidying comes last
        report.changes = self.changes + rules
        report.declined = self.declined
        report.weights_left_float, shared = self.left_float, self.cache.shared
        report.warnings += [
            *self.warnings,
            *leftover_warnings(self.left_float, report.before.bytes, draft.size),
            *size_warnings(self.job.model, draft.size, self.settings.target),
            *(shared.warnings if shared else ()),
        ]
        report.notes += self.notes
        if any(change.rule.startswith("int6") for change in self.changes):
            report.notes.append(_6_BITS)

    def _finish_integers(self, emitted: Emitted) -> None:
        self.changes += emitted.changes
        self.declined += emitted.declined
        self.left_float = emitted.left_float
        if self.settings.half:
            with _calibrating():
                self.carry_out(Quantizer(self._mixed_precision(), Goal()), {})
        elif self.settings.is_static_qdq:
            self._apply(self._named(_AFTER_UNITS))
        elif self.samples and not self.settings.blocks:
            self._apply(self._named(_AFTER))

    def trial(self, quantizer: Quantizer, upgrades: Upgrades) -> Skeleton:
        """Return the result of a plan. This conversion stays as it is."""
        copy = ModelCopy.of(self.job.model)
        job = replace(self.job, model=copy.model)
        Conversion(job, self.settings, self.samples, self.cache, False).carry_out(
            quantizer, upgrades, copy
        )
        return Skeleton.of(job.model)

    def _layerwise(self) -> Format:
        job, settings = self.job, self.settings
        plan = self._first_plan()
        # The new weights are kept as they are made, and then copied into the draft.
        self._require_room(2 * (job.summary().bytes - plan.saved_bytes()))
        if settings.half is None:
            nodes = (x for x in all_nodes(job.model) if preparation.reads_weight(x))
            stored = ((choice.node, choice.layer.stored) for choice in plan.choices)
            self._warn_of_unused_patterns([*stored, *((node, None) for node in nodes)])
        waiting = float_bytes(c for c in plan.converted() if c.why_float == NEEDS_DATA)
        if (share := waiting / job.summary().bytes) > 0.5:
            self.warnings.append(
                f"Convolutions hold {share:.0%} of the weights. They are stored as int8 but compute"
                " in float: with --data they get integer kernels, where those are faster."
            )
        if not self.samples and settings.effort != "low" and may_use_8_bit_blocks(plan, settings):
            try:
                text = generated_text(job, verify=self.verify)
                return Layerwise(plan, job.model, settings, text, self.cache)
            except RunError as error:
                self.warnings.append(f"The layers were planned without measuring them: {error}.")
        return Layerwise(plan, job.model, settings, self.samples, self.cache)

    def _first_plan(self) -> Plan:
        progress("Planning")
        settings = self.settings
        plan, is_stale = first_plan(self.job.model, settings), False
        if plan.converted():
            is_stale = self._raise_opset(opset_needed(plan, settings), "the integer operators")
        if is_stale:
            plan = first_plan(self.job.model, settings)
        if not plan.converted():
            raise _nothing_to_convert(plan.declines(), "layer", _NO_LAYER)
        return plan

    def _static_qdq(self) -> Format:
        job, settings, samples = self.job, self.settings, self.samples
        assert samples is not None
        require_fixed_shapes(job.model, settings.target)
        job.for_npu = True
        self._require_room(job.summary().bytes)
        self._inline_functions("since each call needs ranges of its own")
        self._raise_opset(_16_BIT_OPSET, "16-bit codes and fused operators")
        self._apply(rules_for(settings.target, settings.allow, settings.skip))
        self._warn_of_unused_patterns((node, None) for node in all_nodes(job.model))
        edit = Editor(job.model, settings.target)
        masks = clamp_for_static_ranges(edit, samples.spread(4), job.scratch)
        padded = with_padding(job.signature, samples.feeds[0])
        samples = samples.plus([padded] if padded else [])
        form = StaticQdq(Calibration.cached(job.model, samples, self.cache), settings, masks)
        if not form.plan.converted():
            raise _nothing_to_convert(form.plan.declines(), "node", _NO_FLOAT32)
        return form

    def _mixed_precision(self) -> Format:
        job, settings = self.job, self.settings
        self._inline_functions("since each call may need other types")
        if settings.half == ir.DataType.BFLOAT16:
            self._raise_opset(_BFLOAT16_OPSET, "bfloat16")
        self._warn_of_unused_patterns((node, None) for node in all_nodes(job.model))
        if not self.changes:  # the draft, and the copy with which it is verified
            self._require_room(job.summary().bytes // (1 if self.verify else 2))
        self._apply([x for x in select(skip=settings.skip) if x.name in _BEFORE_HALVES])
        Names(job.model)
        progress("Planning")
        feeds = self.samples.spread(_SIZED_SAMPLES[settings.effort]).feeds if self.samples else []
        samples = Samples(feeds, Judge(signature=job.signature))
        return MixedPrecision(job.model, settings, samples, job.scratch)

    def _optimize(self) -> None:
        """Apply the rules of `optimize`, at a later opset if one that pays needs that."""
        progress("Applying the rules")
        settings, own = self.settings, opset_of(self.job.model)
        history = self._rewrite()
        if (wanted := history.opset_for([*settings.target.worth_an_opset, *settings.allow])) > own:
            with contextlib.suppress(InputError):  # then the rule declines, and says why
                self.job.model = with_opset(Skeleton.of(self.job.model).model(), wanted)
                self.notes.append(
                    f"The opset was raised from {own} to {wanted} for fused operators."
                )
                history = self._rewrite()
        self.notes += history.offers
        self.warnings += (
            f"{x.rule} was allowed, but {x.reason}."
            for x in history.declines()
            if x.rule in settings.allow
        )

    def _rewrite(self) -> History:
        settings, target = self.settings, self.settings.target
        if settings.half is not None:  # what suits the CPU's kernels is for float32 only
            target = replace(
                target, has_attention_kernel=False, runs_any_shape=False, trusts_costs=False
            )
        rules = preparation.for_layers(
            rules_for(target, settings.allow, settings.skip), self.job.model, settings
        )
        history = rewrite(self.job.model, rules, target)
        self.prepared += history.changes()
        return history

    def _require_room(self, nbytes: int) -> None:
        """Find a full disk, and data that does not fit, before the work starts."""
        self.job.require_room(nbytes, verify=self.verify)
        if self.verify:
            self.job.reference(optimized=True)

    def _raise_opset(self, needed: int, purpose: str) -> bool:
        if (opset := opset_of(self.job.model)) < needed:
            self.notes.append(f"The opset was raised from {opset} to {needed} for {purpose}.")
            self.job.model = with_opset(self.job.model, needed)
        return opset < needed

    def _apply(self, rules: Sequence[Rule]) -> bool:
        """Return whether any of them fired."""
        if not rules:
            return False
        progress("Applying the rules")
        changes = rewrite(self.job.model, rules, self.settings.target).changes()
        self.prepared += changes
        return bool(changes)

    def _named(self, names: Sequence[str]) -> list[Rule]:
        rules = (x for x in select(skip=self.settings.skip) if x.name in names)
        return preparation.for_layers(rules, self.job.model, self.settings)

    def _inline_functions(self, why: str) -> None:
        if self.job.model.functions:
            inline_functions(self.job.model)
            self.notes.append(f"Local functions were inlined, {why}.")

    def _warn_of_unused_patterns(self, places: Iterable[tuple[ir.Node, ir.Value | None]]) -> None:
        places = list(places) if self.settings.keep else []
        self.warnings += (
            f"--keep '{pattern.pattern}' matches no layer."
            for pattern in self.settings.keep
            if not any(matches(pattern, *place) for place in places)
        )


@contextlib.contextmanager
def _calibrating() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise InputError(
            f"The model does not run on the data here, so it cannot be calibrated: {error}."
            " Check the data, or leave out --data."
        ) from error


def _nothing_to_convert(declined: Sequence[Decline], noun: str, otherwise: str) -> NothingToDo:
    if not declined:
        return NothingToDo(f"There is nothing to quantize: {otherwise}.")
    main = declined[0]
    return NothingToDo(
        f"There is nothing to quantize. In {counted(len(main.nodes), noun)}, such as"
        f" '{main.nodes[0]}', {main.reason}."
    )
