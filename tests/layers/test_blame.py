"""The layer that was spoiled is named first, whichever tool quantized the model."""

import numpy as np
import pytest

from tests.layers import models
from tests.layers.models import analyze, layer, renamed, scaled, worst
from tests.support import operators, parse


def _weight_scale(model, weight):
    """Tools name it after the weight, or give it to the node that reads the weight's codes."""
    names = [tensor.name for tensor in model.graph.initializer]
    if named := [n for n in names if n.startswith(f"{weight}_") and "scale" in n]:
        return named[0]
    return next(n.input[1] for n in model.graph.node if n.input[0].startswith(f"{weight}_"))


TOOLS = {
    "dynamic": lambda m, *_: models.by_qwright(m),
    "static": lambda m, feeds, _: models.by_qwright(m, feeds, ranges="static"),
    "int4": lambda m, *_: models.by_qwright(m, to="int4"),
    "qnn": lambda m, feeds, _: models.by_qwright(m, feeds, target="qnn", dim={"N": 16}),
    "runtime dynamic": models.by_runtime,
    "runtime QDQ": lambda *given: models.by_runtime(*given, "QDQ"),
    "runtime QOperator": lambda *given: models.by_runtime(*given, "QOperator"),
}


@pytest.mark.parametrize("disguise", [lambda model: model, renamed], ids=["named", "renamed"])
@pytest.mark.parametrize("factor", [3, 1 / 3])
@pytest.mark.parametrize("tool", TOOLS)
def test_a_weight_scale(tool, factor, disguise, tmp_path):
    model, feeds = models.perceptron(), models.rows()
    result = TOOLS[tool](model, feeds, tmp_path)
    result = disguise(scaled(result, **{_weight_scale(result, "w1"): factor}))
    found = analyze(model, result, feeds, tmp_path)
    assert worst(found).node == "fc1"
    assert layer(found, "fc3").inherited_db < layer(found, "fc3").own_db - 6


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("factor", "clips"), [(1 / 8, True), (16, False)])
def test_an_activation_scale_is_its_writers(form, factor, clips, tmp_path):
    model, feeds = models.convolutions(), models.images()
    name = "x2_scale" if form == "QDQ" else "c1_scale"
    result = scaled(models.by_runtime(model, feeds, tmp_path, form), **{name: factor})
    if form == "QOperator":  # whose next bias is counted in steps of this scale
        result = scaled(result, b2_quantized=1 / factor)
    found = analyze(model, result, feeds, tmp_path)
    first, picture = worst(found), found.histograms[0]
    assert (first.node, first.tensor, found.unmatched) == ("conv1", "x2", 0)
    assert min(first.clipping_db, first.rounding_db) == pytest.approx(first.own_db, abs=1)
    assert (first.clipping_db < first.rounding_db) == clips
    assert (picture.tensor, sum(picture.counts)) == ("x2", 6 * 8 * 12 * 12)
    assert (picture.low, picture.high) == (0, pytest.approx(picture.stop * factor, rel=1e-3))
    assert (picture.clipped_share > 0.1) == clips


def test_a_quantizer_after_a_float_node_is_its_only_readers(tmp_path):
    graph = "g (float[N,32] x0) => (float[N,32] y) {{ [act] a = Tanh(x0) {} }}"
    weights = {"w": models.normal(32, 32)}
    model = parse(graph.format("[fc] y = MatMul(a, w)"), weights=weights)
    through = "q = QuantizeLinear(a, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, w)"
    result = parse(
        graph.format(through), weights=weights | {"s": np.float32(1e-3), "z": np.int8(0)}
    )
    found = analyze(model, result, models.rows(), tmp_path)
    assert [found.layers[index].node for index in found.worst] == ["fc"]
    assert worst(found).clipping_db < 3 < 60 < worst(found).rounding_db
    assert (found.histograms[0].tensor, found.histograms[0].high) == ("a", pytest.approx(0.127))


def _equalized(model, gains):
    """The same function, with the channels of `x2` scaled."""
    return scaled(model, w1=gains[:, None, None, None], b1=gains, w2=1 / gains[:, None, None])


@pytest.mark.parametrize(
    "gains", [np.geomspace(0.2, 5, 8), np.geomspace(2, 20, 8), np.full(8, 4.0)]
)
def test_a_smoothed_tensor_is_not_an_error(gains, tmp_path):
    model = models.convolutions()
    found = analyze(model, _equalized(model, gains), models.images(), tmp_path)
    assert (found.worst, found.unmatched) == ([], 0)


@pytest.mark.parametrize("guilty", range(4))
def test_smoothing_hides_no_error(guilty, tmp_path):
    model = models.convolutions()
    result = scaled(_equalized(model, np.geomspace(0.2, 5, 8)), **{f"w{guilty}": 0.5})
    assert worst(analyze(model, result, models.images(), tmp_path)).node == f"conv{guilty}"


def test_wrong_scales_for_each_channel_are_not_smoothing(tmp_path):
    model, gains = models.convolutions(), np.geomspace(0.2, 5, 8)
    result = scaled(model, w1=gains[:, None, None, None], b1=gains)
    found = analyze(model, result, models.images(), tmp_path)
    assert [found.layers[index].node for index in found.worst] == ["conv1"]


def test_names_that_mean_something_else_are_not_trusted(tmp_path):
    model = models.perceptron()
    names = [node.output[0] for node in model.graph.node[:-1]]
    found = analyze(model, renamed(scaled(model, w2=2), names[::-1]), models.rows(), tmp_path)
    assert ([found.layers[index].node for index in found.worst], found.unmatched) == (["fc2"], 0)


def test_fused_nodes_go_by_the_one_with_the_weight(tmp_path):
    graph = "g (float[N,32] x0) => (float[N,32] y) {{ {} y = Tanh(s) }}"
    weights = {"w": models.normal(32, 32, spread=0.2), "b": models.normal(32)}
    model = parse(graph.format("[fc] p = MatMul(x0, w) [bias] s = Add(p, b)"), weights=weights)
    result = scaled(parse(graph.format("s = Gemm(x0, w, b)"), weights=weights), w=1.1)
    found = analyze(model, renamed(result), models.rows(), tmp_path)
    assert (worst(found).node, worst(found).tensor, found.unmatched) == ("fc", "s", 1)


def test_float16_overflow_is_found_where_it_begins(tmp_path):
    graph = (
        "g ({0}[N,32] x0) => ({0}[N,32] y) {{ a = Mul(x0, k) [square] b = Mul(a, a) y = Sqrt(b) }}"
    )
    model = parse(graph.format("float"), weights={"k": np.float32(300)})
    result = parse(graph.format("float16"), weights={"k": np.float16(300)})
    found = analyze(model, result, models.rows(), tmp_path)
    assert (worst(found).node, worst(found).own_db) == ("square", -np.inf)
    assert layer(found, "y").inherited_db == -np.inf
    assert 60 < layer(found, "y").own_db < 90


def test_a_layer_in_a_branch(tmp_path):
    model = parse(
        """g (float[N,32] x0, bool c) => (float[N,32] y) { y = If(c) <
          then_branch = t () => (float[N,32] r) { [one] a = MatMul(x0, u) [two] r = MatMul(a, v) },
          else_branch = e () => (float[N,32] r) { [other] a = MatMul(x0, v) r = Neg(a) }> }""",
        weights={"u": models.normal(32, 32), "v": models.normal(32, 32, seed=1)},
    )
    feeds = [feed | {"c": np.array(i != 2)} for i, feed in enumerate(models.rows())]
    result = models.by_qwright(model)
    assert operators(result).count("MatMulInteger") == 3
    found = analyze(model, scaled(model, v=2), feeds, tmp_path)
    assert ([each.node for each in found.layers], found.samples) == (["one", "two"], 5)
    assert (worst(found).node, worst(found).output_db) == ("two", pytest.approx(0, abs=0.01))
    assert len(analyze(model, result, feeds, tmp_path).worst) == 2


def test_a_loop_is_one_layer(tmp_path):
    model = parse(
        """g (float[N,32] x0) => (float[N,32] y) { a = Tanh(x0) [loop] b = Loop(n, "", x0) <
          body = body (int64 i, bool go, float[N,32] h) => (bool on, float[N,32] next) {
            on = Identity(go) p = MatMul(h, w) next = Add(p, a) }> y = Tanh(b) }""",
        weights={"w": models.normal(32, 32, spread=0.1), "n": np.int64(3)},
    )
    found = analyze(model, scaled(model, w=1.2), models.rows(), tmp_path)
    assert [found.layers[index].node for index in found.worst] == ["loop"]


def test_a_range_for_each_channel(tmp_path):
    graph = "g (float[N,32] x0) => (float[N,32] y) {{ {} }}"
    model = parse(graph.format("y = Neg(x0)"))
    through = "q = QuantizeLinear(x0, s, z) d = DequantizeLinear(q, s, z) y = Neg(d)"
    steps = np.float32([1e-3] + [0.05] * 31)
    result = parse(graph.format(through), weights={"s": steps, "z": np.zeros(32, np.int8)})
    found = analyze(model, result, models.rows(), tmp_path)
    assert worst(found).clipping_db == pytest.approx(worst(found).own_db, abs=0.1)
    assert found.histograms[0].clipped_share == pytest.approx(0.9 / 32, rel=0.1)


def test_a_layer_that_clips_what_another_made_too_loud_is_not_first(tmp_path):
    graph = "g (float[N,32] x0) => (float[N,32] y) {{ [loud] a = Mul(x0, k) b = Relu(a) {} }}"
    tail = "[gate] c = Mul(b, b) [clips] d = Neg({}) y = Exp(d)"
    through = tail.replace("[clips]", "q = QuantizeLinear(c, s) r = DequantizeLinear(q, s) [clips]")
    model = parse(graph.format(tail.format("c")), weights={"k": np.float32(0.5)})
    weights = {"k": np.float32(1.5), "s": np.float32(2 / 255)}
    found = analyze(
        model, parse(graph.format(through.format("r")), weights=weights), models.rows(), tmp_path
    )
    assert layer(found, "clips").own_db < layer(found, "loud").own_db
    assert [found.layers[index].node for index in found.worst] == ["loud", "clips"]


@pytest.mark.parametrize(("factor", "first"), [(2, "faint"), (1.03, "main")])
def test_a_broken_layer_leads_though_another_does_more_harm(factor, first, tmp_path):
    model = parse(
        """g (float[N,32] x0) => (float[N,32] y) {
            [faint] a = Mul(x0, k)  [main] b = Mul(x0, m)  y = Add(a, b)
        }""",
        weights={"k": np.float32(5e-3), "m": np.float32(1)},
    )
    found = analyze(model, scaled(model, k=factor, m=1.01), models.rows(), tmp_path)
    assert worst(found).node == first
    assert found.keep == "^main$"
