"""What the terminal and the page both say about a report."""

import math
import re
import shlex
from collections.abc import Sequence
from typing import Literal, NamedTuple

from qwright.report.problems import GRAVE, fallen
from qwright.report.records import (
    BackendRun,
    CheckReport,
    Fidelity,
    OutputError,
    PredictionError,
    Report,
    SearchReport,
    ShapeReport,
    Status,
    TaskResult,
    TensorInfo,
    Timing,
    Verification,
)
from qwright.report.wording import counted, listed

Tone = Literal["good", "plain", "doubtful", "bad"]


class Conclusion(NamedTuple):
    text: str
    tone: Tone


def printable(text: str) -> str:
    """Spell out control and bidirectional characters, and halves of surrogate pairs."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def keep_option(pattern: str) -> str:
    """For a shell. What cannot be shown becomes the regular expression's own escape for it."""
    unescaped = re.sub(
        r"\\(.)", lambda m: m[0] if m[1].isprintable() else m[1], pattern, flags=re.DOTALL
    )
    return f"--keep {shlex.quote(printable(unescaped))}"


def of_verification(record: Verification, *, is_cast: bool) -> Conclusion:
    samples = counted(record.samples, "sample")
    basis = f"on {samples} of {'your data' if record.inputs == 'data' else 'generated inputs'}"
    if record.on_own_text:
        basis = f"on {samples} of text that the original wrote"
    if record.status is Status.FAILED:
        return Conclusion("The result failed its check.", "bad")
    if record.status is Status.UNCHECKED:
        return Conclusion("No output was checked.", "doubtful")
    if record.status is Status.PARTIAL:
        outputs = counted(len(record.outputs), "output")
        return Conclusion(f"Only part was checked: {outputs}, {basis}.", "doubtful")
    if record.status is Status.VERIFIED:
        kept = "the same bits" if record.promise is Fidelity.EXACT else "equal up to float rounding"
        converted = " in the original's types" * is_cast
        return Conclusion(f"Verified: {kept}{converted}, {basis}.", "good")
    same = " The outputs are identical." * all(error.identical for error in record.outputs)
    if record.inputs != "data" and not (same or record.on_own_text):
        return Conclusion(f"Measured {basis}, which are no evidence for real ones.", "plain")
    return Conclusion(f"Measured {basis}.{same}", "plain")


def advice(record: Verification) -> str | None:
    is_guess = record.status is Status.MEASURED and record.inputs != "data"
    differs = not all(error.identical for error in record.outputs)
    return "Give --data for figures on real inputs." if is_guess and differs else None


def of_runtime(report: Report) -> str | None:
    """Name the oldest ONNX Runtime for the result, and that for the original if it differs."""
    before, after = report.before.min_onnxruntime, report.after.min_onnxruntime
    if after is None:
        return None
    subject, other = ("B", "A") if report.command == "compare" else ("The result", "the original")
    earlier = f" ({other}: {before})" if before not in (None, after) else ""
    return f"{subject} runs on ONNX Runtime {after} and later{earlier}, by a table for x86-64 CPUs."


def of_timing(timing: Timing) -> str:
    """Say at which sizes and on what the models were timed."""
    sizes = [f"{name}={size}" for name, size in timing.sizes.items()]
    shapes = [f"{name} {shape}" for name, shape in timing.shapes.items()]
    where = f" at {listed(sizes, 6) or listed(shapes, 2)}" if shapes else ""
    padding = f" ({timing.real_tokens:,} of {timing.tokens:,} tokens real)" if timing.tokens else ""
    basis = "your data" if timing.inputs == "data" else "generated inputs"
    return f"Timed{where}{padding} on {basis}, {counted(timing.runs, 'run')} each."


def span(interval: Sequence[float] | None, style: str) -> str:
    return " to ".join(format(bound, style) for bound in interval or ())


def of_task(task: TaskResult) -> str:
    return f"Task: {task.name}, since {task.found_from}."


def of_search(search: SearchReport) -> str:
    default, chosen = search.trials[0], next(trial for trial in search.trials if trial.chosen)
    tried = f"{counted(len(search.trials), 'plan')} tried"
    if search.repairs is not None:
        taken = chosen.name or f"a higher precision for {counted(chosen.raised, 'layer')}"
        outcome = "none is better" if chosen is default else f"chose {taken}"
        return f"{tried}, since in the default plan {search.repairs}; {outcome}"
    span = f"from {default.sqnr_db:.1f} dB to {chosen.sqnr_db:.1f} dB"
    if search.min_agreement is not None and (chosen.agreement or 0) > (default.agreement or 1):
        span = f"from {default.agreement:.1%} to {chosen.agreement:.1%} agreement"
    return f"{tried}, {span} on {counted(search.samples, 'sample')}"


def sqnr_interval(error: OutputError) -> str:
    return "{:.1f} to {:.1f}".format(*error.sqnr_interval_db) if error.sqnr_interval_db else ""


def of_comparison(error: OutputError) -> str | None:
    """Say what an output's figures are of, unless that is all its values as they lie."""
    if error.compared is None or error.identical:
        return None
    agreement = "" if error.agreement is None else f"; {error.agreement:.1%} agree"
    return f"{error.compared}{agreement}"


def of_check(found: CheckReport, target: str) -> Conclusion:
    basis = f"by the table for {found.checked_against}"
    if found.verdict in GRAVE:
        outcome = "not run" if found.verdict == "fails" else "be wrong"
        return Conclusion(f"It would {outcome} on {target}, {basis}.", "bad")
    if found.fallbacks:
        places = f"{counted(len(found.partitions), 'partition')} on {target}"
        left = counted(fallen(found), "node")
        return Conclusion(f"{places} and {left} on the CPU, {basis}.", "plain")
    return Conclusion(f"It runs whole on {target}, {basis}.", "good")


def of_shapes(found: ShapeReport) -> Conclusion:
    total = len(found.tensors)
    share = math.floor(1000 * found.resolved / total) / 10 if total else 100
    return Conclusion(
        f"{found.resolved:,} of {counted(total, 'tensor')} ({share:g}%) resolved in terms of the"
        " inputs' symbols.",
        "plain",
    )


def placement(run: BackendRun) -> str:
    left = sum(run.fallback.values())
    return f"{run.description}: {counted(run.nodes, 'node')} there, {left:,} on the CPU"


def on_cpu(record: Verification, *, is_cast: bool) -> str:
    if record.status is not Status.MEASURED or not record.outputs:
        return f"On the CPU: {of_verification(record, is_cast=is_cast).text}"
    worst = min(error.sqnr_db for error in record.outputs)
    return f"On the CPU: the lowest SQNR is {worst:.1f} dB, on {counted(record.samples, 'sample')}."


def predictions(error: PredictionError, task: TaskResult | None = None) -> str:
    bounds = task and task.loss_interval
    interval = " ({:.3g} to {:.3g})".format(*bounds) if bounds else ""
    return (
        f"KL divergence {error.kl_divergence:.3g} nats{interval}, top-1 agreement"
        f" {error.top1_agreement:.1%}, over {counted(error.positions, 'token')}"
    )


def type_and_shape(tensor: TensorInfo) -> str:
    sizes = ["..."] if tensor.shape is None else tensor.shape
    return f"{tensor.type}[{', '.join('?' if size is None else str(size) for size in sizes)}]"


def is_sound(error: OutputError) -> bool:
    """Whether the output's error is a matter of degree."""
    return not (error.mismatch or error.new_non_finite or math.isnan(error.sqnr_db))


def worst_first(outputs: list[OutputError], logits: str | None = None) -> list[OutputError]:
    """A language model's logits lead."""
    return sorted(
        outputs, key=lambda e: (e.name != logits, is_sound(e), e.sqnr_db if is_sound(e) else 0)
    )
