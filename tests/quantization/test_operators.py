"""Each operator's weights, in every format."""

import numpy as np
import onnx
import pytest

import qwright
from tests.support import as_proto, fired, operators, parse, reasons, run, sqnr


def normal(*shape, seed=0, fan=1):
    return np.random.default_rng([seed, *shape]).normal(0, fan**-0.5, shape).astype("f")


def model_of(body, x, y, dtype="float", inputs="", **weights):
    graph = f"g ({dtype}{list(x)} x {inputs}) => ({dtype}{list(y)} y) {{ {body} }}"
    return parse(graph, weights=weights, opset=17)


def recurrent(name, gates, hidden, options="", outputs="y", y=None, directions=1):
    rows = gates * hidden
    return model_of(
        f"{outputs} = {name}<hidden_size = {hidden} {options}>(x, w, r, b)",
        (12, 2, 96),
        y or (12, directions, 2, hidden),
        w=normal(directions, rows, 96, fan=96),
        r=normal(directions, rows, hidden, fan=hidden),
        b=normal(directions, 2 * rows, fan=100),
    )


def einsum(equation, x, w, y, order="x, w"):
    return model_of(f'y = Einsum<equation = "{equation}">({order})', x, y, w=normal(*w))


def attention(options="", inputs="", **weights):
    body = f"y = com.microsoft.Attention<num_heads = 4 {options}>(x, w, b {inputs})"
    weights |= {"w": normal(128, 384, fan=128), "b": normal(384, fan=100)}
    return model_of(body, (2, 9, 128), (2, 9, 128), **weights)


def product(body, x=(3, 9, 128), y=(3, 9, 192), **options):
    return model_of(body, x, y, **{"w": normal(128, 192)} | options)


def convolution(body, y=(1, 64, 8, 8), **weights):
    return model_of(body, (1, 64, 8, 8), y, **{"w": normal(64, 64, 3, 3)} | weights)


PADS = "pads = [1, 1, 1, 1]"
INTEGER, FLOAT = "MatMulInteger", None
# Each with the operator that multiplies integers for it without data.
CASES = {
    "LSTM": (recurrent("LSTM", 4, 128), "DynamicQuantizeLSTM"),
    "LSTM both ways": (
        recurrent("LSTM", 4, 128, ', direction = "bidirectional"', directions=2),
        "DynamicQuantizeLSTM",
    ),
    "LSTM's last state": (
        recurrent("LSTM", 4, 128, outputs='"", y', y=(1, 2, 128)),
        "DynamicQuantizeLSTM",
    ),
    "small LSTM": (recurrent("LSTM", 4, 96), FLOAT),
    "GRU": (recurrent("GRU", 3, 128), FLOAT),
    "RNN": (recurrent("RNN", 1, 128), FLOAT),
    "Einsum to heads": (einsum("abc,cde->abde", (2, 9, 128), (128, 4, 48), (2, 9, 4, 48)), INTEGER),
    "Einsum from heads": (
        einsum("adbc,cde->aeb", (2, 4, 9, 32), (32, 4, 192), (2, 192, 9)),
        INTEGER,
    ),
    "Einsum, weight first": (
        einsum("oc,...c", (2, 9, 128), (192, 128), (2, 9, 192), "w, x"),
        INTEGER,
    ),
    "Einsum by head": (einsum("bhc,hcd->bhd", (18, 4, 128), (4, 128, 48), (18, 4, 48)), FLOAT),
    "Attention": (attention(", unidirectional = 1"), "QAttention"),
    "Attention with a bias": (attention("", ', "", "", p', p=normal(1, 4, 9, 9)[:, :1]), FLOAT),
    "left": (product("y = MatMul(w, x)", (3, 192, 9), (3, 128, 9)), INTEGER),
    "left of a vector": (product("y = MatMul(w, x)", (192,), (128,)), INTEGER),
    "left of a Gemm": (
        product("y = Gemm<transA = 1, alpha = 2.0>(w, x, c)", (128, 9), (192, 9), c=normal(9)),
        INTEGER,
    ),
    "rank 3": (product("y = MatMul(x, w)", w=normal(3, 128, 192)), FLOAT),
    "rank 3, transposed": (
        product("t = Transpose<perm = [2, 0, 1]>(w) y = MatMul(x, t)", w=normal(128, 192, 3)),
        FLOAT,
    ),
    "FusedMatMul": (
        product(
            "y = com.microsoft.FusedMatMul<transA = 1, transB = 1, alpha = 0.5>(x, w)",
            x=(3, 128, 9),
            w=normal(192, 128),
        ),
        INTEGER,
    ),
    "FusedGemm": (
        product(
            'y = com.microsoft.FusedGemm<activation = "Elu", activation_alpha = 0.4>(x, w, c)',
            (9, 128),
            (9, 192),
            c=normal(192),
        ),
        INTEGER,
    ),
    "Split": (
        product(
            "a, b = Split<axis = 1>(w) p = MatMul(x, a) q = MatMul(x, b) y = Sub(p, q)",
            w=normal(128, 384),
        ),
        INTEGER,
    ),
    "Slice and Concat": (
        product(
            "a = Slice(w, zero, half) c = Concat<axis = 0>(a, v) y = MatMul(x, c)",
            v=normal(64, 192),
            zero=np.array([0]),
            half=np.array([64]),
        ),
        INTEGER,
    ),
    "Reshape": (
        product("r = Reshape(w, s) y = MatMul(x, r)", w=normal(128 * 192), s=np.array([128, -1])),
        INTEGER,
    ),
    "float64": (
        product(
            "t = Transpose(w) y = MatMul(x, t)", dtype="double", w=normal(192, 128).astype("d")
        ),
        INTEGER,
    ),
    "LoRA": (
        product(
            "d = MatMul(a, b) s = Add(w, d) y = MatMul(x, s)", a=normal(128, 4), b=normal(4, 192)
        ),
        INTEGER,
    ),
    "Reshape of an input": (
        product(
            "r = Reshape(w, s) y = MatMul(x, r)",
            inputs=", float[24576] w",
            w=normal(128 * 192),
            s=np.array([128, -1]),
        ),
        INTEGER,
    ),
    "Einsum that broadcasts": (einsum("ihj,hjk->ik", (9, 3, 128), (1, 128, 192), (9, 192)), FLOAT),
    "batch moved inside": (
        product("t = Transpose<perm = [1, 0, 2]>(x) y = MatMul(t, w)", y=(9, 3, 192)),
        INTEGER,
    ),
    "Conv and ConvTranspose": (
        convolution(f"a = Conv<{PADS}>(x, w) y = ConvTranspose<{PADS}>(a, w)"),
        FLOAT,
    ),
    "among the inputs": (product("y = MatMul(x, w)", inputs=", float[128,192] w"), INTEGER),
    "Conv": (convolution(f"y = Conv<{PADS}>(x, w)"), FLOAT),
    "shared Conv": (
        convolution(f"a = Conv<{PADS}>(x, w) r = Relu(a) y = Conv<{PADS}>(r, w)"),
        FLOAT,
    ),
    "ConvTranspose": (convolution(f"y = ConvTranspose<{PADS}>(x, w)"), FLOAT),
    "FusedConv": (
        convolution(
            f'y = com.microsoft.FusedConv<{PADS}, activation = "Clip",'
            " activation_params = [-30.0, 40.0]>(x, w, b, x)",
            b=normal(64),
        ),
        FLOAT,
    ),
}
KERNELS = {"MatMulInteger", "DynamicQuantizeLSTM", "QAttention"}
cases = pytest.mark.parametrize("name", CASES)


def feeds(model, count=12, seed=1, rank=None):
    """With a `rank`, the values along the last axis are correlated, as real ones are."""
    declared = model.graph.input[0].type.tensor_type
    *positions, last = (dim.dim_value for dim in declared.shape.dim)
    mixing = normal(rank, last, fan=rank) if rank else np.eye(last)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    found = (normal(*positions, len(mixing), seed=seed + i) @ mixing for i in range(count))
    return [{"x": x.astype(dtype)} for x in found]


def quality(model, result, feed, optimized=True):
    return sqnr(run(model, feed)["y"], run(result, feed, optimized=optimized)["y"])


def share(model, result):
    return as_proto(result).ByteSize() / model.ByteSize()


@cases
@pytest.mark.parametrize("has_data", [False, True])
def test_int8_takes_a_quarter_of_the_size(name, has_data):
    (model, kernel), (unseen, *data) = CASES[name], feeds(CASES[name][0])
    result = qwright.quantize(model, data=data if has_data else None)
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert share(model, result) < 0.3 and not result.report.weights_left_float
    assert min(quality(model, result, unseen, each) for each in (False, True)) > 28
    assert has_data or KERNELS & set(operators(result)) == {kernel} - {FLOAT}


@cases
@pytest.mark.parametrize(
    ("options", "size", "decibels"),
    [
        ({"to": "int4"}, 0.2, 15),
        ({"to": "int4", "symmetric": True, "block_size": 16, "target": "onnx"}, 0.23, 15),
        ({"to": "int2"}, 0.15, 2),
        ({"target": "webgpu"}, 0.32, 32),
        ({"to": "fp16"}, 0.52, 50),
    ],
    ids=str,
)
def test_other_formats(name, options, size, decibels):
    model = CASES[name][0]
    result = qwright.quantize(model, verify=False, **options)
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert share(model, result) < size
    assert quality(model, result, feeds(model)[0]) > decibels


@pytest.mark.parametrize(
    "name", ["LSTM", "GRU", "Einsum to heads", "Einsum by head", "Attention", "rank 3", "Conv"]
)
def test_gptq_beats_rounding_to_nearest(name):
    model = CASES[name][0]
    unseen, *data = feeds(model, 24, rank=6)
    if name == "Conv":
        mixing = normal(64, 6)
        unseen, *data = (
            {"x": np.tensordot(mixing, normal(6, 8, 8, seed=i), 1)[None]} for i in range(24)
        )
    options = {"to": "int4", "effort": "low", "verify": False}
    fitted, plain = (qwright.quantize(model, data=given, **options) for given in (data, None))
    assert quality(model, fitted, unseen) > quality(model, plain, unseen) + 2


def test_gptq_does_not_overfit_a_few_uncorrelated_rows():
    model = product("y = MatMul(x, w)")
    unseen, *data = feeds(model, 3)
    fitted, plain = (qwright.quantize(model, data=x, to="int4", verify=False) for x in (data, None))
    assert quality(model, fitted, unseen) > quality(model, plain, unseen) - 0.3


@pytest.mark.parametrize("name", ["LSTM", "Einsum to heads", "Attention", "left"])
def test_the_search_gives_up_an_integer_kernel_for_a_goal(name):
    model = CASES[name][0]
    unseen, *data = feeds(model, 17)
    goal = quality(model, qwright.quantize(model, data=data, ranges="dynamic"), unseen) + 1.5
    result = qwright.quantize(model, data=data, min_sqnr=goal)
    assert fired(result)["int8-weight"] == 1 and quality(model, result, unseen) > goal


def test_a_fused_convolution_gets_an_integer_kernel_unless_it_is_kept():
    model = CASES["FusedConv"][0]
    assert fired(qwright.quantize(model, data=feeds(model))).keys() >= {
        "int8-static",
        "unfuse-layer",
    }
    with pytest.raises(qwright.InputError, match="nothing to quantize"):
        qwright.quantize(model, keep="FusedConv")


@pytest.mark.parametrize("to", ["int8", "int4"])
def test_fused_embeddings(to):
    model = parse(
        """g (int32[2,9] ids, int32[2,9] types) => (float[2,9,128] y) {
            y, n = com.microsoft.EmbedLayerNormalization(ids, types, w, p, t, gain, bias) }""",
        weights={"w": normal(500, 128), "p": normal(64, 128), "t": normal(2, 128)}
        | {"gain": np.ones(128, "f"), "bias": np.zeros(128, "f")},
    )
    ids = np.random.default_rng(0).integers(0, 500, (9, 2, 9), "i4")
    unseen, *data = ({"ids": each, "types": each % 2} for each in ids)
    result = qwright.quantize(model, data=data, to=to)
    assert share(model, result) < 0.28
    assert quality(model, result, unseen) > {"int8": 38, "int4": 19}[to]


def test_an_lstm_with_one_weight_kept_has_no_kernel():
    model = recurrent("LSTM", 4, 128)
    model.graph.node.insert(0, onnx.helper.make_node("Identity", ["r"], ["same"]))
    model.graph.node[1].input[2] = "same"
    result = qwright.quantize(model, keep="^r$", skip="remove-identity")
    assert "LSTM" in operators(result) and fired(result) == {"int8-weight": 1}
    assert quality(model, result, feeds(model)[0]) > 35


def test_a_layer_that_the_npu_lacks_is_still_stored_narrow():
    model = recurrent("GRU", 3, 128)
    result = qwright.quantize(model, data=feeds(model), target="qnn")
    assert share(model, result) < 0.3 and "no quantized form of GRU" in reasons(result, "static")


@pytest.mark.parametrize("to", ["int8", "fp16"])
def test_only_weights_leave_the_inputs(to):
    inputs = ", float[128,192] w, float[3,9,192] gain"
    model = product("p = MatMul(x, w) y = Mul(p, gain)", inputs=inputs, gain=normal(3, 9, 192))
    result = qwright.quantize(model, to=to)
    assert [value.name for value in result.model.graph.inputs] == ["x", "gain"]
    assert any("1 weight among its inputs" in note for note in result.report.notes)
    assert [(w.name, "override" in w.reason) for w in result.report.weights_left_float] == [
        ("gain", True)
    ]


def test_a_weight_that_the_samples_feed_stays_an_input():
    model = CASES["among the inputs"][0]
    with pytest.raises(qwright.InputError, match="override"):
        qwright.quantize(model, data=[feed | {"w": normal(128, 192)} for feed in feeds(model)])


def test_float64_past_the_range_of_float32_stays():
    model = product("y = MatMul(x, w)", dtype="double", w=normal(128, 192).astype("d") * 1e60)
    with pytest.raises(qwright.InputError, match="float64"):
        qwright.quantize(model)


def with_function(call, function, dtype="float", **weights):
    return parse(
        f"""g ({dtype}[9,128] x) => ({dtype}[9,192] y) {{ {call} }}
        <domain: "local", opset_import: ["" : 21]> {function}""",
        weights=weights,
    )


def test_a_weight_that_is_passed_to_a_function():
    model = with_function(
        "y = local.f(x, w)", "f (a, b) => (c) { c = MatMul(a, b) }", w=normal(128, 192)
    )
    result = qwright.quantize(model)
    assert share(model, result) < 0.3 and quality(model, result, feeds(model)[0]) > 30


def test_a_float64_lookup_in_a_function_keeps_its_indices():
    table = ",".join(map(str, normal(4 * 192)))
    model = with_function(
        "i = ArgMax<axis = 1, keepdims = 0>(x) k = Mod(i, four) y = local.f(k)",
        f"f (i) => (r) {{ t = Constant<value = double[4,192] {{{table}}}>() r = Gather(t, i) }}",
        "double",
        four=np.int64(4),
    )
    assert quality(model, qwright.quantize(model), feeds(model)[0]) > 38


@pytest.mark.parametrize("has_data", [False, True])
@pytest.mark.parametrize(
    "first",
    [
        "a, b = Split<axis = 1>(k) p = MatMul(x, a) q = MatMul(x, b) h = Sub(p, q)",
        'f = com.microsoft.FusedGemm<activation = "Relu">(x, k) h, unused = Split<axis = 1>(f)',
    ],
    ids=["Split", "FusedGemm"],
)
def test_a_kept_weight_is_neither_folded_nor_unfused(first, has_data):
    model = product(f"{first} y = MatMul(h, w)", (9, 128), (9, 192), k=normal(128, 256))
    report = qwright.quantize(model, keep="^k$", data=feeds(model) if has_data else None).report
    assert [(x.name, x.reason) for x in report.weights_left_float] == [("k", "--keep matches it")]
    assert not any("keep" in text or "in float" in text for text in report.warnings)


def test_optimize_leaves_a_small_weight_packed():
    model = model_of("y = Conv(x, w)", (1, 16, 8, 8), (1, 16, 6, 6), w=normal(16, 16, 3, 3))
    result = qwright.quantize(model, to="int4")
    assert as_proto(qwright.optimize(result.model)).ByteSize() <= as_proto(result).ByteSize()
