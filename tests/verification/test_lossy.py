"""The bars that a lossy result must clear, and `compare`."""

import numpy as np
import pytest

import qwright
from qwright.report import InputError, VerificationError
from tests.support import parse, run, sqnr

RNG = np.random.default_rng(0)
W = RNG.standard_normal((16, 16)).astype("f")
DATA = {"x": RNG.standard_normal((1, 16)).astype("f")}


def build(tail="y = Neg(m)"):
    """`noise` is zero in float, and the quantization error afterwards."""
    body = f"m = MatMul(x, w) kept = MatMul(x, v) noise = Sub(m, kept) {tail}"
    weights = {"w": W, "v": W, "tiny": np.float32(1e-4)}
    return parse(f"g (float[N,16] x) => (float[N,16] y) {{ {body} }}", weights=weights)


def test_the_reported_error_is_the_real_one():
    result = qwright.quantize(build(), data=DATA, min_sqnr=30)
    a, b = (run(m, DATA, optimized=True)["y"].ravel().astype(float) for m in (build(), result))
    record = result.report.verification
    assert (record.status, record.inputs, record.samples) == ("measured", "data", 1)
    (error,) = record.outputs
    assert error.sqnr_db == pytest.approx(sqnr(a, b), abs=0.01)
    assert error.max_abs_error == pytest.approx(np.abs(a - b).max(), rel=1e-3)
    assert error.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-7)


DROWNED = "s = Mul(kept, tiny) y = Add(s, noise)"


@pytest.mark.parametrize(
    ("tail", "options", "message"),
    [
        ("y = Neg(m)", {"min_sqnr": 90}, "under 90 dB"),
        (DROWNED, {"data": DATA}, "under 10 dB"),
        ("s = Add(noise, tiny) y = Sqrt(s)", {"min_sqnr": -99}, "NaN"),
        ("y = custom.Thing(m)", {"min_sqnr": 5}, "cannot be checked"),
    ],
)
def test_a_result_under_the_bar_is_not_written(tmp_path, tail, options, message):
    with pytest.raises(VerificationError, match=message):
        qwright.quantize(build(tail), tmp_path / "out.onnx", keep="kept", **options)
    assert not list(tmp_path.iterdir())


def test_a_low_figure_on_generated_inputs_only_warns():
    report = qwright.quantize(build(DROWNED), keep="kept").report
    assert report.verification.status == "measured"
    assert "under 10 dB" in report.warnings[0]


def test_min_sqnr_replaces_the_floor():
    report = qwright.quantize(build(DROWNED), keep="kept", data=DATA, min_sqnr=-99).report
    assert report.verification.outputs[0].sqnr_db < 10


@pytest.mark.parametrize("options", [{"min_sqnr": np.nan}, {"min_sqnr": 20, "verify": False}])
def test_a_bar_that_cannot_be_held_is_refused(options):
    with pytest.raises(InputError, match="--min-sqnr"):
        qwright.quantize(build(), **options)


def unary(body, x="float[N,4] x", y="float[N,4] y"):
    return parse(f"g ({x}) => ({y}) <float k = {{1.1}}> {{ {body} }}")


def test_compare_gives_size_error_and_latency():
    a, b = unary("y = Neg(x)"), unary("n = Neg(x) y = Mul(n, k)")
    report = qwright.compare(a, b)
    assert report.verification.outputs[0].sqnr_db == pytest.approx(20, abs=0.01)
    assert (report.before.nodes, report.after.nodes) == (1, 2)
    assert report.before.bytes < report.after.bytes
    assert min(report.before.latency_ms, report.after.latency_ms) > 0
    assert qwright.compare(a, a).verification.outputs[0].identical


@pytest.mark.parametrize(
    ("b", "status", "why"),
    [
        (unary("y = Neg(x)", "float16[N,4] x", "float16[N,4] y"), "measured", ""),
        (unary("y = custom.Thing(x)"), "unchecked", "does not run"),
        (unary("y = RandomNormalLike(x)"), "unchecked", "random in the second"),
        (unary("y = Neg(x)", "float[2,4] x", "float[2,4] y"), "measured", ""),
    ],
    ids=["float16", "custom", "random", "fixed batch"],
)
def test_compare_says_what_it_measured(b, status, why):
    record = qwright.compare(unary("y = Neg(x)"), b).verification
    assert record.status == status
    assert why in " ".join(record.unchecked)


@pytest.mark.parametrize(
    "b", [unary("y = Neg(v)", x="float[N,4] v"), unary("z = Neg(x)", y="float[N,4] z")]
)
def test_compare_refuses_unrelated_models(b):
    with pytest.raises(InputError, match="differ"):
        qwright.compare(unary("y = Neg(x)"), b)


def test_a_random_output_must_stay_finite():
    body = "m = MatMul(x, w) f = MatMul(m, w) r = RandomNormalLike(x) y = Add(f, r)"
    model = parse(f"g (float[N,16] x) => (float[N,16] y) {{ {body} }}", weights={"w": 100 * W})
    with pytest.raises(VerificationError, match=r"became NaN or infinite\. Give --data"):
        qwright.quantize(model, to="fp16")
    report = qwright.quantize(model, to="fp16", data=DATA).report
    assert report.verification.status == "unchecked"
    assert not any("was measured" in note for note in report.notes)
    with pytest.raises(VerificationError, match=r"is random.*Leave out --min-sqnr"):
        qwright.quantize(model, min_sqnr=20)


def test_float16_is_tried_on_the_special_tokens():
    table = np.ones((30_000, 16), "f")
    table[1] = 1000  # the end of a text
    graph = "g (int64[N,S] ids) => (float[N,S,16] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    model = parse(graph, weights={"table": table, "w": np.full((16, 16), 8, "f")})
    with pytest.raises(VerificationError, match=r"'y' overflows.*special tokens.*Give --data"):
        qwright.quantize(model, to="fp16")
    feed = {"ids": np.array([[7, 1]])}
    assert run(qwright.quantize(model, to="fp16", data=feed), feed)["y"].max() == 128_000


def test_float_nodes_must_fit_the_npus_float16():
    model = unary("s = Mul(x, x) y = Sqrt(s)", "float[1,4] x", "float[1,4] y")
    quiet, loud = ({"x": np.full((1, 4), x, "f")} for x in (300, 400))
    assert not qwright.optimize(model, target="qnn", data=quiet).report.warnings
    with pytest.raises(VerificationError, match=r"1 node would overflow there: .* 1.6e\+05"):
        qwright.optimize(model, target="qnn", data=loud)
    as_codes = qwright.quantize(model, target="qnn", data=loud)
    assert as_codes.report.verification.status == "measured"
