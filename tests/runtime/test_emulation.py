"""The rounding twin is held against onnx.reference, which computes in the stated types."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qwright
from qwright.graph.skeleton import Skeleton
from qwright.runtime.emulation import TRUE_HALVES_NOTE, narrows, rounding_twin
from tests.quantization.halves import run_truly
from tests.support import as_proto, parse, run

X = np.array([1.2345, -3.21, 300, 7.77], np.float32)
STEPS = "s = Mul(h, h) r = Div(s, h)"  # 300 squared is past the largest float16
BODIES = {
    "plain": STEPS,
    "If": """r = If(c) <then_branch = a () => (HALF[4] t) { s = Mul(h, h) t = Div(s, h) },
        else_branch = b () => (HALF[4] e) { e = Neg(h) }>""",
    "Loop": """r = Loop(two, c, h) <body = b (int64 i, bool go, HALF[4] v) => (bool on, HALF[4] t) {
        on = Identity(go)  s = Mul(v, v)  t = Div(s, h) }>""",
    "sequence": "s = Mul(h, h) q = SequenceConstruct(h, h, s) t = SequenceAt(q, two) r = Div(t, h)",
    "function": "r = local.f(h)",
}
FEED = {"x": X, "c": np.array(True)}


def in_halves(body, half="float16"):
    text = f"""g (float[4] x, bool c) => (float[4] y) <int64 two = {{2}}> {{
        h = Cast<to = {ir.DataType[half.upper()].value}>(x) {body} y = Cast<to = 1>(r)
    }}
    <domain: "local", opset_import: ["" : 22]>
    f (h) => (r) {{ {STEPS} }}"""
    return parse(text.replace("HALF", half), opset=22)


def skeleton(model):
    return Skeleton.of(ir.from_proto(model))


def twin_of(model):
    twin = as_proto(rounding_twin(skeleton(model)).model())
    onnx.checker.check_model(twin, full_check=True)
    for side in ("input", "output"):
        old, new = ([(v.name, v.type) for v in getattr(m.graph, side)] for m in (model, twin))
        assert new == old
    return twin


def test_the_cpu_provider_hides_the_overflow():
    assert np.isfinite(run(in_halves(STEPS), FEED)["y"]).all()


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("place", BODIES)
def test_the_twin_gives_the_true_bits(place, half, optimized):
    model = in_halves(BODIES[place], half)
    found = run(twin_of(model), FEED, optimized=optimized)["y"]
    np.testing.assert_array_equal(found, run_truly(model, FEED)["y"])
    assert np.isinf(found[2]) == (half == "float16")
    assert found[0] != X[0]


@pytest.mark.parametrize("optimized", [False, True])
def test_float16_inputs_outputs_and_constants(optimized):
    model = parse(
        """g (float16[4] x, float16[1] d)
        => (float16[4] x, float16[4] s, float16[4] y, float16[1] k)
        <float16[1] d = {15360}, float16[1] k = {16896}> {
            s = Mul(x, x)  q = Div(s, k)  t = Add(q, d)  y = Identity(t)
        }"""
    )
    feed = {"x": X.astype(np.float16)}
    found = run(twin_of(model), feed, optimized=optimized)
    for name, wanted in run_truly(model, feed).items():
        np.testing.assert_array_equal(found[name], wanted, strict=True)


def test_float16_sequences_and_optionals_at_the_interface():
    model = parse(
        """g (seq(float16[4]) s, optional(float16[4]) o) => (seq(float16[4]) t, float16[4] y)
        <int64 i = {0}> {
            a = SequenceAt(s, i)  b = OptionalGetElement(o)  m = Mul(a, b)  y = Div(m, a)
            u = SequenceInsert(s, y)  t = SequenceInsert(u, m)
        }"""
    )
    x = X.astype(np.float16)
    found = run(twin_of(model), {"s": [x], "o": x})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(found["t"], [x, x * x / x, x * x], strict=True)


def test_a_float32_model_is_its_own_twin():
    model = in_halves(STEPS, "float")
    np.testing.assert_array_equal(run(twin_of(model), FEED)["y"], run(model, FEED)["y"])


def test_only_a_model_with_more_halves_narrows():
    wide, narrow = skeleton(in_halves(STEPS, "float")), skeleton(in_halves(STEPS))
    assert narrows(wide, narrow)
    assert not any([narrows(narrow, wide), narrows(narrow, narrow), narrows(wide, wide)])


def test_one_narrowed_node_among_many_counts():
    tail = " ".join(f"r{n + 1} = Neg(r{n})" for n in range(100))
    body = f"s = Mul(h, h) r0 = Cast<to = 1>(s) {tail} r = Neg(r100)"
    assert narrows(skeleton(in_halves(body, "float")), skeleton(in_halves(body)))


def test_compare_sees_the_overflow():
    report = qwright.compare(in_halves(STEPS, "float"), in_halves(STEPS), data=[FEED])
    assert TRUE_HALVES_NOTE in report.notes
    assert report.verification.outputs[0].new_non_finite == 1


def test_verification_fails_an_overflow_that_was_not_foreseen():
    model = parse(
        """g (float[64] x) => (float[64] y) <float k = {60}> {
            a = Mul(x, k)  b = Abs(a)  c = Mul(a, b)  d = Mul(c, b)  e = Div(d, b)  y = Div(e, b)
        }"""
    )
    with pytest.raises(qwright.VerificationError, match="--data"):
        qwright.quantize(model, to="fp16")
