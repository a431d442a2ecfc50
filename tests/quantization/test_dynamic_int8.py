import itertools

import numpy as np
import onnx
import pytest

import qwright
from qwright.report import InputError
from tests.support import (
    as_proto,
    assert_same_outputs,
    fired,
    operators,
    parse,
    random_feed,
    reasons,
    run,
    sqnr,
)


def normal(*shape, dtype="f", seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


W = normal(64, 48)
IDS = [{"i": np.array([[0, 5, -1], [47, 2, 2]])}]


def layer(body, x="float[N,64] x", y="float[N,48] y", weights=None, **options):
    return parse(f"g ({x}) => ({y}) {{ {body} }}", weights=weights or {"w": W}, **options)


def check(model, feeds=None, **options):
    """Close to the original, both as written and as the runtime fuses it."""
    result = qwright.quantize(model, verify=False, **options)
    assert_same_outputs(model, result, feeds, min_sqnr=33)
    feed = feeds[0] if feeds else random_feed(model)
    assert sqnr(run(model, feed)["y"], run(result, feed, optimized=True)["y"]) > 33
    return result


def matrices(result):
    """The types of the stored weights."""
    tensors = [t for t in as_proto(result).graph.initializer if np.prod(t.dims) >= W.size]
    return sorted(onnx.numpy_helper.to_array(tensor).dtype.name for tensor in tensors)


@pytest.mark.parametrize("batch", ["", "N,", "N,3,"])
@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_matmul(batch, name, dtype):
    x, y = f"{name}[{batch}64] x", f"{name}[{batch}48] y"
    result = check(layer("y = MatMul(x, w)", x, y, {"w": W.astype(dtype)}))
    assert fired(result) == {"int8-dynamic": 1}
    assert matrices(result) == ["int8"]


@pytest.mark.parametrize(("a", "b"), list(itertools.product([0, 1], repeat=2)))
@pytest.mark.parametrize(
    ("alpha", "beta", "bias"), [(1.0, 1.0, ""), (-0.5, 20.0, ", c"), (2.0, 0.0, ", c")]
)
def test_gemm(a, b, alpha, beta, bias):
    body = f"y = Gemm<transA={a}, transB={b}, alpha={alpha}, beta={beta}>(x, w{bias})"
    weights = {"w": W.T if b else W, "c": normal(48)}
    model = layer(body, "float[64,N] x" if a else "float[N,64] x", weights=weights)
    assert matrices(check(model)) == ["int8"]


def test_each_channel_has_its_own_scale_and_zero_stays_zero():
    model = layer("y = MatMul(x, w)", weights={"w": W * np.float32([0, 1e-4, 1e4] * 16)})
    result, feed = check(model), random_feed(model, symbol=64)
    expected, found = run(model, feed)["y"], run(result, feed)["y"]
    assert min(sqnr(a, b) for a, b in zip(expected.T, found.T, strict=True)) > 30
    assert not run(result, {"x": np.zeros((1, 64), "f")})["y"].any()


@pytest.mark.parametrize(
    ("body", "weight"),
    [
        ("v = Identity(w)", W),
        ("v = Transpose(w)", W.T),
        ("t = Transpose<perm=[1,0]>(w) u = Identity(t) v = Transpose<perm=[0,1]>(u)", W.T),
    ],
)
@pytest.mark.parametrize("as_node", [False, True])
def test_weights_behind_other_nodes(body, weight, as_node):
    model = layer(f"{body} y = MatMul(x, v)", weights={"w": weight})
    if as_node:
        tensor = model.graph.initializer.pop()
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    result = check(model)
    assert matrices(result) == ["int8"]
    assert as_proto(result).ByteSize() < W.nbytes / 2


def test_a_shared_weight_and_a_shared_input_are_quantized_once():
    body = "a = MatMul(x, w) b = MatMul(x, v) n = Abs(x) c = Gemm(n, w) y = Sum(a, b, c)"
    result = check(layer(body, weights={"w": W, "v": normal(64, 48, seed=2)}))
    assert matrices(result) == ["int8"] * 2
    assert operators(result).count("DynamicQuantizeLinear") == 2


@pytest.mark.parametrize(("axis", "shape"), [(0, "2,3,48"), (-2, "2,3,48"), (1, "64,2,3")])
@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_table(axis, shape, name, dtype):
    body, weights = f"y = Gather<axis={axis}>(w, i)", {"w": W.astype(dtype)}
    result = check(layer(body, "int64[2,3] i", f"{name}[{shape}] y", weights), IDS)
    assert (fired(result), matrices(result)) == ({"int8-table": 1}, ["int8"])


TIED = "e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)"


def test_a_tied_table_is_stored_once():
    result = check(layer(TIED, "int64[2,3] i", "float[2,3,64] y"), IDS)
    assert fired(result) == {"int8-table": 1, "int8-dynamic": 1}
    assert matrices(result) == ["int8"]


def test_a_table_that_stays_in_float_is_not_stored_again():
    with pytest.raises(InputError, match="nothing to quantize"):
        qwright.quantize(layer(TIED, "int64[2,3] i", "float[2,3,64] y"), keep="MatMul")


def test_subgraphs_share_an_outer_weight():
    body = """y = If(c) <then_branch = a () => (float[N,48] r) { r = MatMul(x, w) },
        else_branch = b () => (float[N,48] r) { m = MatMul(x, w) r = Neg(m) }>"""
    feeds = [{"x": normal(3, 64), "c": np.array(flag)} for flag in (True, False)]
    result = check(layer(body, "float[N,64] x, bool c"), feeds)
    assert (fired(result), matrices(result)) == ({"int8-dynamic": 2}, ["int8"])


@pytest.mark.parametrize("opset", [10, 21])
@pytest.mark.parametrize("place", ["function", "subgraph"])
def test_a_weight_inside_a_body(place, opset):
    values = "float[4,2] {1, -2, 3, 4, -5, 6, 7, 8}"
    body = f"w = Constant<value={values}>() m = MatMul(x, w) r = Clip(m)"
    graph = {
        "function": f"""{{ y = local.f(x) }}
            <domain: "local", opset_import: ["": {opset}]> f (x) => (r) {{ {body} }}""",
        "subgraph": f"""{{ c = Constant<value=bool {{1}}>() y = If(c) <
            then_branch = a () => (float[N,2] r) {{ {body} }},
            else_branch = b () => (float[N,2] r) {{ {body} }}> }}""",
    }[place]
    result = check(parse(f"g (float[N,4] x) => (float[N,2] y) {graph}", opset=opset))
    assert "MatMul" not in operators(result)


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (8, 3), (9, 4), (10, 5), (11, 3)])
@pytest.mark.parametrize("body", ["m = Gemm(x, w, c)", "m = Gather(w, i)"])
def test_old_models(opset, ir_version, body):
    inputs = "float[2,64] x, int64[2] i" + ", float[64,48] w, float[48] c" * (ir_version == 3)
    weights = {"w": W, "c": normal(48)}
    body += " y = Clip<min=-15.0, max=15.0>(m)" if opset < 11 else " y = Neg(m)"
    model = layer(body, inputs, "float[2,48] y", weights, opset=opset, ir_version=ir_version)
    result = check(model, [{"x": normal(2, 64), "i": np.array([3, 60])}])
    assert as_proto(result).ByteSize() < W.nbytes / 2
    assert qwright.quantize(model).report.verification.status == "measured"


@pytest.mark.parametrize(
    "norm",
    [
        "n = LayerNormalization(x, g, b)",
        "s = Constant<value_float=4.0>() d = Div(x, s) m = Mul(g, d) n = Add(m, b)",
    ],
)
def test_loud_channels_after_a_norm_are_smoothed(norm):
    gain = np.float32([200] + [1] * 63)
    weights = {"w": W / gain[:, None], "g": gain, "b": normal(64)}
    assert matrices(check(layer(f"{norm} y = MatMul(n, w)", weights=weights))) == ["int8"]


@pytest.mark.parametrize("depth", [1, 63, 64])
def test_integer_products_cannot_saturate(depth):
    weight = np.sign(normal(depth, 48)) * np.float32(0.7)
    model = layer("y = MatMul(x, w)", f"float[N,{depth}] x", weights={"w": weight})
    result = as_proto(qwright.quantize(model, verify=False))
    (node,) = (node for node in result.graph.node if node.op_type == "MatMulInteger")
    (stored,) = (t for t in result.graph.initializer if t.name == node.input[1])
    codes = onnx.numpy_helper.to_array(stored).astype(np.int32)
    assert np.abs(codes[:-1:2] + codes[1::2]).max(initial=0) <= 128
    result.graph.output.add(name=node.output[0])
    sums = run(result, {"x": np.ones((4, depth), "f")})[node.output[0]]
    np.testing.assert_array_equal(sums, np.full((4, depth), 255) @ codes)


@pytest.mark.parametrize("keep", ["^head$", "second", "^v$", "Gemm", ["nothing", "hea."]])
def test_keep(keep):
    body = "a = MatMul(x, w) [head] second = Gemm(x, v) y = Add(a, second)"
    result = check(layer(body, weights={"w": W, "v": W}), keep=keep)
    assert matrices(result) == ["float32", "int8"]
    assert "--keep" in reasons(result, "int8-dynamic")
    assert bool(result.report.warnings) == ("nothing" in keep)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (layer("y = Neg(x)"), {}, "no operator"),
        (layer("y = MatMul(x, w)", weights={"w": W * np.inf}), {}, "infinity"),
        (layer("y = MatMul(x, w)"), {"keep": "."}, "--keep matches"),
        (layer("y = MatMul(x, w)"), {"keep": "("}, "regular expression"),
        (layer("y = MatMul(x, w)"), {"to": "int9"}, "no format"),
    ],
)
def test_refusals(tmp_path, model, options, message):
    with pytest.raises(InputError, match=message):
        qwright.quantize(model, tmp_path / "out.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_result_has_nothing_left_to_quantize():
    with pytest.raises(InputError, match="nothing to quantize"):
        qwright.quantize(check(layer(TIED, "int64[2,3] i", "float[2,3,64] y"), IDS).model)


@pytest.mark.parametrize(
    ("channels", "codes", "warns"), [(64, 1, True), (2, 1, False), (64, 99999, False)]
)
def test_a_model_that_is_mostly_conv_points_to_data(channels, codes, warns):
    weights = {"w": W, "k": normal(64, channels, 3), "quantized": np.zeros(codes, np.int8)}
    body = "c = Conv(x, k) f = Flatten(c) y = MatMul(f, w)"
    result = check(layer(body, f"float[N,{channels},3] x", weights=weights))
    assert "Conv" in operators(result)
    assert any("--data" in warning for warning in result.report.warnings) == warns
