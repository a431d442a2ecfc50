"""Blocked weights with data: GPTQ, wider layers, and decoders as people export them."""

import weakref

import numpy as np
import pytest

import qwright
from qwright.graph import cutting
from qwright.quantization.calibration.hessians import HessianSums
from qwright.runtime.taps import Taps
from tests.quantization.decoders import VOCABULARY, WIDTH, decoder, prompts
from tests.support import as_proto, fired, parse, run, sqnr

RNG = np.random.default_rng(0)
targets = pytest.mark.parametrize("target", ["cpu", "onnx"])


def quantize(model, data=None, to="int4", **options):
    return qwright.quantize(model, data=data, to=to, **{"verify": False} | options)


def normal(*shape):
    return RNG.standard_normal(shape).astype("f")


def correlated(width, count=8):
    mixing = normal(5, width)
    return [{"x": normal(40, 5) @ mixing + normal(40, width) / 10} for _ in range(count)]


def quality(model, result, feed, output="y"):
    return sqnr(run(model, feed)[output], run(result, feed)[output])


@pytest.mark.parametrize("to", ["int2", "int4", "int8"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("transposed", [0, 1])
def test_data_beats_no_data(to, symmetric, transposed):
    model = parse(
        f"g (float[N,75] x) => (float[N,40] y) {{ y = Gemm<transB={transposed}>(x, w) }}",
        weights={"w": normal(40, 75) if transposed else normal(75, 40)},
    )
    unseen, *data = correlated(75)
    options = {"to": to, "weight_only": True, "symmetric": symmetric, "effort": "low"}
    fitted, plain = (quantize(model, given, target="onnx", **options) for given in (data, None))
    assert quality(model, fitted, unseen) > quality(model, plain, unseen) + 4


@pytest.mark.parametrize("value", [0, 1e-30, 1e30, np.nan])
def test_useless_data_does_no_harm(value):
    model = parse(
        "g (float[N,64] x) => (float[N,40] y) { y = MatMul(x, w) }", weights={"w": normal(64, 40)}
    )
    result = quantize(model, [{"x": np.full((4, 64), value, "f")}])
    assert quality(model, result, {"x": normal(9, 64)}) > 17
    assert any("'x' holds only" in x for x in result.report.warnings) == (not value > 0)


def test_only_the_sensitive_layer_gets_more_bits():
    body = " ".join(f"p{i} = MatMul(x, w{i})" for i in range(24))
    terms = ", ".join("loud" if i == 7 else f"p{i}" for i in range(24))
    model = parse(
        f"g (float[N,32] x) => (float[N,32] y) {{ {body} loud = Mul(p7, gain) y = Sum({terms}) }}",
        weights={f"w{i}": normal(32, 32) for i in range(24)} | {"gain": np.float32(30)},
    )
    result = quantize(model, correlated(32))
    assert fired(result) == {"int4-blocked": 23, "int8-blocked": 1}
    assert "w7_int8" in result.model.graph.initializers
    assert fired(quantize(model, correlated(32), effort="low")) == {"int4-blocked": 24}


def test_layers_in_a_loop_a_function_and_behind_a_transposed_input():
    values = ",".join(map(str, normal(32 * 32) / 6))
    model = parse(
        f"""g (float[N,32] x) => (float[N,32] y, float[N,32] x) {{
            a = Loop(n, "", x) <body = b (int64 i, bool c, float[N,32] h)
                => (bool d, float[N,32] next) {{ d = Identity(c) next = MatMul(h, w) }}>
            b = local.f(a) t = Transpose(b) y = Gemm<transA=1>(t, v)
        }}
        <domain: "local", opset_import: ["" : 21]>
        f (p) => (q) {{ k = Constant<value = float[32,32] {{{values}}}>() q = MatMul(p, k) }}""",
        weights={"w": normal(32, 32) / 6, "v": normal(32, 32), "n": np.int64(2)},
    )
    unseen, *data = correlated(32)
    result = quantize(model, data)
    assert sum(fired(result).values()) == 3
    assert quality(model, result, unseen) > quality(model, quantize(model), unseen)


@targets
@pytest.mark.parametrize("form", [{}, {"merged": True}, {"dtype": "f2"}], ids=str)
def test_a_decoder(target, form, tmp_path):
    model, output = decoder(**form), tmp_path / "out.onnx"
    fitted = quantize(model, prompts(**form), target=target, output=output)
    plain = quantize(model, target=target)
    for past in (0, 5):
        (feed,) = prompts(1, seed=1, past=past, **form)
        assert quality(model, output, feed, "logits") > quality(model, plain, feed, "logits") > 15
        assert sqnr(run(model, feed)["logits"], run(output, feed, optimized=True)["logits"]) > 15
    initializers = as_proto(output).graph.initializer
    tables = [t for t in initializers if VOCABULARY in t.dims and np.prod(t.dims) > 8 * VOCABULARY]
    assert len(tables) == 1
    assert sum(n for rule, n in fired(fitted).items() if "blocked" in rule) == 10 * (
        1 + ("merged" in form)
    )
    shapes = qwright.infer_shapes(output).report.shapes
    assert shapes.resolved == len(shapes.tensors), shapes.lost
    assert qwright.optimize(output, target=target, verify=False).report.after.nodes


@pytest.mark.parametrize("form", [{"merged": True}, {"last_only": True}, {"square_mask": True}])
def test_language_figures(form):
    model, (judged, *data) = decoder(**form), prompts(12, **form)
    result = quantize(model, data, eval_data=[judged], verify=True)
    a, b = (run(m, judged, optimized=True)["logits"].astype(float) for m in (model, result))
    a, b = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in (a, b))
    figures = result.report.verification.language
    assert figures.positions == a.shape[1]
    assert figures.kl_divergence == pytest.approx((np.exp(a) * (a - b)).sum(-1).mean(), rel=0.05)
    assert figures.top1_agreement == (a.argmax(-1) == b.argmax(-1)).mean()
    assert (figures.perplexity_after is None) == ("last_only" in form)
    for summary in (result.report.before, result.report.after):
        assert summary.prompt_tokens_per_second > 0 and summary.decoding_tokens_per_second > 0


def test_a_decoder_with_contrib_operators(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_BYTES", 1)
    model = parse(
        """g (int64[B,S] input_ids, int64[B,T] attention_mask,
              float[B,2,P,16] past_key, float[B,2,P,16] past_value)
            => (float[B,S,96] logits, float[B,2,T,16] present_key, float[B,2,T,16] present_value) {
            sums = ReduceSum<keepdims=0>(attention_mask, axes) less = Sub(sums, one)
            lengths = Cast<to=6>(less) shape = Shape(attention_mask) size = Gather(shape, one)
            total = Cast<to=6>(size) h = Gather(table, input_ids) qkv = MatMul(h, w)
            a, present_key, present_value = com.microsoft.GroupQueryAttention
                <num_heads=4, kv_num_heads=2>(qkv, "", "", past_key, past_value, lengths, total)
            o = MatMul(a, v) n = com.microsoft.SkipSimplifiedLayerNormalization(o, h, gain)
            head = Transpose(table) logits = MatMul(n, head)
        }""",
        weights={"table": normal(96, 64) / 4, "w": normal(64, 128) / 8, "v": normal(64, 64) / 8}
        | {"gain": np.ones(64, "f"), "one": np.int64(1), "axes": np.array([1])},
    )
    empty = dict.fromkeys(("past_key", "past_value"), np.zeros((1, 2, 0, 16), "f"))
    data = [{n: feed[n] for n in ("input_ids", "attention_mask")} | empty for feed in prompts()]
    report = quantize(model, data, verify=True).report
    assert report.after.operators["com.microsoft.MatMulNBits"] == 3
    assert 0 < report.verification.language.kl_divergence < 0.05
    assert report.after.decoding_tokens_per_second > 0


def test_a_long_prompt_is_cut_short_to_probe_with_a_square_mask():
    model, data = decoder(square_mask=True), prompts(20, square_mask=True)[-2:]
    assert quality(model, quantize(model, data), data[0], "logits") > 20


@targets
@pytest.mark.parametrize("data", [None, prompts()], ids=["no data", "data"])
def test_the_same_bytes_whether_streamed_or_saved_later(target, data, tmp_path):
    first, second = tmp_path / "first.onnx", tmp_path / "second.onnx"
    quantize(decoder(), data, target=target, output=first)
    quantize(decoder(), data, target=target).save(second)
    assert first.read_bytes() == second.read_bytes()
    assert set(tmp_path.iterdir()) == {first, second}


@pytest.mark.parametrize("merged", [False, True])
def test_many_parts_give_the_same_model_as_one(merged, monkeypatch):
    model, data = decoder(merged=merged), prompts(merged=merged)
    whole = quantize(model, data)
    monkeypatch.setattr(cutting, "PIECE_BYTES", 1)
    cut = quantize(model, data)
    assert as_proto(cut).graph.node == as_proto(whole).graph.node
    assert quality(whole, cut, data[0], "logits") > 50


def most_alive(kind, monkeypatch):
    """A list that gains, whenever one is made, the number of this class's objects."""
    alive, counts, original = weakref.WeakSet(), [], kind.__init__

    def counting(self, *args):
        alive.add(self)
        counts.append(len(alive))
        original(self, *args)

    monkeypatch.setattr(kind, "__init__", counting)
    return counts


def test_one_parts_session_and_hessians_are_alive_at_a_time(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_BYTES", 4 * WIDTH**2)
    sessions, hessians = most_alive(Taps, monkeypatch), most_alive(HessianSums, monkeypatch)
    quantize(decoder(square_mask=True), prompts(4, square_mask=True))  # which writes no more text
    assert len(sessions) >= 9 and max(sessions) == 1
    assert len(hessians) >= 7 and max(hessians) == 1


@pytest.mark.parametrize(("dtype", "to"), [("f2", "int4"), ("f4", "int4,fp16")])
def test_float16_scales_are_read_rightly_inside_an_if(dtype, to):
    model, feed = decoder(merged=True, dtype=dtype), prompts(1, merged=True, dtype=dtype)[0]
    found = run(qwright.quantize(model, to=to), feed, optimized=True)["logits"]
    assert sqnr(run(model, feed)["logits"], found) > 25


def test_verification_reports_a_kernel_that_is_worse_than_true_float16():
    model, data = decoder(merged=True), prompts(1, merged=True)
    result = qwright.quantize(model, to="int4,fp16", accuracy_level=4, data=data)
    real = sqnr(run(model, data[0])["logits"], run(result, data[0], optimized=True)["logits"])
    assert result.report.verification.outputs[0].sqnr_db == pytest.approx(real, abs=3)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize(("offset", "shifts"), [(300, 1), (0, 0)])
def test_a_loud_steady_input_is_centred(offset, shifts, target):
    rng = np.random.default_rng(0)
    weights = {"w": rng.standard_normal((64, 32), "f"), "c": rng.standard_normal(32, "f")}
    graph = "g (float[N,64] x) => (float[N,32] y) { y = Gemm<alpha = 2.0>(x, w, c) }"
    rows = rng.standard_normal((9, 64, 64), "f") + np.float32(offset) * (np.arange(64) % 32 == 0)
    model, (unseen, *data) = parse(graph, weights=weights), [{"x": x} for x in rows]
    result = qwright.quantize(model, to="int8", weight_only=True, data=data, target=target)
    expected, found = (run(m, unseen, optimized=True)["y"] for m in (model, result))
    assert [node.op_type for node in result.model.graph].count("Sub") == shifts
    assert sqnr(expected - expected.mean(axis=0), found - expected.mean(axis=0)) > 38
