"""`Report` and its parts. The terminal, JSON and HTML are views of these records."""

import dataclasses
import enum
import json
import math
from dataclasses import dataclass, field
from typing import Any

from qwright.report.layers import LayerReport

FORMAT_VERSION = 1


class Fidelity(enum.StrEnum):
    """What a change promises about the model's outputs, from the strongest promise down."""

    EXACT = "exact"
    ROUNDING = "rounding"
    LOSSY = "lossy"


class Status(enum.StrEnum):
    """How far verification got."""

    VERIFIED = "verified"  # every output kept the promise of an exact or rounding change
    MEASURED = "measured"  # the error of every output was measured
    PARTIAL = "partial"  # some outputs could not be judged
    UNCHECKED = "unchecked"  # no output was judged
    FAILED = "failed"


@dataclass
class ModelSummary:
    path: str | None
    bytes: int
    nodes: int
    operators: dict[str, int]
    latency_ms: float | None = None
    prompt_tokens_per_second: float | None = None
    decoding_tokens_per_second: float | None = None
    min_onnxruntime: str | None = None  # such as "1.22"; None if it is not known
    latency_interval_ms: list[float] | None = None  # at 95%, like the next two
    prompt_interval: list[float] | None = None  # in tokens a second
    decoding_interval: list[float] | None = None

    def untimed(self) -> "ModelSummary":
        sizes = self.path, self.bytes, self.nodes, self.operators
        return ModelSummary(*sizes, min_onnxruntime=self.min_onnxruntime)


@dataclass
class Timing:
    """On what both models were timed, and the second's time over the first's."""

    threads: int
    inputs: str  # "data" or "generated"
    sizes: dict[str, int]  # of the inputs' symbolic dims
    shapes: dict[str, list[int]]  # by input
    runs: int  # of each model
    in_turns: bool  # or else one model after the other
    ratio: float
    ratio_interval: list[float] | None  # at 95%. One run has none.
    decoding_ratio: float | None = None  # of a language model's steps; `ratio` is of its prompt
    decoding_ratio_interval: list[float] | None = None
    tokens: int | None = None  # only where some are padding
    real_tokens: int | None = None


@dataclass
class Change:
    """How often one rule fired."""

    rule: str
    fidelity: Fidelity
    count: int


@dataclass
class Decline:
    """The nodes that one rule left alone for one reason."""

    rule: str
    reason: str
    nodes: list[str]


@dataclass
class FloatWeight:
    """A weight that `quantize` did not make narrower."""

    name: str
    bytes: int
    reason: str


@dataclass
class OutputError:
    """How far one output is from the original's, over all samples."""

    name: str
    identical: bool
    sqnr_db: float
    cosine: float
    max_abs_error: float
    new_non_finite: int = 0
    mismatch: str | None = None  # a difference that is not a matter of degree, such as the shape
    sqnr_interval_db: list[float] | None = None  # at 95%
    agreement: float | None = None  # the share of labels that are equal, or of rows that match
    compared: str | None = None  # what the SQNR is of, if not of all values as they lie


@dataclass
class Example:
    """What both models generate from one sample."""

    prompt: str | None  # if it is text
    original: str
    result: str


@dataclass
class TaskResult:
    """How far the result agrees with the original, in terms of what the model is for."""

    name: str
    found_from: str  # what the guess rests on
    agreement: float | None = None  # from 0 to 1. There is none without data, or for `tensor`.
    interval: list[float] | None = None  # at 95%
    samples: int = 0
    summary: str | None = None  # the agreement in words
    loss: float | None = None  # which plans lower
    loss_interval: list[float] | None = None
    identical_outputs: float | None = (
        None  # the share of greedy outputs, for a folder that generates
    )
    examples: list[Example] = field(default_factory=list)


@dataclass
class PredictionError:
    """How far a language model's predictions are from the original's, over all samples."""

    output: str  # the name of the logits
    positions: int
    kl_divergence: float  # the mean, in nats
    top1_agreement: float  # the share of positions with the same likeliest token
    perplexity_before: float | None = None
    perplexity_after: float | None = None


@dataclass
class BackendRun:
    """How a target's own back end took a model."""

    name: str
    description: str  # which says whether it was simulated
    nodes: int  # that it took
    fallback: dict[str, int]  # the nodes left to the CPU, counted by operator


@dataclass
class Verification:
    status: Status
    promise: Fidelity | None = None
    inputs: str | None = None  # "data" or "generated"
    samples: int = 0
    outputs: list[OutputError] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # what was not judged, and why
    failure: str | None = None
    broken_by: str | None = None  # the first rule that broke its promise
    language: PredictionError | None = None
    backend: BackendRun | None = None  # where the figures come from, if not from the CPU
    on_cpu: "Verification | None" = None  # the check that came before the back end's
    task: TaskResult | None = None  # after a lossy change, and in `compare`
    on_own_text: bool = False  # the generated inputs are text that the original wrote


@dataclass
class InterfaceChange:
    """An input or output with a new type. Its real value is `(value - zero_point) * scale`."""

    name: str
    role: str  # "input" or "output"
    type: str
    scale: float | list[float]
    zero_point: int | list[int]
    axis: int | None
    previous_type: str | None = None  # after a plain cast, whose scale is 1 and zero point 0


@dataclass
class TensorInfo:
    name: str
    type: str
    shape: list[int | str | None] | None  # None where even the rank is unknown


@dataclass
class Finding:
    text: str
    nodes: list[str]


@dataclass
class ShapeReport:
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    tensors: list[TensorInfo]  # every node's outputs
    resolved: int  # how many of them are known in terms of the inputs' symbols
    assumptions: list[Finding]
    lost: list[Finding]  # the first nodes at which knowledge was lost, and why


@dataclass
class Problem:
    """The nodes of one operator that a target dislikes for one reason."""

    effect: str  # "falls-back", "fails", "wrong", "risky" or "slow"
    operator: str
    reason: str
    mend: str | None  # a command
    nodes: list[str]
    everywhere: bool = False  # the fault is the model's own, on any target


@dataclass
class CheckReport:
    """What a model holds, and what a target will make of it."""

    verdict: str  # "whole", "split", "wrong" or "fails"
    checked_against: str
    bytes_by_type: dict[str, int]
    multiply_adds: int
    quantized_share: float  # of those, with integers on both sides
    weight_only_share: float
    nodes: int  # once the runtime has folded constants
    partitions: list[int]  # how many nodes each takes to the target
    fallbacks: list[Problem]
    findings: list[Problem]


@dataclass
class Trial:
    """One plan that the search built and measured."""

    raised: int  # how many layers or tensors have a finer scheme than in the default plan
    bytes: int
    time_share: float  # of the float layers' time, by the target's table
    sqnr_db: float  # of the worst output, as the goal judges it: with the margin for new data
    metric: float | None = None
    latency_ms: float | None = None
    meets_goal: bool = False
    chosen: bool = False
    agreement: float | None = None  # the task's, on the calibration samples
    loss: float | None = None
    name: str | None = None  # of a plan that is always a candidate


@dataclass
class SearchReport:
    """The goal of `quantize`, and the plans that were tried for it, in that order."""

    min_sqnr: float | None
    min_metric: float | None
    max_bytes: int | None
    prefer: str
    samples: int  # on which the trials were measured
    trials: list[Trial]
    min_agreement: float | None = None
    repairs: str | None = None  # how the default plan fell under its floor, if no goal was given


@dataclass
class StepRecord:
    """One step of a recipe."""

    command: str
    cached: bool = False
    skipped: bool = False  # it was optional, and found nothing to do


@dataclass
class Report:
    """What one command did, declined and measured."""

    command: str
    target: str | None
    before: ModelSummary
    after: ModelSummary
    verification: Verification
    changes: list[Change] = field(default_factory=list)
    declined: list[Decline] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    interface: list[InterfaceChange] = field(default_factory=list)
    shapes: ShapeReport | None = None
    steps: list[StepRecord] = field(default_factory=list)
    check: CheckReport | None = None
    precompiled: BackendRun | None = None
    search: SearchReport | None = None
    layers: LayerReport | None = None
    weights_left_float: list[FloatWeight] = field(default_factory=list)
    parts: "list[Report]" = field(default_factory=list)  # one for each graph of a folder
    timing: Timing | None = None

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON's types, with `None` in place of a number that is not finite."""
        fields = dataclasses.asdict(self, dict_factory=lambda f: {k: _plain(v) for k, v in f})
        return {"version": FORMAT_VERSION, **fields}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One page that needs no other file."""
        from qwright.report.page import render

        return render(self)


def _plain(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, enum.Enum) else value
