"""Good float16 results that must not be refused."""

import numpy as np
import pytest

import qwright
from tests.support import fired, parse, reasons

RNG = np.random.default_rng(0)
W = RNG.standard_normal((8, 8)).astype("f")


def test_a_merged_decoder_whose_empty_and_full_caches_share_a_symbol():
    graph = """g (float[1,S,8] x, float[1,P,8] past, bool[1] use_cache_branch)
        => (float[1,S,8] y, float[1,P,8] present) {
        y, present = If(use_cache_branch) <
            then_branch = later () => (float[1,S,8] a, float[1,P,8] b) {
                c = ReduceSum(past, middle) d = Add(x, c) a = MatMul(d, w) b = Neg(past) },
            else_branch = first () => (float[1,S,8] e, float[1,P,8] f) {
                f = MatMul(x, w) e = MatMul(f, w) }> }"""
    model = parse(graph, weights={"w": W, "middle": np.array([1])})
    start = {"past": np.zeros((1, 0, 8), "f"), "use_cache_branch": np.array([False])}
    data = [start | {"x": RNG.standard_normal((1, 5, 8)).astype("f")} for _ in range(4)]
    report = qwright.quantize(model, to="fp16", data=data).report
    assert report.search is None and min(e.sqnr_db for e in report.verification.outputs) > 55


def test_an_output_with_no_declared_type():
    model = parse("g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", weights={"w": W})
    model.graph.output[0].ClearField("type")
    assert qwright.quantize(model, to="fp16").report.verification.outputs[0].sqnr_db > 55


@pytest.mark.parametrize(
    ("tail", "is_epsilon"),
    [
        ("y = Sigmoid(a)", False),
        ("y = Div(a, two)", False),
        ("y = Div(h, a)", True),
        ("y = Log(a)", True),
    ],
)
def test_a_tiny_bias_is_no_epsilon(tail, is_epsilon):
    graph = f"g (float[N,8] x) => (float[N,1] y) {{ h = MatMul(x, w) a = Add(h, tiny) {tail} }}"
    weights = {"w": W[:, :1], "tiny": np.float32([1e-6]), "two": np.float32(2)}
    result = qwright.quantize(parse(graph, weights=weights), to="fp16", verify=False)
    assert ("epsilon" in reasons(result, "fp16")) == is_epsilon
    assert fired(result)["fp16"] == (1 if is_epsilon else 3)
