"""Blocked weights without data: each format, each form of layer, and what is refused."""

import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import qwright
from qwright.quantization import layers, rounding
from qwright.report import InputError
from tests.support import as_proto, fired, operators, parse, random_feed, reasons, run, sqnr

FLOOR = {2: 6, 4: 18, 8: 36}  # dB, on normal weights
TYPES = {"f4": "float", "f2": "float16"}
targets = pytest.mark.parametrize("target", ["cpu", "onnx"])
widths = pytest.mark.parametrize("bits", [2, 4, 8])
dtypes = pytest.mark.parametrize("dtype", TYPES)
symmetries = pytest.mark.parametrize("symmetric", [False, True])


def normal(*shape, dtype="f", seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


W = normal(64, 48)


def layer(body, x="float[N,64] x", y="float[N,48] y", weights=None, **options):
    return parse(f"g ({x}) => ({y}) {{ {body} }}", weights=weights or {"w": W}, **options)


def product(weight):
    real, (rows, columns) = TYPES[weight.dtype.str[1:]], weight.shape
    x, y = f"{real}[N,{rows}] x", f"{real}[N,{columns}] y"
    return layer("y = MatMul(x, w)", x, y, {"w": weight})


def quantize(model, bits=4, **options):
    return qwright.quantize(model, to=f"int{bits}", weight_only=True, verify=False, **options)


def check(model, feed=None, bits=4, target="cpu", **options):
    """Valid, of known shapes, and close to the original as written, fused and optimized."""
    result, feed = quantize(model, bits, target=target, **options), feed or random_feed(model)
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert target == "cpu" or not any("microsoft" in name for name in result.report.after.operators)
    shapes = qwright.infer_shapes(result.model).report.shapes
    assert shapes.resolved == len(shapes.tensors), shapes.lost
    tidied, expected = qwright.optimize(result.model, target=target, verify=False), run(model, feed)
    for found in (run(result, feed), run(result, feed, optimized=True), run(tidied, feed)):
        for name, wanted in expected.items():
            assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape)
            assert sqnr(wanted, found[name]) > FLOOR[bits], name
    return result


def stored(result, at_least=W.size // 4):
    """The types of the stored weights, without their scales."""
    tensors = [t for t in as_proto(result).graph.initializer if np.prod(t.dims) >= at_least]
    return sorted(onnx.numpy_helper.to_array(tensor).dtype.name for tensor in tensors)


def restored(weight, bits=4, **options):
    """The weight as the runtime reads it back."""
    result = quantize(product(weight), bits, **options)
    return run(result, {"x": np.eye(len(weight), dtype=weight.dtype)})["y"]


def product_and_lookup(inner, dtype="f4"):
    real = TYPES[dtype]
    return layer(
        "y = MatMul(x, w) rows = Gather(table, i)",
        f"{real}[N,{inner}] x, int64[2,3] i",
        f"{real}[N,47] y, {real}[2,3,{inner}] rows",
        {"w": normal(inner, 47, dtype=dtype), "table": normal(47, inner, dtype=dtype, seed=2)},
    )


def with_ids(model):
    return random_feed(model) | {"i": np.array([[0, 5, -1], [46, 1, -47]])}


@targets
@widths
@dtypes
@symmetries
def test_each_format_with_three_blocks_of_which_one_is_short(target, bits, dtype, symmetric):
    model = product_and_lookup(75, dtype)
    result = check(model, with_ids(model), bits, target, symmetric=symmetric)
    assert fired(result) == {f"int{bits}-blocked": 1, f"int{bits}-blocked-table": 1}
    contrib = {"MatMulNBits", "GatherBlockQuantized"}
    assert contrib & set(operators(result)) == (contrib if target == "cpu" else set())
    assert not any(name.startswith("float") for name in stored(result))


@targets
@widths
@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
def test_each_block_size(target, bits, size):
    model = product_and_lookup(5 * size if size < 128 else size + 3)
    result = check(model, with_ids(model), bits, target, block_size=size)
    attributes = (a for node in as_proto(result).graph.node for a in node.attribute)
    assert [a.i for a in attributes if a.name == "block_size"] == [size, size]


@symmetries
def test_the_search_beats_each_blocks_own_range(symmetric):
    blocks = W.reshape(2, 32, -1)
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    step = np.maximum(-low, high) / 7 if symmetric else (high - low) / 15
    plain = sqnr(blocks, np.rint(blocks / step) * step)
    assert sqnr(W, restored(W, symmetric=symmetric, accuracy_level=1)) > plain + 0.4


@pytest.mark.parametrize("transposed", [0, 1])
def test_slabs_give_the_same_bytes_as_a_whole_weight(transposed, monkeypatch, tmp_path):
    weight = normal(150, 70)
    body, weights = (
        f"y = Gemm<transB={transposed}>(x, w)",
        {"w": weight.T if transposed else weight},
    )
    onnx.save(layer(body, "float[N,150] x", "float[N,70] y", weights), tmp_path / "in.onnx")
    whole = as_proto(quantize(tmp_path / "in.onnx"))
    monkeypatch.setattr(layers, "_SLAB", 1)
    assert as_proto(quantize(tmp_path / "in.onnx")) == whole


@pytest.mark.parametrize(("given", "level"), [(None, 4), (0, 0), (1, 1)])
def test_accuracy_level(given, level):
    (node,) = as_proto(quantize(product(W), accuracy_level=given)).graph.node
    assert onnx.helper.get_node_attr_value(node, "accuracy_level") == level


@targets
@pytest.mark.parametrize("batch", ["", "N,3,"])
def test_inputs_of_other_ranks(target, batch):
    model = layer("y = MatMul(x, w)", f"float[{batch}64] x", f"float[{batch}48] y")
    assert fired(check(model, target=target)) == {"int4-blocked": 1}


@targets
@pytest.mark.parametrize(("a", "b"), list(itertools.product([0, 1], repeat=2)))
@pytest.mark.parametrize(("alpha", "beta"), [(-0.5, 20.0), (1.0, 0.0)])
def test_gemm(target, a, b, alpha, beta):
    body = f"y = Gemm<transA={a}, transB={b}, alpha={alpha}, beta={beta}>(x, w, c)"
    weights = {"w": W.T if b else W, "c": 9 * normal(48)}
    model = layer(body, "float[64,N] x" if a else "float[N,64] x", weights=weights)
    assert len(stored(check(model, bits=8, target=target))) == 1


@targets
def test_a_weight_behind_a_transpose(target):
    result = check(layer("t = Transpose(w) y = MatMul(x, t)", weights={"w": W.T}), target=target)
    assert "Transpose" not in operators(result)


@targets
@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize("ids", [-3, [0, -1, 47, -48]], ids=["scalar", "vector"])
def test_indices(target, index, ids):
    i, y = (f"{index} i", "float[64] y") if ids == -3 else (f"{index}[N] i", "float[N,64] y")
    model = layer("y = Gather(w, i)", i, y, {"w": W.T})
    result = check(model, {"i": np.array(ids, index)}, target=target)
    assert fired(result) == {"int4-blocked-table": 1}


LOOKUP, HEAD = "rows = Gather(w, i)", "t = Transpose(w) y = MatMul(x, t)"


def tied(body=f"{LOOKUP} {HEAD}"):
    x, y = "float[N,75] x, int64[2,3] i", "float[N,47] y, float[2,3,75] rows"
    return layer(body, x, y, {"w": normal(47, 75)})


@targets
@widths
@pytest.mark.parametrize("body", [f"{LOOKUP} {HEAD}", f"{HEAD} {LOOKUP}"], ids=["lookup", "head"])
def test_a_tied_table_is_stored_once(target, bits, body):
    result = check(tied(body), with_ids(tied()), bits, target)
    assert len(stored(result)) == 1
    assert sum(fired(result).values()) == 2


@targets
@pytest.mark.parametrize("body", [f"{LOOKUP} {HEAD}", f"{HEAD} {LOOKUP}"], ids=["lookup", "head"])
def test_a_tied_table_of_two_bits(target, body, monkeypatch):
    monkeypatch.setattr("qwright.quantization.quantizer.allocate", lambda *_: {})
    result = check(tied(body), with_ids(tied()), 2, target)
    assert fired(result) == {"int2-blocked": 1, "int2-blocked-table": 1}


def test_a_table_stays_if_its_head_is_kept():
    with pytest.raises(InputError, match="nothing to quantize"):
        quantize(tied(), keep="MatMul")


def test_keep():
    weights = {"w": W, "second": normal(48, 48)}
    result = check(layer("h = MatMul(x, w) y = MatMul(h, second)", weights=weights), keep="second")
    assert operators(result) == ["MatMulNBits", "MatMul"]
    assert "--keep" in reasons(result, "int4-blocked")


def constant(array):
    values = ",".join(map(str, array.ravel()))
    return f"Constant<value = float[{len(array)},{array.shape[1]}] {{{values}}}>()"


@targets
@widths
@pytest.mark.parametrize("taken", [True, False])
def test_weights_in_and_outside_an_if(target, bits, taken):
    body = f"""z = MatMul(x, w)
        y = If(c) <then_branch = a () => (float[N,48] p) {{ p = MatMul(x, w) }},
        else_branch = b () => (float[N,48] q) {{
            own = {constant(-W)} q = MatMul(x, own) }}>"""
    model = layer(body, "float[N,64] x, bool c", "float[N,48] y, float[N,48] z")
    result = check(model, random_feed(model) | {"c": np.array(taken)}, bits, target)
    assert fired(result) == {f"int{bits}-blocked": 3, "lift-constant": 1}
    assert len(stored(result)) == 1


@targets
def test_a_weight_in_a_loop(target):
    body = """y = Loop(n, "", x) <body = b (int64 i, bool c, float[N,64] h)
        => (bool d, float[N,64] next) { d = Identity(c) next = MatMul(h, w) }>"""
    model = layer(body, y="float[N,64] y", weights={"w": normal(64, 64), "n": np.int64(2)})
    assert fired(check(model, bits=8, target=target)) == {"int8-blocked": 1}


@targets
@pytest.mark.parametrize("bits", [2, 4])
def test_a_weight_in_a_local_function(target, bits):
    model = parse(
        f"""g (float[N,64] x) => (float[N,48] y) {{ y = local.f(x) }}
        <domain: "local", opset_import: ["" : 21]>
        f (a) => (b) {{ w = {constant(W)} b = MatMul(a, w) }}"""
    )
    assert fired(check(model, bits=bits, target=target)) == {f"int{bits}-blocked": 1}


@targets
@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (9, 4), (13, 7)])
def test_old_models(target, opset, ir_version):
    model = layer(
        "h = Gather(table, i) y = Gemm(h, w, c)",
        "int64[N] i" + ", float[9,40] table, float[40,48] w, float[48] c" * (ir_version == 3),
        weights={"table": normal(9, 40), "w": normal(40, 48, seed=2), "c": normal(48)},
        opset=opset,
        ir_version=ir_version,
    )
    result = check(model, {"i": np.arange(9)}, 8, target)
    assert fired(result) == {"int8-blocked": 1, "int8-blocked-table": 1}
    assert list(random_feed(result)) == ["i"]


@targets
@widths
@symmetries
@pytest.mark.parametrize(
    ("dtype", "tiny", "huge"), [("f4", 1e-33, 3.4e38), ("f2", 2e-6, 65504)], ids=["f4", "f2"]
)
def test_extreme_weights(target, bits, symmetric, dtype, tiny, huge):
    spread = np.linspace(-1, 1, 64)
    columns = [0 * spread, 0 * spread + 3, 0 * spread - 3, tiny * spread, huge * spread]
    weight = np.stack(columns, axis=1).astype(dtype)
    weight[:, -1] = np.random.default_rng(0).permutation(weight[:, -1])
    model = layer("y = Gather(w, i)", "int64[N] i", f"{TYPES[dtype]}[N,64] y", {"w": weight.T})
    found = run(quantize(model, bits, target=target, symmetric=symmetric), {"i": np.arange(5)})["y"]
    assert not found[0].any()
    np.testing.assert_allclose(found[1:3], weight.T[1:3], rtol=2e-3)
    assert sqnr(weight[:, 3], found[3]) > FLOOR[bits]
    assert sqnr(weight[:, 4], found[4]) > FLOOR[bits] - 1


def test_a_weight_that_is_not_finite_stays():
    with pytest.raises(InputError, match="NaN or infinity"):
        quantize(product(np.where(W > 2, np.inf, W)))


@pytest.mark.parametrize(
    "model",
    [product(normal(16, 48)), layer("y = Gather<axis=1>(w, i)", "int64[N] i", "float[64,N] y")],
    ids=["narrow", "columns"],
)
def test_a_layer_that_blocks_do_not_suit_gets_an_int8_weight(model):
    assert fired(check(model, bits=4)) == {"int8-weight": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 32}, "--block-size is for blocked"),
        ({"symmetric": True}, "--symmetric is for blocked"),
        ({"accuracy_level": 0}, "--accuracy-level is for blocked"),
        ({"to": "int4", "activations": "int16"}, "Leave out --activations"),
        ({"to": "int2", "ranges": "dynamic"}, "Leave out --ranges"),
        ({"to": "int4", "calibration": "minmax"}, "Leave out --calibration"),
        ({"weight_only": True, "reduce_range": True}, "Leave out --reduce-range"),
        ({"to": "int4", "block_size": 24}, "no kernel for blocks of 24"),
        ({"to": "int4", "block_size": 0}, "no kernel for blocks of 0"),
        ({"to": "int4", "accuracy_level": 5}, "0 to 4"),
        ({"to": "int4", "accuracy_level": 4, "target": "onnx"}, "has no MatMulNBits"),
        ({"to": "int3"}, "int4"),
    ],
)
def test_options_that_conflict(options, message):
    with pytest.raises(InputError, match=message):
        qwright.quantize(product(W), **options)


def test_too_little_disk_is_found_before_any_weight_is_rounded(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=W.size // 2))
    monkeypatch.delattr(rounding, "_round")
    with pytest.raises(InputError, match="Make room"):
        quantize(product(W), output=tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def behind_a_cast(dtype, read_as, body="c = Cast<to=TO>(w) t = Transpose(c) y = MatMul(x, t)"):
    to, real = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(read_as)), TYPES[read_as]
    x, y = f"{real}[N,64] x, int64[2,3] i", f"{real}[N,48] y, {real}[2,3,64] rows"
    text = f"{body.replace('TO', str(to))} rows = Gather(c, i)"
    return layer(text, x, y, {"w": (4 * W.T).astype(dtype)})


@targets
@pytest.mark.parametrize(("dtype", "read_as"), [("f2", "f4"), ("f4", "f2")])
def test_a_weight_behind_a_cast(target, dtype, read_as):
    model = behind_a_cast(dtype, read_as)
    feed = with_ids(model)
    int8 = qwright.quantize(model, target=target, data=[feed], verify=False)
    dynamic = qwright.quantize(model, target=target, verify=False)
    for result in (check(model, feed, 8, target, data=[feed]), int8, dynamic):
        assert stored(result) in (["uint8"], ["int8"])
        assert sqnr(run(model, feed)["y"], run(result, feed)["y"]) > 30


def test_a_cast_of_integers_hides_a_weight():
    with pytest.raises(InputError, match="reads a constant float matrix"):
        quantize(behind_a_cast("i1", "f4"))


def test_a_cast_from_float64_is_folded():
    assert len(stored(quantize(behind_a_cast("f8", "f4")))) == 1
