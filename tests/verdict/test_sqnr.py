"""An SQNR that loud parts, constants, labels and empty data cannot fool."""

import numpy as np
import pytest

import qwright
from qwright.verification.alignment import edit_distance, match_rows, warp
from tests.support import parse, sqnr

RNG = np.random.default_rng(0)
X = RNG.standard_normal((32, 12)).astype("f")
NOISE = 0.1 * RNG.standard_normal(X.shape).astype("f")


def error_of(expected, found):
    graph = "g (float[N,12] a, float[N,12] b) => (float[N,12] y) {{ y = Identity({}) }}"
    models = (parse(graph.format(name)) for name in "ab")
    (error,) = qwright.compare(*models, data={"a": expected, "b": found}).verification.outputs
    return error


@pytest.mark.parametrize("constant", [-1e4, -1e9, -np.inf, np.finfo("f").min])
@pytest.mark.parametrize("is_fixed", [True, False])
def test_masked_values_do_not_count_as_signal(constant, is_fixed):
    masked = np.broadcast_to(np.arange(12) == 3, X.shape) if is_fixed else X < -1
    a, b = (np.where(masked, constant, x).astype("f") for x in (X, X + NOISE))
    assert error_of(a, b).sqnr_db == pytest.approx(sqnr(a[~masked], b[~masked]), abs=0.01)


def test_loud_columns_do_not_hide_quiet_ones():
    gains = np.float32([300] * 4 + [1] * 8)
    error = error_of(X * gains, X * gains + NOISE)
    assert error.sqnr_db == pytest.approx(sqnr(X[:, 4:], (X + NOISE)[:, 4:]), abs=0.01)
    assert error.compared == "4 to 11 on axis 1"


@pytest.mark.parametrize("offset", [300, 1000 * np.linspace(1, 2, 12)])
def test_a_constant_offset_is_no_signal(offset):
    a = (X + offset).astype("f")
    assert error_of(a, a + NOISE).sqnr_db == pytest.approx(20, abs=1)


@pytest.mark.parametrize(
    "gains", [1, np.geomspace(1, 1e-3, 12), np.arange(12) % 2], ids=["even", "fading", "dead"]
)
def test_an_ordinary_output_has_the_ordinary_sqnr(gains):
    a = (X * gains).astype("f")
    error = error_of(a, a + NOISE)
    assert error.sqnr_db == pytest.approx(sqnr(a, a + NOISE), abs=0.01) and error.compared is None


def test_labels_are_judged_by_agreement_whatever_their_numbers():
    graph = "g (float[N,12] a, float[N,12] b) => (int64[N,1] y) {{ y = ArgMax<axis=1>({}) }}"
    a, b = np.eye(12, dtype="f")[[11] * 20], np.eye(12, dtype="f")[[10] * 10 + [11] * 10]
    models = (parse(graph.format(name)) for name in "ab")
    (error,) = qwright.compare(*models, data={"a": a, "b": b}).verification.outputs
    assert (error.agreement, error.sqnr_db) == (0.5, 0)


def test_top_indices_do_not_fail_an_sqnr():
    graph = (
        "g (float[N,12] x) => (float[N,5] v, int64[N,5] i) { h = MatMul(x, w) v, i = TopK(h, k) }"
    )
    weights = {"w": RNG.standard_normal((12, 400)).astype("f"), "k": np.array([5])}
    report = qwright.quantize(parse(graph, weights=weights), data={"x": X}, min_sqnr=30).report
    assert report.search is None and min(e.agreement for e in report.verification.outputs) > 0.9


def test_rows_are_matched_in_any_order():
    order = np.array([2, 0, 5, 1, 3])
    rows, partners = match_rows([X[:6]], [np.vstack([X[order] + NOISE[:5] / 9, X[9:10]])])
    assert rows.tolist() == sorted(order) and order[partners].tolist() == rows.tolist()


def test_frames_are_aligned():
    repeats = np.array([0, 1, 1, 2, 3, 4, 4, 5, 6, 7])
    assert repeats[warp(X[:8], X[repeats])].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("a", "b", "distance"), [("kitten", "sitting", 3), ("", "ab", 2), ("ab", "", 2)]
)
def test_edit_distance(a, b, distance):
    assert edit_distance(*(np.array(list(map(ord, x))) for x in (a, b))) == distance


def dense(tail="y = Neg(h)"):
    graph = f"g (float[N,12] x) => (float[N,12] y) {{ h = MatMul(x, w) {tail} }}"
    return parse(graph, weights={"w": X[:12], "zero": np.float32(0)})


@pytest.mark.parametrize(
    "verb", [qwright.quantize, qwright.optimize, lambda m, **o: qwright.compare(m, m, **o)]
)
@pytest.mark.parametrize(("value", "words"), [(0, "zeros"), (np.nan, "NaN")])
def test_blank_data_is_bad_input(verb, value, words):
    with pytest.raises(qwright.InputError, match=f"'x' holds only {words}"):
        verb(dense(), data={"x": np.full_like(X, value)})


def test_outputs_that_show_nothing_never_pass():
    with pytest.raises(qwright.InputError, match="nothing can be compared"):
        qwright.quantize(dense("y = Mul(h, zero)"), data={"x": X})
    assert qwright.quantize(dense("y = Mul(h, zero)")).report.verification.status == "unchecked"
    with pytest.raises(qwright.VerificationError, match="cannot be checked"):
        qwright.quantize(dense("y = Mul(h, zero)"), min_sqnr=60)


def test_a_few_samples_with_nan_give_a_warning():
    x = X.copy()
    x[:3, 0] = np.nan
    assert (
        "'x' holds NaN or infinity in 3 samples"
        in qwright.quantize(dense(), data={"x": x}).report.warnings[0]
    )


@pytest.mark.parametrize("noise", ["RandomNormalLike", "RandomUniformLike"])
def test_latent_noise_is_held_still_to_compare_and_stays_in_the_model(noise):
    result = qwright.quantize(
        dense(f"r = {noise}(h) s = Add(h, r) y = MatMul(s, w)"), data={"x": X}
    )
    assert 25 < result.report.verification.outputs[0].sqnr_db < 60
    assert any("draws noise" in note for note in result.report.notes)
    assert [dict(n.attributes) for n in result.model.graph if n.op_type == noise] == [{}]
