"""`quantize --target qnn`: every tensor gets a static range."""

import numpy as np
import onnx
import pytest

import qwright
from tests import backends
from tests.support import as_proto, fired, operators, parse, reasons, run, sqnr

QDQ = ("QuantizeLinear", "DequantizeLinear")
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def normal(*shape, spread=1.0):
    return (spread * RNG.standard_normal(shape)).astype(np.float32)


def attention(hidden="-3.4e38"):
    return parse(
        f"""g (int64[1,8] ids, int64[1,8] attention_mask) => (float[1,8,16] y)
        <float one = {{1}}, float hidden = {{{hidden}}}> {{
            e = Gather(table, ids)
            x = LayerNormalization(e, gain, shift)
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            kt = Transpose<perm = [0, 2, 1]>(k)
            scores = MatMul(q, kt)
            shown = Cast<to = 1>(attention_mask)  gone = Sub(one, shown)  bias = Mul(gone, hidden)
            masked = Add(scores, bias)
            p = Softmax(masked)
            mixed = MatMul(p, v)
            y = Add(mixed, x) }}""",
        weights={
            "table": normal(50, 16),
            "gain": 1 + normal(16, spread=0.1),
            "shift": normal(16, spread=0.1),
            **{name: normal(16, 16, spread=0.15) for name in ("wq", "wk", "wv")},
        },
    )


def sentences(count, length=8):
    mask = (np.arange(8) < length).astype(np.int64)[None]
    return [{"ids": RNG.integers(50, size=(1, 8)), "attention_mask": mask} for _ in range(count)]


def convnet():
    return parse(
        """g (float[1,4,8,8] x) => (float[1,5] y) <float zero = {0}, float six = {6}> {
            a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(a)
            c = Conv(r, v)  d = Clip(c, zero, six)
            m = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
            g = GlobalAveragePool(m)  f = Flatten(g)
            y = Gemm<transB = 1>(f, u, t) }""",
        weights={
            "w": normal(8, 4, 3, 3, spread=0.2),
            "b": normal(8),
            "v": normal(8, 8, 1, 1),
            "u": normal(5, 8),
            "t": normal(5),
        },
    )


def scaled_twice():
    """Each of the constants has the highest code of its own scale."""
    return parse(
        """g (float[1,4,8,8] x) => (float[1,4,8,8] y) <float one = {1}, float five = {5}> {
            t = Tanh(x)  a = Sub(one, t)  b = Mul(a, x)  y = Div(b, five) }"""
    )


def images(count):
    return [{"x": normal(1, 4, 8, 8)} for _ in range(count)]


def quantized(model, data, **options):
    return qwright.quantize(model, target="qnn", data=data, **options)


def error(model, result, feeds, runner=run):
    found, expected = (
        [r(m, feed)["y"] for feed in feeds] for r, m in ((runner, result), (run, model))
    )
    return sqnr(expected, np.array(found))


def code_types(result):
    graph = as_proto(result).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    found = (types[node.input[2]] for node in graph.node if node.op_type == QDQ[0])
    return {onnx.helper.tensor_dtype_to_np_dtype(dtype).name for dtype in found}


def test_each_node_is_a_whole_unit_and_takes_in_its_clamp():
    model = convnet()
    result = quantized(model, images(16))
    graph = as_proto(result).graph
    writers = {name: node.op_type for node in graph.node for name in node.output}
    for node in (node for node in graph.node if node.op_type in ("Conv", "Gemm", "MaxPool")):
        assert {writers[name] for name in node.input} == {QDQ[1]}
        assert [n.op_type for n in graph.node if node.output[0] in n.input] == [QDQ[0]]
    assert not {"Relu", "Clip"} & set(operators(result))
    assert error(model, result, images(8)) > 28


@pytest.mark.parametrize("activations", ["uint8", "int8", "uint16"])
def test_a_type_that_is_asked_for_is_the_only_one(activations):
    assert code_types(quantized(convnet(), images(8), activations=activations)) == {activations}


@pytest.mark.parametrize("loud, types", [(1, {"uint8"}), (300, {"uint8", "uint16"})])
def test_only_the_tensors_that_need_16_bits_get_them(loud, types):
    offset = np.float32([loud] + [0] * 15)
    model = parse(
        """g (float[32,16] x) => (float[32,16] y) {
            a = MatMul(x, w)  b = Add(a, offset)  c = Tanh(b)
            d = MatMul(c, v)  y = MatMul(d, w) }""",
        weights={"w": normal(16, 16, spread=0.2), "v": normal(16, 16), "offset": offset},
    )
    feeds = [{"x": normal(32, 16)} for _ in range(24)]
    result = quantized(model, feeds[:16])
    assert code_types(result) == types
    assert error(model, result, feeds[16:]) > 27


@pytest.mark.parametrize("hidden", ["-3.4e38", "-10000"])
def test_padding_is_hidden_though_no_sample_had_any(hidden):
    model = attention(hidden)
    result = quantized(model, sentences(16))
    assert fired(result)["clamp-mask"] == 1
    assert error(model, result, sentences(8, length=3)) > 23  # under 10 if the padding shows


def test_keep_leaves_a_node_in_float_with_the_reason():
    result = quantized(convnet(), images(8), keep="Gemm")
    assert reasons(result, "static") == "--keep matches it"
    graph = as_proto(result).graph
    (gemm,) = (node for node in graph.node if node.op_type == "Gemm")
    assert gemm.input[1] == "u"


@pytest.mark.parametrize(
    "options, message", [({"data": None}, "Give --data"), ({"ranges": "dynamic"}, "only static")]
)
def test_static_ranges_are_required(options, message):
    with pytest.raises(qwright.InputError, match=message):
        qwright.quantize(convnet(), target="qnn", **{"data": images(4)} | options)


def test_a_dynamic_dim_names_the_option():
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = Tanh(x) }")
    with pytest.raises(qwright.InputError, match="--dim n=N"):
        quantized(model, [{"x": normal(2, 4)}])
    assert QDQ[0] in operators(quantized(model, [{"x": normal(2, 4)}], dim={"n": 2}))


@pytest.mark.parametrize("activations", ["uint8", "uint16"])
def test_constants_with_equal_codes_and_other_scales_are_stored_apart(activations):
    graph = as_proto(quantized(scaled_twice(), images(16), activations=activations)).graph
    stored = {tensor.name for tensor in graph.initializer}
    reads = [node.input[:2] for node in graph.node if node.input[0] in stored]
    assert [len(set(column)) for column in zip(*reads, strict=True)] == [2, 2]


@pytest.mark.backend
@pytest.mark.parametrize("activations", [None, "uint16"])
@pytest.mark.parametrize(
    "build, feeds", [(convnet, images), (attention, sentences), (scaled_twice, images)]
)
def test_the_npu_runs_it_whole_and_right(build, feeds, activations):
    model = build()
    result = quantized(model, feeds(16), activations=activations)
    npu = backends.session(result, "qnn", optimized=False)
    assert [part.on_cpu for part in backends.assignment(npu)] == [False]
    assert error(model, result, feeds(3), lambda _, feed: {"y": npu.run(None, feed)[0]}) > 27
