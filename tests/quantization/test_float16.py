"""Every kind of graph converts to a valid one with the same interface."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qwright
from qwright.cli import main
from tests.quantization.halves import (
    F16,
    F32,
    WEIGHT,
    assert_close,
    convert,
    model_of,
    nodes,
    run_truly,
    types,
    why,
)
from tests.support import as_proto, operators, parse, random_feed, run, sqnr, trap

DENSE = "g (float[4,8] x) => (float[4,8] y) { h = MatMul(x, w) y = Relu(h) }"


def after_product(body, output="float[?,?] y", constants="", inputs="", **options):
    head = f"g (float[4,8] x{inputs}) => ({output}) <{constants}>"
    return model_of(f"{head} {{ h = MatMul(x, w) {body} }}", **options)


@pytest.mark.parametrize("opset", range(7, 26))
def test_every_opset(opset):
    result = assert_close(model_of(DENSE, opset=opset, ir_version=13))
    assert operators(result) == ["Cast", "MatMul", "Relu", "Cast"]
    assert [tensor.data_type for tensor in as_proto(result).graph.initializer] == [F16]


@pytest.mark.parametrize("opset", [7, 9])
def test_ir_version_3(opset):
    model = model_of(
        """g (float[4,8] x, float[8,8] w) => (float[4,8] y, float[8,8] z) {
            y = MatMul(x, w)  z = Neg(w)
        }""",
        opset=opset,
        ir_version=3,
    )
    assert types(assert_close(model), "MatMul") == [F16]


def test_an_input_that_is_an_output():
    model = trap("input_is_output")
    feed = random_feed(model)
    found = run_truly(assert_close(model), feed)
    np.testing.assert_array_equal(found["x"], feed["x"])
    np.testing.assert_array_equal(found["copy"], feed["x"])


def test_outputs_listed_twice_or_also_read():
    model = after_product("y = MatMul(h, w)", "float[4,8] h, float[4,8] y, float[4,8] h")
    result = assert_close(model)
    assert operators(result).count("Cast") == 3
    assert types(result, "MatMul") == [F16, F16]


def test_a_default_can_still_be_overridden():
    model = model_of("g (float[4,8] x, float[8,8] w) => (float[4,8] y) { y = MatMul(x, w) }")
    assert types(assert_close(model), "MatMul") == [F16]
    assert_close(model, random_feed(model) | {"w": -2 * WEIGHT})


@pytest.mark.parametrize(("size", "stored"), [(8, [F32, F16]), (160, [F32])])
def test_a_constant_with_readers_of_both_types(size, stored):
    weight = np.random.default_rng(0).standard_normal((size, size), np.float32)
    model = parse(
        f"""g (float[2,{size}] x) => (float[2,{size}] y, float[2,{size}] z) {{
            y = MatMul(x, w)  [stay] z = MatMul(x, w)
        }}""",
        weights={"w": weight},
    )
    result, feed = assert_close(model, keep="stay"), random_feed(model)
    assert sorted(tensor.data_type for tensor in as_proto(result).graph.initializer) == stored
    np.testing.assert_array_equal(run(result, feed)["z"], run(model, feed)["z"])
    assert types(result, "MatMul") == [F16, F32]
    assert why(result) == "--keep matches it"


def test_keep_that_matches_nothing_warns():
    result = convert(model_of(DENSE), keep="absent")
    assert types(result, "MatMul") == [F16]
    assert any("absent" in warning for warning in result.report.warnings)


IMAGE = "int64[4] image = {1, 2, 4, 4}"
OPERATORS = {  # body, output, constants
    "Resize": (
        'i = Reshape(h, image) y = Resize<mode = "linear">(i, "", scales)',
        "float[1,2,8,8] y",
        f"{IMAGE}, float[4] scales = {{1, 1, 2, 2}}",
    ),
    "Pad": (
        "y = Pad(h, p, fill)",
        "float[?,?] y",
        "int64[4] p = {0, 1, 0, 1}, float fill = {2.5}",
    ),
    "Clip": ('y = Clip(h, "", top)', "float[?,?] y", "float top = {0.5}"),
    "TopK": ("y, i = TopK(h, k)", "float[?,?] y", "int64[1] k = {2}"),
    "OneHot": (
        "i = ArgMax<axis = 1, keepdims = 0>(x) o = OneHot(i, depth, values) y = Mul(o, h)",
        "float[?,?] y",
        "float depth = {8}, float[2] values = {0.5, 2}",
    ),
    "LSTM": (
        'i = Reshape(h, steps) k = Reshape(w, gates) "", y = LSTM<hidden_size = 2>(i, k, r)',
        "float[1,1,2] y",
        "int64[3] steps = {4, 1, 8}, int64[3] gates = {1, 8, 8},"
        f" float[1,8,2] r = {{{', '.join(['0.3'] * 16)}}}",
    ),
    "BatchNormalization": (
        "i = Reshape(h, image) y = BatchNormalization(i, a, a, a, a)",
        "float[1,2,4,4] y",
        f"{IMAGE}, float[2] a = {{0.5, 2}}",
    ),
    "LayerNormalization": (
        'y, "", inverse = LayerNormalization(h, a)',
        "float[4,8] y, float[4,1] inverse",
        "float[8] a = {1, 2, 1, 2, 1, 2, 1, 2}",
    ),
    "EyeLike": ("e = EyeLike<dtype = 1>(h) y = Add(h, e)", "float[?,?] y", ""),
    "CastLike": (
        "s = Greater(x, z) c = CastLike(s, h) y = Mul(h, c)",
        "float[?,?] y",
        "float z = {0}",
    ),
    "Einsum": ('y = Einsum<equation = "ij,kj->ik">(h, h)', "float[?,?] y", ""),
    "Trilu": ("y = Trilu(h)", "float[?,?] y", ""),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_with_special_inputs_or_attributes(name):
    model = after_product(*OPERATORS[name])
    result = assert_close(model)
    assert types(result, "MatMul") == [F16]
    for old, new in zip(nodes(model, name), nodes(result, name), strict=name != "CastLike"):
        assert [v is None for v in old.inputs] == [v is None for v in new.inputs]
        assert [not v.name for v in old.outputs] == [not v.name for v in new.outputs]


def test_the_scales_of_a_resize_stay_float32():
    (resize,) = nodes(convert(after_product(*OPERATORS["Resize"])), "Resize")
    assert [value and value.dtype for value in resize.inputs] == [F16, None, F32]


def test_constant_of_shape_without_a_value():
    model = model_of(
        """g (float[N,8] x) => (float[N,8] y) {
            h = MatMul(x, w)  s = Shape(h)  z = ConstantOfShape(s)  m = Max(h, z)  y = MatMul(m, w)
        }"""
    )
    assert types(assert_close(model), "ConstantOfShape") == [F16]


def test_an_operator_without_a_float16_form():
    model = after_product(
        "b = Reshape(h, boxes) s = Reshape(k, scores) y = NonMaxSuppression(b, s, most)",
        "int64[?,3] y",
        "int64[3] boxes = {1, 8, 4}, int64[3] scores = {1, 1, 8}, int64[1] most = {1},"
        " float[8] k = {1, 2, 3, 4, 5, 6, 7, 8}",
    )
    assert "NonMaxSuppression has no float16 form" in why(assert_close(model))


@pytest.mark.parametrize(
    "draw",
    ["RandomNormal<shape = [4, 8], seed = 1.0>()", "RandomUniformLike<seed = 1.0>(h)"],
)
def test_random_generators_stay_float32(draw):
    result = assert_close(after_product(f"r = {draw} s = Add(r, h) y = MatMul(s, w)"), judge=run)
    assert types(result, draw.partition("<")[0]) == [F32]
    assert types(result, "MatMul") == [F16, F16]


def test_a_custom_operator_sees_what_it_saw():
    result = convert(
        after_product("c = custom.Op(h, w) y = MatMul(c, w)", constants="float[4,8] c")
    )
    (custom,) = nodes(result, "Op")
    assert {value.dtype for value in (*custom.inputs, *custom.outputs)} == {F32}
    assert types(result, "MatMul") == [F16, F16]


def test_a_result_of_unknown_type_is_left_alone():
    result = convert(after_product("c = custom.Op(h) d = Add(c, h) y = Relu(d)"))
    assert nodes(result, "Op")[0].inputs[0].dtype == F32
    assert nodes(result, "Add")[0].inputs[1].dtype == F32


def test_quantizers_keep_their_scales():
    model = after_product(
        "q = QuantizeLinear(h, s) d = DequantizeLinear(q, s) y = MatMul(d, w)",
        constants="float s = {0.0101}",
    )
    result = assert_close(model, min_sqnr=30)
    assert nodes(result, "QuantizeLinear")[0].inputs[1].dtype == F32
    assert types(result, "DequantizeLinear") == [F32]


def wide_model():
    rng = np.random.default_rng(0)
    return parse(
        "g (float[4,64] x) => (float[4,64] y) { h = MatMul(x, a) r = Abs(h) [b] y = MatMul(r, b) }",
        weights={name: rng.standard_normal((64, 64), np.float32) / 8 for name in "ab"},
    )


def test_a_dynamic_int8_model():
    model = as_proto(qwright.quantize(wide_model(), keep="b", verify=False))
    result = assert_close(model, judge=run)
    assert nodes(result, "DynamicQuantizeLinear")[0].inputs[0].dtype == F32
    assert types(result, "MatMul") == [F16]


@pytest.mark.parametrize(
    ("target", "reader", "place"), [("cpu", "MatMulNBits", 2), ("onnx", "DequantizeLinear", 1)]
)
def test_int4_has_float16_scales(target, reader, place):
    model = wide_model()
    result = assert_close(model, to="int4,fp16", target=target, judge=run, min_sqnr=15, verify=True)
    scales = [node.inputs[place] for node in nodes(result, reader)]
    assert [scale.const_value.dtype for scale in scales] == [F16, F16]
    assert operators(result).count("Cast") == 2
    plain = convert(model, "int4", target=target)
    assert nodes(plain, reader)[0].inputs[place].dtype == F32


def test_doubles_and_halves_stay_as_they_are():
    model = after_product(
        "a = Cast<to = 11>(h) y = Add(a, d) b = Cast<to = 10>(h) z = Add(b, f)",
        "double[4,8] y, float16[4,8] z",
        inputs=", double[4,8] d, float16[4,8] f",
    )
    result = assert_close(model)
    assert types(result, "Add") == [ir.DataType.DOUBLE, F16]
    assert operators(result).count("Cast") == 2


def test_a_float16_model_is_refused(tmp_path, capsys, monkeypatch):
    model = parse("g (float16[4] x) => (float16[4] y) { y = Relu(x) }")
    for done in (model, as_proto(convert(model_of(DENSE)))):
        onnx.save(done, given := tmp_path / "half.onnx")
        words = ["quantize", str(given), "-o", str(tmp_path / "out.onnx"), "--to", "fp16"]
        monkeypatch.setattr("sys.argv", ["qwright", *words])
        with pytest.raises(SystemExit, match="2"):
            main()
        assert "nothing in float32" in " ".join(capsys.readouterr().err.split())


def test_bfloat16():
    model = model_of(DENSE, opset=17)
    with pytest.raises(qwright.InputError, match="--target onnx"):
        convert(model, "bf16")
    result, feed = convert(model, "bf16", target="onnx", verify=True), random_feed(model)
    assert types(result, "MatMul") == [ir.DataType.BFLOAT16]
    assert as_proto(result).opset_import[0].version == 22
    assert 35 < sqnr(run(model, feed)["y"], run_truly(result, feed)["y"]) < 60


@pytest.mark.parametrize("flag", [True, False])
def test_if_with_outer_values_and_a_stored_result(flag):
    model = after_product(
        """r = If(c) <
            then_branch = a () => (float[?,8] t) { t = MatMul(h, w) },
            else_branch = b () => (float[1,8] e) <float[1,8] e = {1, 2, 3, 4, 5, 6, 7, 8}> {}>
        y = MatMul(r, w)""",
        inputs=", bool c",
    )
    result = assert_close(model, random_feed(model) | {"c": np.array(flag)})
    assert types(result, "If") == [F16]
    assert operators(result).count("Cast") == 2


LOOP = """l, all = Loop(n, go, h) <body = b (int64 i, bool c, float[4,8] v) =>
    (bool d, float[4,8] next, float[4,8] each) {
        d = Identity(c)  [inner] m = MatMul(v, w)  next = Add(m, h)  each = Relu(m)
    }>
    y = MatMul(l, w)  z = ReduceMax<keepdims = 0>(all)"""
SCAN = """l, all = Scan(start, h) <num_scan_inputs = 1, body = b (float[8] v, float[8] row) =>
    (float[8] next, float[8] each) { [inner] m = MatMul(v, w)  next = Add(m, row)  each = Relu(m) }>
    y = MatMul(all, w)  z = ReduceMax<keepdims = 0>(l)"""


@pytest.mark.parametrize("body", [LOOP, SCAN], ids=["Loop", "Scan"])
@pytest.mark.parametrize(("keep", "inner"), [((), F16), ("inner", F32)])
def test_carried_values(body, keep, inner):
    constants = "int64 n = {3}, bool go = {1}, float[8] start = {1, 0, 1, 0, 1, 0, 1, 0}"
    result = assert_close(after_product(body, "float[4,8] y, float z", constants), keep=keep)
    assert types(result, "MatMul") == [F16, inner, F16]
    assert keep or operators(result).count("Cast") == 3


def test_the_batched_scan_of_opset_8():
    model = model_of(
        """g (float[1,8] v, float[1,4,8] x, float[8,8] w) => (float[1,8] y) {
            l = Scan("", v, x) <num_scan_inputs = 1,
                body = b (float[8] a, float[8] row) => (float[8] next) { next = Add(a, row) }>
            y = MatMul(l, w)
        }""",
        opset=8,
        ir_version=3,
    )
    assert types(assert_close(model, judge=run), "MatMul") == [F16]


def test_a_model_without_standard_operators():
    model = parse("g (float[4,8] x) => (float[4,8] y) { y = com.microsoft.Gelu(x) }")
    del model.opset_import[0]
    assert operators(assert_close(model, judge=run)) == ["Cast", "Gelu", "Cast"]


def test_eye_like_of_integers():
    model = model_of(
        "g (int32[N,8] x) => (float[N,8] y) { e = EyeLike<dtype = 1>(x) y = MatMul(e, w) }"
    )
    assert types(assert_close(model), "EyeLike") == [F32]


def test_local_functions_are_inlined():
    model = model_of(
        """g (float[4,8] x) => (float[4,8] y) { h = local.f(x, w)  y = local.f(h, w) }
        <domain: "local", opset_import: ["" : 21]>
        f (a, b) => (c) { k = Constant<value_float = 0.5>()  m = MatMul(a, b)  c = Max(m, k) }"""
    )
    result = assert_close(model)
    assert types(result, "MatMul") == [F16, F16]
    assert not as_proto(result).functions


SEQUENCE = "e = SequenceEmpty() s = SequenceInsert(e, h) t = SequenceAt(s, i) y = MatMul(t, w)"


@pytest.mark.parametrize(
    ("output", "held"), [("float[4,8] y", F16), ("float[4,8] y, seq(float[4,8]) s", F32)]
)
def test_a_sequence_is_converted_unless_it_is_an_output(output, held):
    result = assert_close(after_product(SEQUENCE, output, "int64 i = {0}"))
    assert types(result, "SequenceAt") == [held]
    assert types(result, "MatMul") == [F16, F16]


def test_sequences_and_optionals_as_inputs():
    model = model_of(
        """g (seq(float[4,8]) s, optional(float[4,8]) o) => (float[4,8] y, optional(float[4,8]) p)
        <int64 i = {0}> {
            a = SequenceAt(s, i)  b = OptionalGetElement(o)  c = Add(a, b)
            y = MatMul(c, w)  p = Optional(y)
        }"""
    )
    result = assert_close(model, {"s": [WEIGHT[:4]], "o": WEIGHT[4:]}, judge=run)
    assert types(result, "MatMul") == [F16]


def test_an_empty_optional_states_its_new_type():
    model = after_product(
        """o = If(c) <
            then_branch = a () => (optional(float[4,8]) t) { t = Optional(h) },
            else_branch = b () => (optional(float[4,8]) e) { e = Optional<type = float[4,8]>() }>
        v = OptionalGetElement(o)  y = MatMul(v, w)""",
        inputs=", bool c",
    )
    result = assert_close(model, random_feed(model) | {"c": np.array(True)}, judge=run)
    assert types(result, "Optional") == [F16, F16]


def test_the_given_model_is_not_changed():
    model = model_of(DENSE)
    before = onnx.printer.to_text(model)
    convert(model, verify=True)
    assert onnx.printer.to_text(model) == before
