import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qwright
from qwright.quantization.algorithms.gptq import Gptq
from qwright.quantization.algorithms.rtn import column_scales, round_columns
from qwright.quantization.calibration.ranges import choose_range
from qwright.quantization.calibration.statistics import ChannelStatistics
from tests.support import as_proto, fired, operators, parse, run, sqnr

PADS = "pads = [1, 1, 1, 1]"


def normal(*shape, seed=0, spread=1.0):
    return np.random.default_rng([seed, *shape]).normal(0, spread, shape).astype("f")


def quality(model, result, feed):
    return sqnr(run(model, feed)["y"], run(result, feed, optimized=True)["y"])


def fused_operators(result, tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, str(tmp_path / "fused.onnx")
    ort.InferenceSession(as_proto(result).SerializeToString(), options)
    return operators(tmp_path / "fused.onnx")


def initializers(result, dtype):
    tensors = map(onnx.numpy_helper.to_array, as_proto(result).graph.initializer)
    return [array for array in tensors if array.dtype == dtype]


def convnet(body, opset=21, **weights):
    shapes = {"w": (8, 8, 3, 3), "v": (8, 8, 3, 3), "depthwise": (8, 1, 3, 3), "b": (8,)}
    weights = {
        name: normal(*s, seed=len(name) + ord(name[0]), spread=0.2) for name, s in shapes.items()
    } | weights
    weights |= {"zero": np.float32(0), "six": np.float32(6)}
    graph = f"g (float[N,8,12,12] x) => (float[N,?,?,?] y) {{ {body} }}"
    return parse(graph, weights=weights, opset=opset)


def dense(body="y = MatMul(x, w)", inputs="float[N,S,64] x", **weights):
    return parse(
        f"g ({inputs}) => (float[N,S,?] y) {{ {body} }}", weights={"w": normal(64, 96)} | weights
    )


IMAGES, NEW_IMAGES = {"x": normal(16, 8, 12, 12)}, {"x": normal(4, 8, 12, 12, seed=1)}
ROWS, NEW_ROWS = {"x": normal(16, 20, 64)}, {"x": normal(4, 20, 64, seed=1)}


@pytest.mark.parametrize(
    ("body", "kernels"),
    [
        (f"c = Conv<{PADS}>(x, w, b) r = Relu(c) y = Conv<strides = [2, 2]>(r, v)", []),
        ("c = Conv(x, w) r = Clip(c, zero, six) y = Conv<group = 8>(r, depthwise, b)", []),
        ("c = Conv<dilations = [2, 2]>(x, w) r = Relu(c) y = Conv<group = 8>(r, depthwise)", []),
        ("c = Conv(x, w, b) i = Identity(w) y = Conv(c, i, b)", []),
        ("c = Conv(x, w) p = Abs(b) n = BatchNormalization(c, b, b, b, p) y = Conv(n, v)", []),
        (
            'c = Conv<auto_pad = "SAME_UPPER">(x, w)'
            " p = MaxPool<kernel_shape = [2, 2]>(c) y = Conv(p, v)",
            [],
        ),
        (
            f"c = Conv(x, w) d = Conv<{PADS}>(c, v) a = Add(c, d) r = Relu(a) y = Conv(r, w)",
            ["QLinearAdd"],
        ),
        (
            "c = Conv(x, w) s = Sigmoid(c) m = Mul(c, s) y = Conv(m, v)",
            ["QLinearSigmoid", "QLinearMul"],
        ),
        (
            "c = Conv(x, w) d = Conv(x, v) k = Concat<axis = 2>(c, d) y = Conv(k, v)",
            ["QLinearConcat"],
        ),
    ],
)
def test_convolutions_run_as_integer_kernels(body, kernels, tmp_path):
    model = convnet(body)
    result = qwright.quantize(model, data=IMAGES)
    fused = fused_operators(result, tmp_path)
    assert fused.count("QLinearConv") == body.count("Conv")
    assert set(kernels) <= set(fused)
    assert (fused.count("QuantizeLinear"), fused.count("DequantizeLinear")) == (1, 1)
    assert quality(model, result, NEW_IMAGES) > 27


def test_a_transposed_convolution_gets_an_int8_weight_and_a_reason():
    model = convnet("y = ConvTranspose<group = 2>(x, w, wide)", wide=normal(16))
    result = qwright.quantize(model, data=IMAGES)
    assert fired(result)["int8-weight"] == 1
    assert "no integer kernel" in result.report.declined[0].reason
    assert [codes.shape for codes in initializers(result, "int8")] == [(8, 8, 3, 3)]
    assert quality(model, result, NEW_IMAGES) > 40


def test_convolutions_in_a_loop_and_in_a_branch(tmp_path):
    model = convnet(
        f"""n = Constant<value_int = 2>()  t = Constant<value = bool {{1}}>()
        y, each = Loop(n, t, x) <body = l (int64 i, bool go, float[N,8,12,12] s)
            => (bool on, float[N,8,12,12] o, int64 j) {{
                on = Identity(go)  j = Identity(i)  c = Conv<{PADS}>(s, w)  r = Relu(c)
                o = If(go) <then_branch = a () => (float[N,8,12,12] p) {{ p = Conv<{PADS}>(r, v) }},
                    else_branch = e () => (float[N,8,12,12] q) {{ [never] q = Conv<{PADS}>(r, w) }}>
            }}>"""
    )
    result = qwright.quantize(model, data=IMAGES, skip="inline-if")
    assert fused_operators(result, tmp_path).count("QLinearConv") == 2
    assert [(d.nodes, "observed" in d.reason) for d in result.report.declined] == [
        (["never"], True)
    ]
    assert quality(model, result, NEW_IMAGES) > 22


def test_a_kept_convolution_stays_in_float_between_integer_ones(tmp_path):
    model = convnet("c = Conv(x, w) [middle] d = Conv(c, v) y = Conv(d, w)")
    result = qwright.quantize(model, data=IMAGES, keep="middle")
    fused = fused_operators(result, tmp_path)
    assert (fused.count("QLinearConv"), fused.count("Conv")) == (2, 1)
    assert quality(model, result, NEW_IMAGES) > 27


@pytest.mark.parametrize(
    "rest",
    [
        "y = Conv(r, v)",
        "p = MaxPool<kernel_shape = [2, 2]>(r) a = Conv(p, v) e = Conv(p, u) y = Sub(a, e)",
    ],
)
def test_equalization_rescues_channels_of_unequal_size(rest):
    sizes = np.geomspace(1, 300, 8, dtype="f")
    w, v = (
        normal(8, 8, 3, 3) * sizes[:, None, None, None],
        normal(8, 8, 3, 3, seed=1) / sizes[:, None, None],
    )
    model = convnet(f"c = Conv(x, w) r = Relu(c) {rest}", w=w, v=v, u=-v[::-1])
    result = qwright.quantize(model, data=IMAGES)
    assert "Mul" not in operators(result)
    assert quality(model, result, NEW_IMAGES) > 25


def test_a_bias_far_larger_than_its_weights_survives():
    w = normal(8, 8, 3, 3, spread=0.2)
    w[0] *= 1e-9
    model = convnet("y = Conv(x, w, b)", w=w, b=np.full(8, 3, "f"))
    found = run(qwright.quantize(model, data=IMAGES), NEW_IMAGES, optimized=True)["y"]
    np.testing.assert_allclose(found[:, 0], 3, atol=0.1)


def test_an_old_opset_is_raised_and_the_report_says_so():
    model = convnet("c = Conv(x, w) y = Softmax<axis = 3>(c)", opset=9)
    result = qwright.quantize(model, data=IMAGES)
    assert any("from 9 to 13" in note for note in result.report.notes)
    assert "Flatten" not in operators(result)
    assert quality(model, result, NEW_IMAGES) > 25


def test_smoothing_rescues_a_loud_channel():
    loud = np.where(np.arange(64) == 5, 200, 1).astype("f")
    model = dense(w=normal(64, 96) / loud[:, None])
    new = {"x": NEW_ROWS["x"] * loud}
    calibrated = qwright.quantize(model, data={"x": ROWS["x"] * loud})
    assert quality(model, calibrated, new) > quality(model, qwright.quantize(model), new) + 15


@pytest.mark.parametrize(
    ("options", "kernel", "storage"),
    [
        ({"ranges": "static"}, "MatMulIntegerToFloat", "uint8"),
        (
            {"ranges": "static", "calibration": "minmax", "effort": "low"},
            "MatMulIntegerToFloat",
            "uint8",
        ),
        (
            {"ranges": "static", "calibration": "percentile", "effort": "high"},
            "MatMulIntegerToFloat",
            "uint8",
        ),
        ({"ranges": "dynamic"}, "DynamicQuantizeMatMul", None),
        ({"activations": "int8"}, "QuantizeLinear", "int8"),
        ({"activations": "uint16"}, "QuantizeLinear", "uint16"),
        ({"activations": "int16"}, "QuantizeLinear", "int16"),
    ],
)
def test_options(options, kernel, storage, tmp_path):
    result = qwright.quantize(dense(), data=ROWS, **options)
    assert kernel in fused_operators(result, tmp_path)
    quantizers = [node for node in result.model.graph if node.op_type == "QuantizeLinear"]
    assert [q.inputs[2].dtype.numpy().name for q in quantizers] == [storage] * bool(storage)
    assert quality(dense(), result, NEW_ROWS) > 33


@pytest.mark.parametrize("shape", ["[N,64]", "[1,20,64]", "[N,S,64]"])
def test_a_static_product_with_a_bias_runs_as_an_integer_kernel(shape, tmp_path):
    graph = f"g (float{shape} x) => (float{shape} y) {{ m = MatMul(x, w) y = Add(m, b) }}"
    model = parse(graph, weights={"w": normal(64, 64), "b": normal(64)})
    result = qwright.quantize(model, data=ROWS, ranges="static")
    assert "MatMulIntegerToFloat" in fused_operators(result, tmp_path)


@pytest.mark.parametrize("data", [None, ROWS])
def test_reduce_range(data):
    result = qwright.quantize(dense(), data=data, reduce_range=True)
    assert max(np.abs(codes).max() for codes in initializers(result, "int8")) == 63


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": "static", "data": None}, "Give --data"),
        ({"activations": "int16", "ranges": "dynamic"}, "Dynamic ranges give uint8"),
        ({"calibration": "percentil"}, "Did you mean 'percentile'"),
        ({"effort": "most"}, "low, normal, high"),
    ],
)
def test_options_that_make_no_sense(options, message):
    with pytest.raises(qwright.InputError, match=message):
        qwright.quantize(dense(), **{"data": ROWS} | options)


def static_scale(result):
    (q,) = (node for node in result.model.graph if node.op_type == "QuantizeLinear")
    return q.inputs[1].const_value.numpy().item()


def test_hidden_and_non_finite_values_shape_no_range():
    model = dense(inputs="float[N,S,64] x, int64[N,S] attention_mask")
    mask = np.tile(np.arange(20) < 15, (16, 1)).astype(np.int64)
    spoiled = np.where(mask[..., None], ROWS["x"], 1e6).astype("f")
    spoiled[0, 0, :3] = np.nan, np.inf, -np.inf
    options = {"ranges": "static", "calibration": "minmax", "verify": False}
    result = qwright.quantize(model, data={"x": spoiled, "attention_mask": mask}, **options)
    assert 0.01 < static_scale(result) < 0.1


def test_samples_that_judge_were_not_fitted_to():
    options = {"ranges": "static", "calibration": "minmax", "min_sqnr": -99}
    result = qwright.quantize(dense(), data=ROWS, eval_data={"x": 2.5 * ROWS["x"]}, **options)
    assert result.report.verification.samples == 16
    assert result.report.verification.outputs[0].sqnr_db < 25  # they clip
    assert quality(dense(), result, NEW_ROWS) > 33


def test_dynamic_ranges_win_where_samples_differ_in_size():
    sizes = np.geomspace(0.01, 100, 16, dtype="f")[:, None, None]
    assert fired(qwright.quantize(dense(), data={"x": ROWS["x"] * sizes})) == {"int8-dynamic": 1}


def test_a_small_sensitive_layer_computes_in_float():
    model = dense(
        "[small] a = MatMul(x, narrow) y = MatMul(a, w)",
        narrow=np.tile(np.array([[1], [-1]], "f"), (32, 256)) * normal(1, 256),
        w=normal(256, 1024),
    )
    x = 50 * normal(16, 20, 1) + normal(16, 20, 64)  # the layer cancels most of its input
    result = qwright.quantize(model, data={"x": x})
    assert [(d.nodes, "accuracy" in d.reason) for d in result.report.declined] == [
        (["small"], True)
    ]
    assert result.report.verification.outputs[0].sqnr_db > 30


def test_a_shared_weight_is_stored_once():
    model = dense("a = MatMul(x, w) t = Transpose(w) y = MatMul(a, w)", w=normal(64, 64))
    result = qwright.quantize(model, data=ROWS)
    assert [codes.shape for codes in initializers(result, "int8") if codes.ndim == 2] == [(64, 64)]
    assert quality(model, result, NEW_ROWS) > 30


def test_a_shared_weight_gets_its_input_centred():
    model = dense("a = MatMul(x, w) t = Tanh(x) e = MatMul(t, w) y = Sub(a, e)")
    offset = np.where(np.arange(64) == 5, 300, 0).astype("f")
    result, new = (
        qwright.quantize(model, data={"x": ROWS["x"] + offset}),
        {"x": NEW_ROWS["x"] + offset},
    )
    expected, found = run(model, new)["y"], run(result, new, optimized=True)["y"]
    steady = expected.mean(axis=(0, 1))
    assert sqnr(expected - steady, found - steady) > 25


def test_a_quantized_model_is_not_quantized_twice():
    once = qwright.quantize(convnet("c = Conv(x, w) y = ConvTranspose(c, v)"), data=IMAGES)
    with pytest.raises(qwright.InputError, match="already quantized"):
        qwright.quantize(once.model, data=IMAGES)


def test_the_same_data_gives_the_same_bytes():
    model = convnet("c = Conv(x, w) r = Relu(c) y = Conv(r, v)")
    one, other = (as_proto(qwright.quantize(model, data=IMAGES, verify=False)) for _ in range(2))
    assert one == other


@pytest.mark.parametrize("rows", [64, 131])
def test_gptq_beats_nearest_and_keeps_the_pair_limit(rows):
    x, matrix = (
        normal(2000, 16) @ normal(16, rows) + normal(2000, rows, spread=0.3),
        normal(rows, 40),
    )
    scale = column_scales(matrix, 127, 128)
    codes = Gptq.of([x.T @ x], len(x), None).round_columns(matrix, scale, 127, 128)
    errors = [
        np.square(x @ (matrix - c * scale)).sum() for c in (codes, round_columns(matrix, scale))
    ]
    assert errors[0] < errors[1] / 2
    assert np.abs(codes[:-1:2].astype(int) + codes[1::2]).max() <= 128


def test_the_search_clips_a_rare_value_that_minmax_keeps():
    statistics, x = ChannelStatistics(), normal(400_000, 1)
    x[0] = 12
    statistics.add(x)
    histogram, extremes = statistics.histogram(np.ones(1), np.ones(1)), (x.min(), 12.0)
    highs = [
        choose_range(histogram, *extremes, m, 255)[1] for m in ("minmax", "search", "percentile")
    ]
    assert highs[0] == 12 > highs[1] > highs[2] > 3.5
