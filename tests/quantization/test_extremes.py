"""Values and goals at the ends of what a float holds."""

import numpy as np
import pytest

import qwright
from tests.support import as_proto, parse, run, sqnr

RNG = np.random.default_rng(0)
A, B = (RNG.standard_normal((64, 64), np.float32) / 8 for _ in range(2))
X = RNG.standard_normal((16, 64), np.float32)
GRAPH = "g (float[1, 64] x) => (float[1, 64] y) { h = MatMul(x, a) r = Relu(h) y = MatMul(r, b) }"


def with_one(array, value):
    changed = array.copy()
    changed[3, 5] = value
    return changed


def test_a_huge_weight_is_quantized():
    model = parse(GRAPH, weights={"a": A, "b": with_one(B, 1e20)})
    result = qwright.quantize(model, data={"x": X})
    expected, found = (np.vstack([run(m, {"x": x[None]})["y"] for x in X]) for m in (model, result))
    assert sqnr(expected[:, 5].astype(float), found[:, 5]) > 20  # the column that holds it
    assert sqnr(expected[:, 6:], found[:, 6:]) > 20


@pytest.mark.parametrize("options", [{}, {"to": "int4"}, {"target": "qnn"}], ids=str)
@pytest.mark.parametrize("value", [1e20, 1e37])
def test_a_huge_activation_gives_finite_scales(value, options):
    model, data = parse(GRAPH, weights={"a": A, "b": B}), {"x": with_one(X, value)}
    result = qwright.quantize(model, data=data, verify=False, **options)
    assert np.isfinite(run(result, {"x": X[:1]})["y"]).all()


def test_a_size_past_all_models_is_no_limit():
    model = parse(GRAPH, weights={"a": A, "b": B})
    results = (qwright.quantize(model, max_size=size) for size in (1e308, 1e3))
    assert len({as_proto(result).SerializeToString() for result in results}) == 1
    with pytest.raises(qwright.InputError, match="--max-size takes"):
        qwright.quantize(model, max_size=10**400)


@pytest.mark.parametrize("options", [{"target": "qnn"}, {"target": "onnx", "weight_only": True}])
def test_a_table_that_feeds_its_own_head(options):
    graph = """g (int64[9] ids) => (float[9, 64] y) {
        h = Gather(t, ids) w = Transpose(t) y = MatMul(h, w) }"""
    model, feeds = parse(graph, weights={"t": A}), [{"ids": np.arange(9) + n} for n in range(8)]
    found = run(qwright.quantize(model, data=feeds, **options), feeds[0], optimized=True)
    assert sqnr(run(model, feeds[0])["y"], found["y"]) > 25
