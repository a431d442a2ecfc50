"""Lead a model through one of `quantize`'s formats: prepare, observe, plan, and edit."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qwright.graph.names import Names
from qwright.graph.opset import opset_of
from qwright.graph.skeleton import Skeleton
from qwright.graph.store import WeightStore
from qwright.graph.walk import all_nodes
from qwright.pipeline.job import Job
from qwright.pipeline.optimizing import require_fixed_shapes, rules_for
from qwright.quantization.blocked.format import Blocked
from qwright.quantization.blocked.widths import choose_widths
from qwright.quantization.half.format import Halves
from qwright.quantization.int8.format import Int8
from qwright.quantization.plan import Plan, make_plan, matches, matches_node, opset_needed
from qwright.quantization.samples import Samples
from qwright.quantization.search.goal import Goal
from qwright.quantization.search.ranking import Format, Raised
from qwright.quantization.search.twin import Twin
from qwright.quantization.settings import Settings
from qwright.quantization.whole.format import Whole
from qwright.quantization.whole.masks import clamp_for_static_ranges, with_padding
from qwright.report import Change, Decline, InputError, NothingToDo, byte_size, counted, progress
from qwright.rewrite.driver import rewrite
from qwright.rewrite.editor import Editor
from qwright.rewrite.rules import select
from qwright.runtime.session import RunError
from qwright.shapes import with_opset

# These bring convolutions and their neighbours together and show what is constant, and tidy up.
_BEFORE = (
    "lift-constant",
    "remove-identity",
    "remove-dead-node",
    "fold-constants",
    "fold-batch-norm",
    "fold-scale-or-shift",
    "fold-pad",
)
_AFTER = (
    "drop-relu-before-quantize",
    "drop-clip-before-quantize",
    "fold-scale-or-shift",
    "merge-equal-initializers",
)
_BEFORE_HALVES = (*_BEFORE, "cast-like-to-cast", "remove-no-op", "remove-unused-initializer")
_AFTER_HALVES = ("merge-casts", "remove-no-op")
_CAST_OPSET = 13  # for a model that has no standard operator yet
_NO_FLOAT32 = "the model computes nothing in float32"
_16_BIT_OPSET = 21
_BFLOAT16_OPSET = 22  # from which nearly every operator takes it
_SIZED_SAMPLES = {"low": 4, "normal": 16, "high": 256}


@dataclass
class Conversion:
    """Edits `job.model`, and collects what the report says about it."""

    job: Job
    settings: Settings
    samples: Samples | None
    verify: bool
    changes: list[Change] = field(default_factory=list)
    tidied: list[Change] = field(default_factory=list)  # by the rules that ran first
    declined: list[Decline] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def narrow_to_fit(self, max_bytes: int) -> None:
        """Take 4 bits in place of 8, if those are too many and the other options allow it."""
        model, settings = self.job.model, self.settings
        try:
            narrow = replace(settings, to="int4")
        except InputError:
            return
        wide_plan, narrow_plan = make_plan(model, settings), make_plan(model, narrow)
        wide = self.job.summary().bytes - wide_plan.weight_bytes + wide_plan.result_bytes()
        if wide > max_bytes and narrow_plan.result_bytes() < wide_plan.result_bytes():
            self.settings = narrow
            self.notes.append(f"int8 would take {byte_size(wide)}, so the plan starts from int4.")

    def plan(self, goal: Goal) -> Format:
        """Bring the model into shape, observe it, and make the default plan."""
        with _calibrating():
            if self.settings.is_whole:
                return self._whole_units()
            return self._integers(goal) if self.settings.integer_format else self._halves()

    def carry_out(self, form: Format, raised: Raised, twin: Twin | None = None) -> None:
        changes, declined = form.carry_out(raised, twin or Twin(self.job.model))
        self.changes += changes
        self.declined += declined
        if isinstance(form, Halves):
            if not (self.changes or raised):
                raise _nothing_to_convert(self.declined, "node", _NO_FLOAT32)
            self._apply(_AFTER_HALVES)
        elif self.settings.half:
            with _calibrating():
                self.carry_out(self._halves(), {})
        elif isinstance(form, Int8) and self.samples is not None:
            self._apply(_AFTER)

    def trial(self, form: Format, raised: Raised) -> Skeleton:
        """The result of a plan. This conversion stays as it is."""
        twin = Twin.copy_of(self.job.model)
        other = Conversion(replace(self.job, model=twin.model), self.settings, self.samples, False)
        other.carry_out(form, raised, twin)
        return Skeleton.of(other.job.model)

    def _integers(self, goal: Goal) -> Format:
        job, settings = self.job, self.settings
        plan = self._first_plan()
        # The new weights are kept as they are made, and then copied into the draft.
        self._prepare(2 * (choose_widths(plan) if settings.blocks else plan).result_bytes())
        if settings.half is None:
            self._warn_of_unused(
                p for p in settings.keep if not any(matches(p, c.layer) for c in plan.choices)
            )
        if (share := plan.share_needing_data()) > 0.5:
            self.warnings.append(
                f"Convolutions hold {share:.0%} of the weights and stay in float: they only run"
                " faster with ranges measured on samples, so --data is the way to quantize them."
            )
        given = plan, job.model, settings, self.samples, job.scratch, self._store()
        return Blocked(*given, widens=goal.max_bytes is None) if settings.blocks else Int8(*given)

    def _whole_units(self) -> Format:
        job, settings, samples = self.job, self.settings, self.samples
        assert samples is not None
        require_fixed_shapes(job.model, settings.target)
        self._prepare(job.summary().bytes)
        self._inline_functions("since each call needs ranges of its own")
        self._raise_opset(_16_BIT_OPSET, "16-bit codes and fused operators")
        progress("Applying the rules")
        self.tidied += rewrite(job.model, rules_for(settings.target), settings.target).changes()
        self._warn_of_unused_in_any_node()
        edit = Editor(job.model, settings.target)
        masks = clamp_for_static_ranges(edit, samples.spread(4).feeds, job.scratch)
        samples = samples.plus(with_padding(job.signature, samples.feeds[0]))
        form = Whole(job.model, settings, samples, masks, job.scratch, self._store())
        if not form.plan.units.results:
            raise _nothing_to_convert(form.plan.declines(), "node", _NO_FLOAT32)
        return form

    def _halves(self) -> Format:
        job, settings = self.job, self.settings
        self._inline_functions("since each call may need other types")
        job.model.opset_imports.setdefault("", _CAST_OPSET)
        if settings.half == ir.DataType.BFLOAT16:
            self._raise_opset(_BFLOAT16_OPSET, "bfloat16")
        self._warn_of_unused_in_any_node()
        if not self.changes:  # the draft, and the copy with which it is verified
            self._prepare(job.summary().bytes // (1 if self.verify else 2))
        self._apply(_BEFORE_HALVES)
        Names(job.model)
        progress("Planning")
        feeds = self.samples.spread(_SIZED_SAMPLES[settings.effort]).feeds if self.samples else []
        return Halves(job.model, settings, job.signature, feeds, job.scratch)

    def _store(self) -> WeightStore:
        return WeightStore(self.job.destination and self.job.scratch)

    def _prepare(self, nbytes: int) -> None:
        """Find a full disk, and data that does not fit, before the work starts."""
        self.job.require_room(nbytes, verify=self.verify)
        if self.verify:
            self.job.reference(optimized=True)

    def _first_plan(self) -> Plan:
        progress("Planning")
        settings = self.settings
        plan, is_stale = make_plan(self.job.model, settings), False
        if plan.converted():
            is_stale = self._raise_opset(opset_needed(plan, settings), "the integer operators")
        if settings.has_data and not settings.blocks:
            self._apply(_BEFORE)
            is_stale = True
        if is_stale:
            plan = make_plan(self.job.model, settings)
        if not plan.converted():
            raise _nothing_to_convert(
                plan.declines(),
                "layer",
                "no MatMul, Gemm or Gather has a constant float weight. If the model is quantized"
                " already, `qwright optimize` may still speed it up",
            )
        return plan

    def _raise_opset(self, needed: int, purpose: str) -> bool:
        if (opset := opset_of(self.job.model)) < needed:
            self.notes.append(f"The opset was raised from {opset} to {needed} for {purpose}.")
            self.job.model = with_opset(self.job.model, needed)
        return opset < needed

    def _apply(self, rules: Sequence[str]) -> None:
        chosen = [rule for rule in select() if rule.name in rules]
        rewrite(self.job.model, chosen, self.settings.target)

    def _inline_functions(self, why: str) -> None:
        if self.job.model.functions:
            self.job.model = InlinePass()(self.job.model).model
            self.notes.append(f"Local functions were inlined, {why}.")

    def _warn_of_unused_in_any_node(self) -> None:
        self._warn_of_unused(
            pattern
            for pattern in self.settings.keep
            if not any(matches_node(pattern, node) for node in all_nodes(self.job.model))
        )

    def _warn_of_unused(self, patterns: Iterable[re.Pattern[str]]) -> None:
        self.warnings += (f"--keep '{pattern.pattern}' matches no layer." for pattern in patterns)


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
