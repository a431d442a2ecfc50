"""The figures, held against NumPy, and tensors that could drown or crash them."""

import tracemalloc

import numpy as np
import pytest

from qwright.runtime.session import RunError
from tests.layers import models
from tests.layers.models import analyze, layer, scaled, worst
from tests.support import parse, sqnr

CHAIN = """g (float[N,32] x0) => (float[N,32] y) {
    [first] a = MatMul(x0, u) [second] b = MatMul(a, v) y = Tanh(b) }"""


def test_own_inherited_and_output_error(tmp_path):
    u, v, du, dv = (
        models.normal(32, 32, seed=i, spread=s) for i, s in enumerate([0.2, 0.2, 0.01, 0.002])
    )
    model, result = (
        parse(CHAIN, weights={"u": u, "v": v}),
        parse(CHAIN, weights={"u": u + du, "v": v + dv}),
    )
    feeds = models.rows(4)
    found = analyze(model, result, feeds, tmp_path)
    x = np.concatenate([feed["x0"] for feed in feeds])
    true, local, ours = x @ u @ v, x @ (u + du) @ v, x @ (u + du) @ (v + dv)
    second = layer(found, "second")
    assert second.total_db == pytest.approx(sqnr(true, ours), abs=0.01)
    assert second.inherited_db == pytest.approx(sqnr(true, local), abs=0.01)
    assert second.own_db == pytest.approx(sqnr(true, true + ours - local), abs=0.01)
    assert second.output_db == pytest.approx(
        sqnr(np.tanh(true), np.tanh(true + ours - local)), abs=0.01
    )
    assert (layer(found, "first").inherited_db, found.worst) == (np.inf, [0, 1])


def test_the_order_is_by_harm_and_not_by_own_error(tmp_path):
    model = parse(
        """g (float[N,32] x0) => (float[N,32] y) {
        [faint] a = MatMul(x0, u) [loud] b = MatMul(x0, v) y = Add(a, b) }""",
        weights={"u": models.normal(32, 32, spread=1e-3), "v": models.normal(32, 32, seed=1)},
    )
    found = analyze(model, scaled(model, u=2, v=1.1), models.rows(), tmp_path)
    assert layer(found, "faint").own_db < layer(found, "loud").own_db
    assert worst(found).node == "loud"


def test_figures_do_not_depend_on_how_the_model_is_cut(tmp_path, monkeypatch):
    model = models.perceptron()
    result = models.by_qwright(model)
    whole = analyze(model, result, models.rows(), tmp_path)
    monkeypatch.setattr("qwright.verification.layers.side._POINTS_IN_A_PART", 2)
    parted = analyze(model, result, models.rows(), tmp_path)
    assert parted.worst == whole.worst
    for index in whole.worst:
        assert parted.layers[index].output_db == pytest.approx(
            whole.layers[index].output_db, abs=0.1
        )


@pytest.mark.parametrize("quantized", [False, True])
def test_identical_models_have_no_error(quantized, tmp_path):
    model, feeds = models.convolutions(), models.images()
    model = models.by_qwright(model, feeds) if quantized else model
    found = analyze(model, model, feeds, tmp_path)
    assert (len(found.layers), found.worst, found.keep, found.unmatched) == (4, [], None, 0)


def test_models_that_share_nothing_inside_are_one_layer(tmp_path):
    other = parse("g (float[N,32] x0) => (float[N,32] x4) { x4 = Sin(x0) }")
    found = analyze(models.perceptron(), other, models.rows(), tmp_path)
    assert ([each.tensor for each in found.layers], found.unmatched) == (["x4"], 11)
    assert worst(found).own_db == worst(found).total_db < 0


@pytest.mark.parametrize("mask", [-1e4, -3e38, -np.inf])
def test_a_mask_neither_hides_an_error_nor_is_one(mask, tmp_path):
    graph = """g (float[N,32] x0) => (float[N,32] y) {
        [scores] s = MatMul(x0, w) [masked] m = Add(s, mask) y = Softmax(m) }"""
    weights, hidden = {"w": models.normal(32, 32, spread=0.2)}, np.arange(32) > 20
    model = parse(graph, weights=weights | {"mask": np.float32(np.where(hidden, mask, 0))})
    result = parse(graph, weights=weights | {"mask": np.float32(np.where(hidden, -100, 0))})
    found = analyze(model, scaled(result, w=1.1), models.rows(), tmp_path)
    assert [found.layers[index].node for index in found.worst] == ["scores"]
    assert layer(found, "masked").total_db == pytest.approx(20, abs=0.01)


def test_nan_empty_integer_random_and_sequence_tensors(tmp_path):
    model = parse(
        """g (float[N,32] x0) => (float[N,32] y, int64[N,1] top, float[?,32] none, float[N,32] r) {
        [fc] p = MatMul(x0, w) parts = SplitToSequence(p) whole = ConcatFromSequence<axis=0>(parts)
        [log] y = Log(whole) top = ArgMax<axis=1>(p) none = Slice(p, zero, zero)
        r = RandomNormalLike(p) }""",
        weights={"w": models.normal(32, 32), "zero": np.array([0])},
    )
    found = analyze(model, scaled(model, w=1.1), models.rows(), tmp_path)
    assert [found.layers[index].node for index in found.worst] == ["fc"]
    assert 20 < layer(found, "log").total_db == pytest.approx(worst(found).output_db, abs=0.5)
    assert found.unmatched == 0


def test_what_cannot_run_raises_and_leaves_no_file(tmp_path):
    model = models.perceptron()
    broken = parse("g (float[N,32] x0) => (float[N,32] x4) { x4 = custom.Unknown(x0) }")
    for result, feeds in ((broken, models.rows()), (model, [])):
        with pytest.raises(RunError):
            analyze(model, result, feeds, tmp_path)
    assert not list(tmp_path.iterdir())


def test_memory_does_not_grow_with_the_samples(tmp_path):
    model = models.perceptron(8)
    feeds = [{"x0": models.normal(1024, 32, seed=seed)} for seed in range(24)]
    peaks = {}
    for count in (2, 24):
        tracemalloc.start()
        found = analyze(model, scaled(model, w3=1.1), feeds[:count], tmp_path)
        peaks[found.samples] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peaks[24] < 1.5 * peaks[2]
