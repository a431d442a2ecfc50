"""`quantize`: plan, emit, and measure the error."""

import math
import re
from collections.abc import Iterable, Mapping

from qwright.graph.load import ModelLike
from qwright.graph.opset import convert_opset, opset_of
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import OutputLike, names, start
from qwright.pipeline.result import Result
from qwright.quantization.emit import OPSET_NEEDED, emit
from qwright.quantization.plan import Plan, make_plan, matches
from qwright.report import Fidelity, InputError, counted, progress, unknown_name
from qwright.rewrite.editor import Editor
from qwright.runtime.data import DataLike
from qwright.targets import target_named

FORMATS = ("int8",)


def quantize(
    model: ModelLike,
    output: OutputLike = None,
    *,
    target: str = "cpu",
    to: str = "int8",
    min_sqnr: float | None = None,
    keep: str | Iterable[str] = (),
    dim: Mapping[str, int] | None = None,
    data: DataLike | None = None,
    verify: bool = True,
) -> Result:
    """Store weights as int8 and multiply in integers, where the target runs that faster.

    Raises `InputError` for bad input or when there is nothing to convert, and `VerificationError`
    if the result fails its check.
    """
    chosen, patterns = target_named(target), [_pattern(text) for text in names(keep)]
    if to not in FORMATS:
        raise unknown_name("format", to, FORMATS)
    if min_sqnr is not None and not (verify and math.isfinite(min_sqnr)):
        raise InputError("--min-sqnr takes a finite number of dB, and needs verification on.")
    with start(model, output, data, dim) as job:
        progress("Planning")
        plan, notes = make_plan(job.model, chosen, patterns), []
        if not plan.converted():
            raise _nothing_to_convert(plan)
        if verify:
            job.reference(optimized=True, inputs_for=job.model)
        needed = max(OPSET_NEEDED[choice.scheme] for choice in plan.converted())
        if (opset := opset_of(job.model)) < needed:
            notes.append(
                f"The opset was raised from {opset} to {needed} for the integer operators."
            )
            job.model = convert_opset(job.model, needed)
            plan = make_plan(job.model, chosen, patterns)
        warnings = _warnings(plan, patterns)
        declined = plan.declines()
        progress(f"Quantizing {counted(len(plan.converted()), 'layer')}")
        emit(plan, Editor(job.model, chosen))
        draft = job.draft(Skeleton.of(job.model))
        verdict = job.verify(draft, Fidelity.LOSSY, min_sqnr) if verify else None
        report = job.report("quantize", target, draft, verdict)
        report.changes, report.declined = plan.changes(), declined
        report.warnings += warnings
        report.notes += notes
        way_out = "Leave sensitive layers in float with --keep, or set another bar with --min-sqnr."
        return job.deliver(draft, report, way_out)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise InputError(
            f"--keep '{text}' is not a regular expression: {error}. Escape special characters."
        ) from error


def _nothing_to_convert(plan: Plan) -> InputError:
    if not plan.choices:
        return InputError(
            "There is nothing to quantize: no MatMul, Gemm or Gather has a constant float weight."
            " If the model is quantized already, `qwright optimize` may still speed it up."
        )
    main = plan.declines()[0]
    return InputError(
        f"There is nothing to quantize. In {counted(len(main.nodes), 'layer')}, such as"
        f" '{main.nodes[0]}', {main.reason}."
    )


def _warnings(plan: Plan, keep: list[re.Pattern[str]]) -> list[str]:
    warnings = [
        f"--keep '{pattern.pattern}' matches no layer."
        for pattern in keep
        if not any(matches(pattern, choice.layer) for choice in plan.choices)
    ]
    if (share := plan.share_needing_data()) > 0.5:
        warnings.append(
            f"Convolutions hold {share:.0%} of the weights and stay in float: they only run faster"
            " with ranges measured on samples, so --data is the way to quantize them."
        )
    return warnings
