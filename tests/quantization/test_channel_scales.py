"""AWQ's factors and where they are folded, float16 scales, 6 bits, and the exporter's notes."""

import numpy as np
import onnxruntime as ort
import pytest

import qwright
from qwright.kernels.blocks import BlockFormat
from qwright.quantization.algorithms import awq
from tests.support import as_proto, fired, parse, run, sqnr

RNG = np.random.default_rng(0)
WIDTH = 128


def normal(*shape):
    return RNG.standard_normal(shape).astype("f")


def uneven():
    return np.exp(1.5 * normal(WIDTH))


def feeds(count=6):
    return [{"x": normal(64, WIDTH)} for _ in range(count)]


def quantize(model, data=None, **options):
    return qwright.quantize(model, data=data, **{"to": "int4", "verify": False} | options)


def count(result, op_type):
    return [node.op_type for node in result.model.graph].count(op_type)


def quality(model, result, output="y"):
    (feed,) = feeds(1)
    return sqnr(run(model, feed)[output], run(result, feed)[output])


def without_awq(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(awq, "search_factors", lambda *_: None)
        return quantize(*arguments, cache=False)


NORMS = {
    "layer norm": "n = LayerNormalization(x, gain, bias)",
    "RMS norm": "n = SimplifiedLayerNormalization(x, gain)",
    "skip norm": "n = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gain)",
    "spelled out": "s = ReduceL2(x, last) d = Div(x, s) n = Mul(gain, d)",
}


def after_norm(norm, outputs=""):
    weights = {"gain": uneven(), "bias": normal(WIDTH) / 9, "last": np.array([-1])}
    return parse(
        f"""g (float[N,{WIDTH}] x) => (float[N,64] y{outputs}) {{
            {norm} q = MatMul(n, wq) k = MatMul(n, wk) y = Add(q, k) }}""",
        weights=weights | {"wq": normal(WIDTH, 64), "wk": normal(WIDTH, 64)},
    )


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norms_gain_takes_the_factors(norm, monkeypatch):
    model, data = after_norm(norm), feeds()
    result, plain = quantize(model, data), without_awq(monkeypatch, model, data)
    assert count(result, "Mul") == count(plain, "Mul")
    assert quality(model, result) > quality(model, plain) + 1
    assert "n" not in {value.name for node in result.model.graph for value in node.outputs}


def test_a_norm_that_something_else_reads_keeps_its_gain():
    model = after_norm(NORMS["layer norm"], f", float[N,{WIDTH}] n")
    result = quantize(model, feeds())
    assert count(result, "Mul") == 1
    assert quality(model, result, "n") > 100 and quality(model, result) > 22


@pytest.mark.parametrize(("outputs", "extra"), [("", 0), (f", float[N,{WIDTH}] up", 1)])
def test_a_gated_product_takes_the_factors_unless_something_else_reads_it(outputs, extra):
    weights = {"wg": normal(WIDTH, WIDTH) / 8, "wd": normal(WIDTH, 64)}
    model = parse(
        f"""g (float[N,{WIDTH}] x) => (float[N,64] y{outputs}) {{
            g = MatMul(x, wg) gate = Sigmoid(g) up = MatMul(x, wu) p = Mul(gate, up)
            y = MatMul(p, wd) }}""",
        weights=weights | {"wu": normal(WIDTH, WIDTH) * uneven()},
    )
    result = quantize(model, feeds(), effort="low")
    names = {value.name for node in result.model.graph for value in node.outputs}
    assert count(result, "Mul") == 1 + extra and ("p" in names) == bool(extra)
    assert quality(model, result) > 18
    layers = qwright.compare(model, result.model, data=feeds(2), layers=True).layers
    assert min(layer.total_db for layer in layers.layers) > 15


def test_even_inputs_get_no_factors():
    weight, form = normal(WIDTH, 64), BlockFormat(4, 32, False)
    assert awq.search_factors(np.ones(WIDTH), awq.row_energy(weight), weight, form) is None
    assert awq.search_factors(np.zeros(WIDTH), awq.row_energy(weight), weight, form) is None


def product(weight):
    text = f"g (float[N,{WIDTH}] x) => (float[N,{weight.shape[1]}] y) {{ y = MatMul(x, w) }}"
    return parse(text, weights={"w": weight})


@pytest.mark.parametrize(("size", "dtype"), [(1, "float16"), (1e-9, "float32"), (1e9, "float32")])
def test_scales_are_stored_in_float16_if_it_holds_them(size, dtype):
    model = product(normal(WIDTH, 512) * np.float32(size))
    result = quantize(model)
    assert result.model.graph.initializers["w_scales"].const_value.numpy().dtype == dtype
    assert count(result, "Cast") == (dtype == "float16")
    assert quality(model, result) > 21


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize("bits", [None, 7])
@pytest.mark.parametrize("then", [None, "optimize", "fp16"])
def test_float16_scales_are_read_rightly_by_a_plain_session(level, bits, then):
    model, (feed,) = product(normal(WIDTH, 1024) / 9), feeds(1)
    result = quantize(model, feeds(), max_size=bits and WIDTH * 1024 * bits / 8e6)
    if then == "optimize":
        size, result = result.report.after.bytes, qwright.optimize(result.model)
        assert result.report.after.bytes <= size
    elif then:
        result = qwright.quantize(result.model, to=then)
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    (found,) = ort.InferenceSession(as_proto(result).SerializeToString(), options).run(None, feed)
    assert sqnr(run(model, feed)["y"], found) > (30 if bits else 20)


def test_a_product_with_float16_scales_can_be_raised_to_a_dq():
    model = product(normal(WIDTH, 1024))
    result = qwright.optimize(quantize(model).model, allow="raise-qoperators")
    assert [node.op_type for node in result.model.graph] == ["DequantizeLinear", "MatMul"]
    assert quality(model, result) > 21


def test_one_tiny_column_keeps_its_accuracy():
    weight = normal(WIDTH, 512)
    weight[:, 3] *= 1e-9
    model, (feed,) = product(weight), feeds(1)
    assert sqnr(*(run(m, feed)["y"][:, 3] for m in (model, quantize(model)))) > 18


@pytest.mark.parametrize(
    ("options", "scheme"),
    [({}, "int6"), ({"symmetric": True}, "int4"), ({"target": "onnx"}, "int4")],
)
def test_a_size_goal_buys_6_bits_as_two_products(options, scheme):
    model = product(normal(WIDTH, 512))
    result = quantize(model, feeds(), max_size=WIDTH * 512 * 7 / 8e6, **options)
    assert fired(result) == {f"{scheme}-blocked": 1}
    assert (quality(model, result) > 32) == (scheme == "int6")
    if scheme == "int6":
        nodes = [node for node in result.model.graph if node.op_type == "MatMulNBits"]
        assert [node.attributes["bits"].value for node in nodes] == [4, 2]
        (feed,) = feeds(1)
        assert sqnr(run(model, feed)["y"], run(result, feed, optimized=True)["y"]) > 31


@pytest.mark.parametrize("width", [96, 192, 200])
def test_a_tied_table_in_6_bits_is_stored_once(width):
    model = parse(
        f"""g (int64[N] ids) => (float[N,{width}] rows, float[N,400] y) {{
            rows = Gather(w, ids) t = Transpose(w) y = MatMul(rows, t) }}""",
        weights={"w": normal(400, width)},
    )
    data = [{"ids": RNG.integers(400, size=50)} for _ in range(4)]
    result = quantize(model, data, max_size=400 * -(-width // 32) * 32 * 7.6 / 8e6)
    assert fired(result) == {"int6-blocked": 1, "int6-blocked-table": 1}
    expected, found = (run(m, data[0], optimized=True) for m in (model, result))
    assert all(sqnr(expected[name], found[name]) > 28 for name in ("rows", "y"))


@pytest.mark.parametrize("bits", [4.8, 5.5, 7])
def test_a_size_goal_is_met_within_one_percent(bits):
    body = " ".join(f"p{i} = MatMul(x, w{i})" for i in range(48))
    terms = ", ".join(f"p{i}" for i in range(48))
    model = parse(
        f"g (float[N,{WIDTH}] x) => (float[N,256] y) {{ {body} y = Sum({terms}) }}",
        weights={f"w{i}": normal(WIDTH, 256) * np.float32(1 + i / 9) for i in range(48)},
    )
    goal = 48 * WIDTH * 256 * bits / 8
    result = quantize(model, feeds(), max_size=goal / 1e6)
    assert 0.99 * goal <= result.report.after.bytes <= goal
    assert max(len(node.outputs[0].name) for node in result.model.graph) < 30


@pytest.mark.parametrize("goal", [None, 1])
def test_an_exporters_notes_do_not_count_against_a_size_goal(goal):
    model = as_proto(after_norm(NORMS["layer norm"]))
    model.graph.node[-1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value="x" * 9000)
    model.graph.node[-1].metadata_props.add(key="owner", value="me")
    result = quantize(model, max_size=goal)
    keys = {key for node in result.model.graph for key in node.metadata_props}
    assert "owner" in keys and ("pkg.torch.onnx.stack_trace" in keys) == (goal is None)
    assert any("took 9.0 kB" in note for note in result.report.notes) == bool(goal)
