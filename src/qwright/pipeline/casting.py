"""`cast_io`: change the type of a model's inputs and outputs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from qwright.graph.boundary import retyped_boundaries
from qwright.graph.dtypes import TypeLike, dtype_named, limits, name_of, spans
from qwright.graph.load import ModelLike
from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.graph.weights import BIG
from qwright.pipeline.arguments import data_options, pattern
from qwright.pipeline.job import Job, OutputLike, start
from qwright.pipeline.result import Result
from qwright.pipeline.timing import time_result
from qwright.report import (
    Change,
    Decline,
    Fidelity,
    InputError,
    InterfaceChange,
    NothingToDo,
    Status,
    listed,
    progress,
)
from qwright.rewrite.interface import Retyped, interface_of, obstacle, retype
from qwright.runtime.data import DataLike
from qwright.runtime.emulation import rounding_twin, uses_float16
from qwright.runtime.session import RunError, Session
from qwright.shapes.facts import type_name
from qwright.verification.misfits import judge_fit
from qwright.verification.verify import Verdict

_COMMAND = "cast-io"
_TRUE_HALVES_NOTE = (
    "On a CPU, ONNX Runtime skips other roundings to float16 in the result than in the original."
    " So both were compared with every float16 tensor rounded, as a GPU has it."
)
_CONTAINERS: dict[type, str] = {ir.SequenceType: "sequence of ", ir.OptionalType: "optional "}


@dataclass(frozen=True)
class Request:
    old: ir.DataType
    new: ir.DataType
    pattern: re.Pattern[str]

    @staticmethod
    def of(source: TypeLike, to: TypeLike, match: str | None) -> "Request":
        """Checks the options, without a model."""
        old, new = dtype_named(source), dtype_named(to)
        if old is new:
            raise InputError(f"--from and --to are both {name_of(old)}. Give two different types.")
        return Request(old, new, pattern("--match", match or ""))

    def names(self, value: ir.Value) -> bool:
        return self.pattern.search(str(value.name)) is not None


def cast_io(
    model: ModelLike,
    output: OutputLike = None,
    *,
    source: TypeLike = "float16",
    to: TypeLike = "float32",
    match: str | None = None,
    data: DataLike | None = None,
    tokenizer: str | None = None,
    preprocessor: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    verify: bool = True,
    text_field: str | Iterable[str] = (),
    state: Mapping[str, str] | None = None,
) -> Result:
    """Give the type `to` to the inputs and outputs of type `source` whose name `match` finds.

    `data` is for the original's inputs. Raises `InputError` for bad input or if nothing matches,
    and `VerificationError` if the result fails its check.
    """
    request = Request.of(source, to, match)
    options = data_options(tokenizer, preprocessor, mean, std, text_field, state)
    with start(model, output, data, options=options) as job:
        job.data = job.in_steps(job.data)
        progress("Casting the inputs and outputs")
        chosen, left = _choose(job.model, request)
        big_defaults = [str(value.name) for value in chosen if _has_big_default(value)]
        done = retype(job.model, chosen, request.old, request.new)
        draft = job.draft(Skeleton.of(job.model), retyped_boundaries(job.load(), job.model))
        verdict = _verify(job, draft, done, request) if verify else None
        report = job.report(_COMMAND, None, draft, verdict)
        time_result(job, report, draft)
        report.changes, report.declined = _changes(done), left + _stacked(done, request)
        report.interface = [
            InterfaceChange(
                e.name, e.role, name_of(request.new), 1.0, 0, None, name_of(request.old)
            )
            for e in done
        ]
        report.warnings[:0] = _warnings(done, big_defaults, request)
        report.notes[:0] = _notes(done, request)
        way_out = "Leave some out with --match, choose another --to, or use --no-verify."
        return job.deliver(draft, report, way_out)


def _choose(model: ir.Model, request: Request) -> tuple[list[ir.Value], list[Decline]]:
    """The inputs and outputs to change, and those that match and cannot."""
    candidates = interface_of(model)
    chosen, left = [], defaultdict(list)
    for value in candidates:
        if value.dtype is request.old and request.names(value):
            if reason := obstacle(value, request.new):
                left[reason].append(str(value.name))
            else:
                chosen.append(value)
    declined = [Decline(_COMMAND, reason, names) for reason, names in left.items()]
    if chosen:
        return chosen, declined
    if declined:
        raise NothingToDo(
            f"There is nothing to cast. '{declined[0].nodes[0]}' matches, but {declined[0].reason}."
            " Choose other types, or export the model with plain tensors."
        )
    found = f" and a name that '{request.pattern.pattern}' finds" * bool(request.pattern.pattern)
    raise NothingToDo(
        f"Nothing matches: no input or output has the type {name_of(request.old)}{found}."
        f" Set --from and --match to choose among {_by_type(candidates)}."
    )


def _by_type(values: Iterable[ir.Value]) -> str:
    """Shortest first, so that a cache's many names hide no other."""
    groups = defaultdict(list)
    for value in sorted(values, key=lambda value: len(str(value.name))):
        kind = _CONTAINERS.get(type(value.type), "") + type_name(value.dtype)
        groups[kind].append(f"'{value.name}'")
    return "; ".join(f"{kind}: {listed(names)}" for kind, names in groups.items())


def _has_big_default(value: ir.Value) -> bool:
    default = value.const_value
    return value.is_graph_input() and default is not None and default.nbytes >= BIG


def _verify(job: Job, draft: Draft, done: list[Retyped], request: Request) -> Verdict:
    promise = max((edge.fidelity for edge in done), key=list(Fidelity).index)
    verdict = job.verify(draft, promise)
    differs = not all(error.identical for error in verdict.record.outputs)
    if promise is not Fidelity.LOSSY and differs and uses_float16(job.source.skeleton):
        return _verify_in_true_halves(job, draft, promise) or verdict
    if promise is Fidelity.LOSSY and (reference := job.reference(optimized=True)).feeds:
        lossy = [edge for edge in done if edge.fidelity is Fidelity.LOSSY]
        inputs, outputs = ([e.name for e in lossy if e.is_input is side] for side in (True, False))
        judge_fit(verdict, reference, inputs, outputs, request.new)
    return verdict


def _verify_in_true_halves(job: Job, draft: Draft, promise: Fidelity) -> Verdict | None:
    """ONNX Runtime skips roundings to float16 next to a Cast, so a new Cast can move one.

    Twins that round every tensor show what the graphs say. None if they cannot settle it.
    """
    try:
        Session(draft.written(), optimized=True)
    except RunError:
        return None
    twin = replace(job, model=rounding_twin(job.source.skeleton).model()).from_here()
    verdict = twin.verify(twin.draft(rounding_twin(draft.skeleton), draft.boundaries), promise)
    verdict.notes.append(_TRUE_HALVES_NOTE)
    return None if verdict.record.status is Status.UNCHECKED else verdict


def _changes(done: list[Retyped]) -> list[Change]:
    counts = Counter((f"cast-{edge.role}", edge.fidelity) for edge in done)
    for edge in done:
        fidelity = Fidelity.ROUNDING if edge.is_more_exact else Fidelity.EXACT
        counts["cancel-cast", fidelity] += edge.cancelled
    return [Change(*change, count) for change, count in counts.items() if count]


def _stacked(done: list[Retyped], request: Request) -> list[Decline]:
    names = [edge.name for edge in done if edge.stacked]
    reason = f"skipping {name_of(request.old)} could change the values"
    return [Decline("cancel-cast", reason, names)] if names else []


def _warnings(done: list[Retyped], big_defaults: list[str], request: Request) -> Iterator[str]:
    if lossy := [edge.name for edge in done if edge.fidelity is Fidelity.LOSSY]:
        yield f"Values of {_quoted(lossy)} may not fit: {_shortfall(request.new, request.old)}."
    if big_defaults:
        yield (
            f"The default values of {_quoted(big_defaults)} are now stored as"
            f" {name_of(request.new)}. If these are weights, leave them out with --match."
        )


def _notes(done: list[Retyped], request: Request) -> Iterator[str]:
    old, new = request.old, request.new
    if sharper := [edge.name for edge in done if edge.is_more_exact]:
        yield (
            f"The result is more exact than the original: a Cast at {_quoted(sharper)} no longer"
            f" rounds to {name_of(old)}."
        )
    if narrowed := [edge.name for edge in done if edge.is_cast_inside]:
        yield f"The model casts {_quoted(narrowed)} back, and {_shortfall(old, new)}."


def _shortfall(narrow: ir.DataType, wide: ir.DataType) -> str:
    """What `narrow` lacks, to hold every value of `wide`."""
    if spans(narrow, wide):
        lack = "less precision" if narrow.is_floating_point() else "no fractions"
        return f"{name_of(narrow)} has {lack}"
    low, high = (f"{x:g}" if isinstance(x, float) else str(x) for x in limits(narrow))
    kind = "rounded values" if narrow.is_floating_point() else "whole numbers"
    return f"{name_of(narrow)} holds only {kind} from {low} to {high}"


def _quoted(names: Iterable[str]) -> str:
    return listed((f"'{name}'" for name in dict.fromkeys(names)), limit=3)
