"""ONNX's own test models through every command. The benchmark counts what the tests assert."""

import contextlib
import enum
import re
from dataclasses import dataclass
from unittest import mock

import onnx

import qwright
from qwright.report import NothingToDo
from qwright.runtime.session import RunError, Session
from tests import support

OLDER, NEWER = 13, 23


class Outcome(enum.StrEnum):
    DONE = "done"
    NOTHING_TO_DO = "nothing to do"
    NO_CONVERSION = "no such conversion"
    BAD_DATA = "useless data"  # a model's own sample, or what it gives, is zeros or NaN
    RIGHT_REFUSAL = "refused, as by the runtime"
    FALSE_REFUSAL = "false refusal"
    FALSE_PASS = "false pass"
    CRASH = "crash"


FAULTS = (Outcome.FALSE_REFUSAL, Outcome.FALSE_PASS, Outcome.CRASH)


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    feed: dict
    loads: bool
    runs: bool

    @staticmethod
    def of(case, first_constant=None):
        """The case's model. Its tensor inputs from `first_constant` on become initializers."""
        model, feed = onnx.ModelProto(), {}
        model.CopyFrom(case.model)
        pairs = zip(list(model.graph.input), case.data_sets[0][0], strict=False)
        for index, (value, given) in enumerate(pairs):
            if not value.type.HasField("tensor_type"):
                feed[value.name] = given
            elif first_constant is None or index < first_constant:
                feed[value.name] = support.as_array(given)
            else:
                tensor = onnx.numpy_helper.from_array(support.as_array(given), value.name)
                model.graph.initializer.append(tensor)
                model.graph.input.remove(value)
                model.ir_version = max(model.ir_version, 4)
        loads = runs = False
        with contextlib.suppress(RunError):
            session = Session(model.SerializeToString(), optimized=True, threads=1)
            loads = True
            session.run(feed)
            runs = True
        return Subject(model, feed, loads, runs)


def _check(subject):
    report = qwright.check(subject.model)
    if report.verification.failure:
        raise qwright.VerificationError(report.verification.failure, report)


def _compare(subject):
    report = qwright.compare(subject.model, subject.model)
    if report.verification.failure:
        raise qwright.VerificationError(report.verification.failure, report)


def _calibrated(subject):
    qwright.quantize(subject.model, data=[subject.feed] * 2, cache=False)


AS_IT_IS, WITH_WEIGHTS, ALL_CONSTANT = None, 1, 0
COMMANDS = {
    "optimize": (AS_IT_IS, lambda s: qwright.optimize(s.model)),
    "optimize, weights": (WITH_WEIGHTS, lambda s: qwright.optimize(s.model, target="cpu")),
    "optimize, constants": (ALL_CONSTANT, lambda s: qwright.optimize(s.model)),
    f"optimize --opset {OLDER}": (AS_IT_IS, lambda s: qwright.optimize(s.model, opset=OLDER)),
    f"optimize --opset {NEWER}": (AS_IT_IS, lambda s: qwright.optimize(s.model, opset=NEWER)),
    "quantize": (WITH_WEIGHTS, lambda s: qwright.quantize(s.model)),
    "quantize --data": (WITH_WEIGHTS, _calibrated),
    "quantize --to int4": (WITH_WEIGHTS, lambda s: qwright.quantize(s.model, to="int4")),
    "quantize --to fp16": (WITH_WEIGHTS, lambda s: qwright.quantize(s.model, to="fp16")),
    "quantize --to bf16": (
        WITH_WEIGHTS,
        lambda s: qwright.quantize(s.model, to="bf16", target="onnx"),
    ),
    "shapes": (AS_IT_IS, lambda s: qwright.infer_shapes(s.model)),
    "check": (AS_IT_IS, _check),
    "cast-io": (AS_IT_IS, lambda s: qwright.cast_io(s.model, source="float32", to="float64")),
    "compare": (AS_IT_IS, _compare),
}


def outcomes(case, commands=COMMANDS):
    """Yield each command's name, its outcome and its message."""
    subjects = {form: Subject.of(case, form) for form in {COMMANDS[name][0] for name in commands}}
    # Timing would take seconds for each model, and decides nothing.
    with (
        mock.patch("qwright.pipeline.timing.time_both"),
        mock.patch("qwright.pipeline.comparing.time_both"),
    ):
        for name in commands:
            form, command = COMMANDS[name]
            yield name, *_outcome(name, command, subjects[form])


def _outcome(name, command, subject):
    try:
        command(subject)
    except NothingToDo as error:
        return Outcome.NOTHING_TO_DO, str(error)
    except qwright.QwrightError as error:
        if re.search("--opset|bf16", name) and str(error).startswith("Cannot convert"):
            return Outcome.NO_CONVERSION, str(error)
        if re.match("In the data, |On 2 samples of the data, the original's", str(error)):
            return Outcome.BAD_DATA, str(error)
        return Outcome.FALSE_REFUSAL if subject.runs else Outcome.RIGHT_REFUSAL, str(error)
    except Exception as error:
        return Outcome.CRASH, repr(error)
    if name == "check" and not subject.loads:
        return Outcome.FALSE_PASS, "ONNX Runtime cannot load it"
    return Outcome.DONE, ""
