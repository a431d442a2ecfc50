"""The default plan keeps only the integer kernels that the target's costs find faster."""

import onnx_ir as ir
import pytest

import qwright
from qwright.quantization.timing.graphs import graph_time
from qwright.quantization.timing.sizes import Sizes
from qwright.targets.cpu import CPU
from tests.quantization.test_calibrated_int8 import fused_operators, normal, quality
from tests.support import as_proto, fired, parse

PADS = "pads = [1, 1, 1, 1]"
IMAGES, NEW = {"x": normal(8, 64, 16, 16)}, {"x": normal(2, 64, 16, 16, seed=1)}


def convnet(body, channels=64):
    shapes = {"depthwise": (64, 1, 3, 3), "first": (64, 3, 3, 3)}
    shapes |= dict.fromkeys("tuvw", (64, 64, 3, 3))
    weights = {n: normal(*s, seed=ord(n[0]), spread=0.05) for n, s in shapes.items() if n in body}
    return parse(
        f"g (float[N,{channels},H,W] x) => (float[N,?,?,?] y) {{ {body} }}", weights=weights
    )


DEPTHWISE = convnet("y = Conv<group = 64>(x, depthwise)")
LARGE_IMAGES = {"x": normal(8, 64, 40, 40)}


def slow_nodes(result):
    return [node for d in result.report.declined if "no faster" in d.reason for node in d.nodes]


def schemes(result):
    return {name: count for name, count in fired(result).items() if name.startswith("int8")}


def test_a_lone_depthwise_convolution_computes_in_float_and_the_report_says_so():
    result = qwright.quantize(DEPTHWISE, data=LARGE_IMAGES)
    assert schemes(result) == {"int8-weight": 1} and slow_nodes(result) == ["y"]


@pytest.mark.parametrize(
    "options", [{"ranges": "static"}, {"activations": "uint8"}, {"target": "onnx"}], ids=str
)
def test_integers_that_were_asked_for_need_not_pay(options):
    assert schemes(qwright.quantize(DEPTHWISE, data=LARGE_IMAGES, **options)) == {"int8-static": 1}


BETWEEN = "[before] a = Conv(x, w) [middle] b = Conv<group = 64>(a, depthwise) y = Conv(b, v)"


def test_between_integer_layers_a_depthwise_one_stays_in_integers():
    assert schemes(qwright.quantize(convnet(BETWEEN), data=IMAGES)) == {"int8-static": 3}


def test_it_follows_its_neighbours_when_a_step_takes_them_out_of_integers(monkeypatch):
    def all_but_the_middle(ranking, _budgets):
        outer = (unit for unit in ranking.offers if unit.node.name != "middle")
        return {unit: ranking.offers[unit][1].choices for unit in outer}

    monkeypatch.setattr("qwright.quantization.quantizer.allocate", all_but_the_middle)
    result = qwright.quantize(convnet(BETWEEN), data=IMAGES)
    assert schemes(result) == {"int8-weight": 3} and slow_nodes(result) == ["middle"]


def test_a_first_layer_of_three_channels_gains_too_little_to_pay_for_its_edges():
    model = convnet("y = Conv(x, first)", channels=3)
    assert slow_nodes(qwright.quantize(model, data={"x": normal(8, 3, 64, 64)})) == ["y"]


@pytest.mark.parametrize("data", [None, {"x": normal(8, 4, 64)}])
@pytest.mark.parametrize(
    ("rows", "scheme"),
    [(1, "int8-dynamic"), (4096, "int8-weight")],
    ids=["a toy", "a narrow product"],
)
def test_time_is_planned_for_the_given_sizes(rows, scheme, data):
    model = parse(
        "g (float[N,S,64] x) => (float[N,S,16] y) { m = MatMul(x, w) y = Add(m, b) }",
        weights={"w": normal(64, 16), "b": normal(16)},
    )
    assert schemes(qwright.quantize(model, data=data, latency_at={"S": rows})) == {scheme: 1}


RESIDUAL = f"""a = Conv<{PADS}>(x, t) [kept] b = Conv<{PADS}>(a, u) s = Add(a, b) r = Relu(s)
    c = Conv<{PADS}>(r, v) d = Add(r, c) e = Relu(d) y = Conv(e, w)"""


def test_a_residual_chain_goes_on_in_integers_after_a_float_sum(tmp_path, monkeypatch):
    def one_in_float(ranking, _budgets):
        return {u: own[1].choices for u, own in ranking.offers.items() if u.node.name == "kept"}

    monkeypatch.setattr("qwright.quantization.quantizer.allocate", one_in_float)
    model = convnet(RESIDUAL)
    result = qwright.quantize(model, data=IMAGES)
    fused = fused_operators(result, tmp_path)
    assert (fused.count("QLinearConv"), fused.count("QLinearAdd")) == (3, 1)
    assert fused.count("QuantizeLinear") == 2  # of the input, and of the float sum
    assert quality(model, result, NEW) > 27


def test_a_float_max_pool_is_not_run_on_quantized_values(tmp_path):
    model = convnet("[kept] a = Conv(x, w) p = MaxPool<kernel_shape = [2, 2]>(a) y = Conv(p, v)")
    fused = fused_operators(qwright.quantize(model, data=IMAGES, keep="kept"), tmp_path)
    assert fused.index("MaxPool") < fused.index("QuantizeLinear")


def test_a_residual_sum_is_not_fused_into_its_norm(tmp_path):
    model = parse(
        """g (float[N,S,64] x) => (float[N,S,64] y) {
            m = MatMul(x, w) t = Tanh(m) s = Add(t, x) y = LayerNormalization(s, b, b) }""",
        weights={"w": normal(64, 64), "b": normal(64)},
    )
    assert "SkipLayerNormalization" in fused_operators(model, tmp_path)
    assert "SkipLayerNormalization" not in fused_operators(qwright.quantize(model), tmp_path)


@pytest.mark.parametrize("costs", CPU.costs)
def test_a_finished_graph_is_priced_by_the_kernels_that_the_runtime_will_make(costs):
    def share(model, **options):
        graphs = [ir.from_proto(as_proto(x)) for x in (qwright.quantize(model, **options), model)]
        after, before = (
            graph_time(x.graph, Sizes(x, {"x": (1, 64, 40, 40)}), costs) for x in graphs
        )
        return after / before

    assert 0.3 < share(convnet(RESIDUAL), data=IMAGES) < 0.6
    assert share(convnet(RESIDUAL)) == 1  # the weights are dequantized as it loads
    assert share(DEPTHWISE, data=LARGE_IMAGES, ranges="static") > 1.1
