"""Hold qwright to each class's promise on one random graph, without its own verification."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx

import qwright
from qwright.rewrite.rules import all_rules
from tests import support
from tests.fuzz.generator import generate
from tests.shapes import oracle

ROUNDING_RULES = [rule.name for rule in all_rules() if rule.fidelity == "rounding"]
LOSSY_RULES = [rule.name for rule in all_rules() if rule.fidelity == "lossy"]
FLOAT32_DB, FLOAT16_DB = 80, 40
GENERATOR = "generator"


@dataclass(frozen=True)
class Violation:
    seed: int
    check: str  # GENERATOR where the graph itself is at fault
    cause: str

    def __str__(self):
        return f"seed {self.seed}, {self.check}: {self.cause}"


@dataclass
class Findings:
    violations: list[Violation] = field(default_factory=list)
    firings: Counter = field(default_factory=Counter)

    @contextmanager
    def recording(self, seed, check):
        try:
            yield
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            self.violations.append(Violation(seed, check, cause[:400]))


def check_seed(seed):
    findings = Findings()
    with findings.recording(seed, GENERATOR):
        case = generate(seed)
        onnx.checker.check_model(case.model, full_check=True)
        expected = [support.run(case.model, feed) for feed in case.feeds]
        for outputs in expected:
            assert all(np.isfinite(array).all() for array in outputs.values()), "not finite"
    if findings.violations:
        return findings

    with findings.recording(seed, "shapes"):
        _check_shapes(case)
    fired = Counter()
    if case.request is None:
        with findings.recording(seed, "default rules"):
            _check_rules(case, expected, fired)
    # Where no rounding rule fired, the default rules have already been held to the same bits.
    if case.request or not fired.keys().isdisjoint(ROUNDING_RULES):
        with findings.recording(seed, case.request or "exact rules"):
            allow = [case.request] if case.request else []
            _check_rules(case, expected, fired, allow=allow, skip=ROUNDING_RULES)
    findings.firings = fired
    return findings


def _check_shapes(case):
    inferred = {t.name: t for t in qwright.infer_shapes(case.model).report.shapes.tensors}
    tapped = oracle.with_all_outputs(case.model)
    for value in list(tapped.graph.output):
        if inferred[value.name].type in ("int4", "uint4"):  # the runtime cannot hand these over
            tapped.graph.output.remove(value)
    for feed in case.feeds:
        sizes = oracle.input_sizes(case.model, feed)
        for name, array in support.run(tapped, feed).items():
            contradiction = oracle.contradiction(inferred[name], array, sizes)
            assert contradiction is None, contradiction


def _check_rules(case, expected, firings, **options):
    options |= {"target": case.target, "verify": False}
    if case.target == "qnn":  # which would take lossy rules unasked, and another opset
        options["skip"] = [*options.get("skip", ()), *LOSSY_RULES]
        options["opset"] = case.model.opset_import[0].version
    result = qwright.optimize(case.model, **options)
    model, fired = support.as_proto(result), support.fired(result)
    firings |= Counter(fired)
    rounds, codes = not fired.keys().isdisjoint(ROUNDING_RULES), result.report.interface
    try:
        onnx.checker.check_model(model, full_check=True)
        _assert_same_interface(case, model, codes)
        for feed, wanted in zip(case.feeds, expected, strict=True):
            found = _run_in_float(model, feed, codes, wanted)
            for output in case.outputs:
                assert_kept(output, wanted[output.name], found[output.name], rounds=rounds)
        again = fired and support.fired(qwright.optimize(model, **options))
        assert not again, f"a second run fires {again}"
    except Exception as error:
        raise AssertionError(f"{str(error)[:250]} (after {', '.join(fired)})") from error


def _assert_same_interface(case, model, codes):
    types = {change.name: np.dtype(change.type) for change in codes}
    assert not codes or case.request == "integer-io", "the interface changed unasked"
    frozen = case.model.graph.initializer if case.request == "freeze-default-input" else ()
    gone = {tensor.name for tensor in frozen}
    for side in ("input", "output"):
        wanted = [(v.name, v.type.tensor_type) for v in getattr(case.model.graph, side)]
        wanted = [(name, declared) for name, declared in wanted if name not in gone]
        found = getattr(model.graph, side)
        assert [v.name for v in found] == [name for name, _ in wanted], f"the {side}s changed"
        for (name, declared), value in zip(wanted, found, strict=True):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            old = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
            assert dtype == types.get(name, old), f"{name} is declared as {dtype}"
            assert value.type.tensor_type.shape == declared.shape, f"{name} has a new shape"


def _run_in_float(model, feed, codes, like):
    """Do for the model's caller what the report says about inputs and outputs that hold codes."""

    def grid(change, rank):
        shape = [-1 if change.axis in (axis, axis - rank) else 1 for axis in range(rank)]
        return [np.reshape(p, shape).astype(np.float32) for p in (change.scale, change.zero_point)]

    feed = dict(feed)
    for change in (change for change in codes if change.role == "input"):
        (scale, zero_point), limits = grid(change, feed[change.name].ndim), np.iinfo(change.type)
        steps = np.rint(feed[change.name] / scale) + zero_point
        feed[change.name] = np.clip(steps, limits.min, limits.max).astype(change.type)
    found = support.run(model, feed)
    for change in (change for change in codes if change.role == "output"):
        scale, zero_point = grid(change, found[change.name].ndim)
        real = (found[change.name] - zero_point) * scale
        found[change.name] = real.astype(like[change.name].dtype)
    return found


def assert_kept(output, wanted, found, *, rounds):
    name = output.name
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), f"{name} has another form"
    if found.tobytes() == wanted.tobytes():
        return
    error = np.abs(found.astype(np.float64) - wanted)
    assert np.isfinite(error).all(), f"{name} is no longer finite"
    if output.slack:
        assert error.max() <= output.slack, f"{name} moved {error.max():.3g} > {output.slack:.3g}"
        return
    assert rounds or output.coarse, f"{name} has other bits, off by up to {error.max():.3g}"
    # The motifs compute on numbers near 1. A result that cancels to less keeps their error.
    signal = max(np.mean(wanted.astype(np.float64) ** 2), 1)
    floor = FLOAT16_DB if output.coarse else FLOAT32_DB
    noise = np.mean(error**2)
    assert noise <= signal / 10 ** (floor / 10), (
        f"{name} has {10 * np.log10(signal / noise):.0f} dB"
    )


def combined(all_findings):
    total = Findings()
    for findings in all_findings:
        total.violations += findings.violations
        total.firings += findings.firings
    return total
