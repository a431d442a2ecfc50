import numpy as np
import pytest

import qwright
from tests.rewrite import fitting, qdq
from tests.rewrite.fitting import F32, IMAGE, TOKENS, pair, plain, quantized
from tests.rewrite.qdq import normal, optimize_twice, outline, stored
from tests.support import apply_rules, as_proto, assert_same_outputs, fired


def check(model, rule, expected, **options):
    return qdq.check(model, rule, expected, target="qnn", **options)


def check_declines(model, rule, why=""):
    qdq.check_declines(model, rule, why, target="qnn")


def attributes(model, op_type):
    node = next(node for node in as_proto(model).graph.node if node.op_type == op_type)
    return {a.name: list(a.ints) or a.i for a in node.attribute}


def test_dynamic_dims_are_an_error_that_names_each():
    model = plain("[batch, ?, 3]", "[batch, ?, 3]", "y = Relu(x)")
    with pytest.raises(qwright.InputError, match="--dim batch=N --dim x_dim1=N"):
        qwright.optimize(model, target="qnn")
    assert outline(qwright.optimize(model, target="qnn", dim={"batch": 1, "x_dim1": 2})) == "Relu"


def test_the_target_needs_no_allow_for_a_float_weight_and_obeys_skip():
    result = optimize_twice(fitting.float_weight(), target="qnn")
    assert ("quantize-weight-bias", "lossy") in [
        (c.rule, c.fidelity) for c in result.report.changes
    ]
    assert stored(result, "Conv", 1)[0][0].dtype == np.int8
    for options in ({"target": "qnn", "skip": "quantize-weight-bias"}, {"target": "cpu"}):
        kept = qwright.optimize(fitting.float_weight(), verify=False, **options)
        assert "quantize-weight-bias" not in fired(kept)


def test_a_clamp_that_q_does_not_absorb_becomes_a_unit():
    body = "c = Conv(a, w) r = Relu(c) b = Clip(r, , root)"
    model, rule = quantized(IMAGE, [1, 2, 6, 6], body), "quantize-before-clamp"
    check(model, rule, "Q DQ Conv Q DQ Relu Q DQ Clip Q DQ")
    check_declines(fitting.float_weight(s=F32(-0.1)), rule, "not positive")
    absorbed = qwright.optimize(fitting.float_weight(z=np.uint8(0)), target="qnn", verify=False)
    assert outline(absorbed) == "Q DQ DQ DQ Conv Q DQ"


def stored_codes(model):
    graph = as_proto(model).graph
    names = {tensor.name for tensor in graph.initializer}
    return {n.input[0] for n in graph.node if n.op_type == "DequantizeLinear"} & names


@pytest.mark.parametrize("first", ["full, unit, z0", "full, fine, z"])
def test_codes_that_are_read_on_two_grids_are_copied(first):
    model, rule = fitting.two_constants(first), "give-each-scale-its-codes"
    assert len(stored_codes(check(model, rule, "Q DQ DQ Mul Q DQ DQ Mul Q DQ"))) == 2
    assert len(stored_codes(optimize_twice(model, target="qnn"))) == 2
    check_declines(fitting.two_constants("full, fine, z0"), rule)
    qdq.check_declines(model, rule, target="cpu")


@pytest.mark.parametrize(
    "target, scale, count", [("qnn", "fine", 2), ("qnn", "unit", 1), ("cpu", "fine", 1)]
)
def test_equal_codes_are_merged_unless_the_npu_would_mix_up_their_scales(target, scale, count):
    model = fitting.two_constants(second=f"twin, {scale}, z0", twin=np.uint8(255))
    assert len(stored_codes(optimize_twice(model, target=target))) == count


@pytest.mark.parametrize(
    "target, scale, count", [("qnn", "fine", 2), ("qnn", "unit", 1), ("cpu", "fine", 1)]
)
def test_equal_nodes_are_merged_unless_the_npu_would_mix_up_their_scales(target, scale, count):
    body = f"""k = Constant<value = uint8 {{255}}>() m = Constant<value = uint8 {{255}}>()
        c = DQ(k, unit, z0) d = DQ(m, {scale}, z0) p = Mul(x, c) y = Add(p, d)"""
    model = plain(TOKENS, TOKENS, body)
    result = apply_rules(model, "merge-equal-nodes", target=target)
    assert [node.op_type for node in as_proto(result).graph.node].count("Constant") == count
    assert_same_outputs(model, result)


def test_a_node_on_codes_becomes_a_unit():
    check(fitting.pool_on_codes(), "wrap-node-on-codes", "Q DQ MaxPool Q DQ")
    check_declines(fitting.pool_on_codes(s=F32(-0.1)), "wrap-node-on-codes", "not positive")
    qdq.check_declines(fitting.pool_on_codes(), "wrap-node-on-codes", target="cpu")


def test_moved_data_is_quantized_on_both_sides():
    after = plain([2, 3], [3, 2], pair("x", "a") + "t = Transpose(a) y = Sigmoid(t)")
    check(after, "requantize-moved-data", "Q DQ Transpose Q DQ Sigmoid")
    before = plain([2, 3], [3, 2], "t = Transpose(x)" + pair("t", "y"))
    check(before, "quantize-before-moving", "Q DQ Transpose Q DQ")
    whole = quantized([2, 3], [3, 2], "b = Transpose(a)")
    assert not fired(qwright.optimize(whole, target="qnn", verify=False))
    assert outline(qwright.optimize(whole, target="cpu", verify=False)) == "Q Transpose DQ"


def test_reshapes_merge_across_a_pair_on_their_grid():
    def chain(grid):
        body = f"r = Reshape(a, flat) {pair('r', 'c', grid)} b = Reshape(c, whole)"
        return quantized([2, 3], [3, 2], body, flat=[6], whole=[3, 2])

    check(chain("s, z"), "merge-reshape-units", "Q DQ Reshape Q DQ")
    check_declines(chain("sv, z"), "merge-reshape-units")


def test_a_node_that_makes_new_values_gains_no_pair():
    joined = pair("x", "a") + pair("x", "c", "sv, z") + "y = Concat<axis = 0>(a, c)"
    check_declines(plain([2], [4], joined), "requantize-moved-data", "one grid")
    filled = plain([2], [4], pair("x", "a") + "y = Pad(a, pads, root)", pads=[1, 1])
    check_declines(filled, "requantize-moved-data", "no code")
    linear = 'r = Resize<mode = "linear">(x, , , sizes)' + pair("r", "y")
    check_declines(plain([2, 2], [4, 4], linear, sizes=[4, 4]), "quantize-before-moving", "new")


def test_gelu_is_fused_through_pairs():
    check(fitting.spelled_gelu(), "fuse-quantized-gelu", "Q DQ Gelu Q DQ", min_sqnr=30)
    check_declines(fitting.spelled_gelu(half=F32(0.6)), "fuse-quantized-gelu")
    check_declines(fitting.spelled_gelu(root=F32(1.2)), "fuse-quantized-gelu")


def test_layer_norm_is_fused_through_pairs_with_its_gain_and_bias():
    rule = "fuse-quantized-layer-norm"
    check(fitting.spelled_layer_norm(), rule, "Q DQ LayerNormalization Q DQ", min_sqnr=22)
    check_declines(fitting.spelled_layer_norm(two=F32(4)), rule)


NORM = """m = ReduceMean<axes = [-1]>(a) c = Sub(a, m) {} p = Pow({}, two)
    v = ReduceMean<axes = [-1]>(p) e = Add(v, eps) r = Sqrt(e) n = Div({}, r) """


@pytest.mark.parametrize(
    ("rest", "left"),
    [
        ("q = Q(n, s, z) k = DQ(q, sv, z) b = Mul(k, gain)", "Mul"),
        (pair("n", "k", "s, z0") + "b = Mul(k, gain)", "Mul"),
        ("h = Mul(n, gain)" + pair("h", "k", "s, z0") + "b = Add(k, shift)", "Add"),
    ],
)
def test_layer_norm_ends_at_a_pair_that_rescales_or_is_a_relu(rest, left):
    model = quantized(TOKENS, TOKENS, NORM.format("", "c", "c") + rest, 17)
    expected = f"Q DQ LayerNormalization Q DQ {left} Q DQ"
    check(model, "fuse-quantized-layer-norm", expected, min_sqnr=40)


@pytest.mark.parametrize("readers", ["kc", "ck"])
def test_a_relu_on_the_centred_values_makes_no_layer_norm(readers):
    body = NORM.format(pair("c", "k", "s, z0"), *readers) + "b = Mul(n, gain)"
    check_declines(quantized(TOKENS, TOKENS, body, 17), "fuse-quantized-layer-norm")


@pytest.mark.parametrize(
    ("make", "raised"), [(fitting.spelled_gelu, 20), (fitting.spelled_layer_norm, 17)]
)
def test_the_opset_is_raised_as_far_as_a_fusion_needs(make, raised):
    result = optimize_twice(make(opset=13), target="qnn")
    assert result.model.opset_imports[""] == raised
    assert any(f"from 13 to {raised}" in note for note in result.report.notes)
    for options in ({"target": "qnn", "opset": 13}, {"target": "cpu"}):
        kept = qwright.optimize(make(opset=13), verify=False, **options)
        assert kept.model.opset_imports[""] == 13


def test_a_norm_gets_an_unsigned_gain_and_an_int32_bias():
    expected = "Q DQ DQ DQ LayerNormalization Q DQ"
    model = check(fitting.signed_gain(), "unsigned-gain", expected)
    assert stored(model, "LayerNormalization", 1)[0][0].dtype == np.uint8
    model = check(fitting.signed_gain(), "requantize-bias", expected, min_sqnr=40)
    assert stored(model, "LayerNormalization", 2)[0][0].dtype == np.int32
    check_declines(fitting.signed_gain(z=np.int8(0), uq=np.zeros(8, np.int8)), "unsigned-gain")
    check_declines(fitting.signed_gain(fine=F32(1e-12)), "requantize-bias", "overflows")


@pytest.mark.parametrize(("wz", "min_sqnr"), [([3, -4], None), ([100, -120], 30)])
def test_a_weight_is_centred_and_keeps_its_values_where_they_fit(wz, min_sqnr):
    model = fitting.skewed_weight(wz=np.int8(wz))
    result = check(model, "centre-weight", "Q DQ DQ DQ Conv Q DQ", min_sqnr=min_sqnr)
    assert not stored(result, "Conv", 1)[0][2].any()
    check_declines(fitting.skewed_weight(wz=np.int8([0, 0])), "centre-weight")


def test_a_constant_operand_gets_codes():
    rule = "quantize-constant-operand"
    product = quantized(TOKENS, [1, 4, 4], "b = MatMul(a, matrix)")
    check(product, rule, "Q DQ DQ MatMul Q DQ", min_sqnr=30)
    check(quantized(TOKENS, TOKENS, "b = Sub(shift, a)"), rule, "Q DQ DQ Sub Q DQ", min_sqnr=30)
    check_declines(plain(TOKENS, TOKENS, pair("x", "a") + "y = Add(a, shift)"), rule)
    check_declines(quantized([2], [2], "b = Div(a, d)", d=F32([1e-4, 1])), rule, "zero")


@pytest.mark.parametrize(
    ("order", "steps"), [([0, 1, 4, 5, 2, 3], 1), ([5, 4, 3, 2, 1, 0], 3)], ids=str
)
def test_a_transpose_is_done_on_fewer_axes(order, steps):
    shape = [2, 3, 2, 3, 4, 2]
    model = plain(shape, [shape[a] for a in order], f"y = Transpose<perm = {order}>(x)")
    result = apply_rules(model, "reduce-transpose-rank", target="qnn")
    assert outline(result) == "Reshape Transpose " * steps + "Reshape"
    assert_same_outputs(model, result)
    check_declines(plain([2] * 5, [2] * 5, "y = Transpose(x)"), "reduce-transpose-rank")


def test_elementwise_operators_join_the_axes_that_broadcast_alike():
    rule, shape = "reduce-elementwise-rank", [2, 3, 2, 3, 2, 3]
    model = plain(shape, shape, "y = Add(x, c)", c=normal(3, 1, 1, 2, 3))
    check(model, rule, "Reshape Reshape Add Reshape")
    check_declines(plain(shape, shape, "y = Add(x, c)", c=normal(3, 1, 3, 1, 3)), rule, "groups")
    check(plain([2] * 5, [2] * 5, "y = Tanh(x)"), rule, "Reshape Tanh Reshape")
    check_declines(plain([2] * 5, [2] * 5, "y = Sigmoid(x)"), rule)


def test_no_tensor_of_a_quantized_pixel_shuffle_stays_over_the_limit():
    result = optimize_twice(fitting.pixel_shuffle(), target="qnn")
    assert outline(result) == "Q DQ Reshape Q DQ Transpose Q DQ Reshape Q DQ"
    assert max(len(t.shape) for t in qwright.infer_shapes(result.model).report.shapes.tensors) == 5


@pytest.mark.parametrize(
    ("node", "mode", "pads"),
    [
        ("Conv<{}>(x, w1)", "SAME_UPPER", [0, 1]),
        ("ConvTranspose<{}>(x, w1)", "SAME_LOWER", [1, 0]),
        ("MaxPool<{}>(x)", "SAME_LOWER", [1, 0]),
        ("AveragePool<{}>(x)", "VALID", [0, 0]),
    ],
)
def test_auto_pad_becomes_pads(node, mode, pads):
    body = "y = " + node.format(f'kernel_shape = [3], strides = [2], auto_pad = "{mode}"')
    model, name = plain([1, 2, 8], "[1, 2, ?]", body), node.partition("<")[0]
    assert attributes(check(model, "make-auto-pad-explicit", name), name)["pads"] == pads
    qdq.check_declines(model, "make-auto-pad-explicit", target="cpu")


def test_auto_pad_stays_where_it_would_be_negative():
    body = 'y = Conv<strides = [8], auto_pad = "SAME_UPPER">(x, w1)'
    check_declines(plain([1, 2, 8], [1, 2, 1], body), "make-auto-pad-explicit", "stride")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "AveragePool"),
        (", count_include_pad = 1", "AveragePool"),
        (", count_include_pad = 1, pads = [1, 1]", "Pad AveragePool"),
    ],
)
def test_ceil_mode_becomes_pads(options, expected):
    rule = "replace-ceil-mode"
    result = check(fitting.ceil_pool(options), rule, f"Q DQ {expected} Q DQ", min_sqnr=40)
    assert attributes(result, "AveragePool")["pads"] == [0, 1]
    check_declines(fitting.ceil_pool(f"{options}, dilations = [2]"), rule, "dilations")


def test_a_pad_names_every_axis():
    check(fitting.padded_by_axes(), "pad-every-axis", "Q DQ Pad Q DQ")
    check_declines(fitting.padded("constant", [1] * 8), "pad-every-axis")


@pytest.mark.parametrize(
    ("mode", "pads", "shape", "expected"),
    [
        ("wrap", [0, 0, 1, 0, 0, 2], TOKENS, "Slice Slice Concat"),
        ("reflect", [0, 0, -1, 1, 0, 0, 2, 0], IMAGE, "Slice Pad"),
        ("edge", [0] * 9 + [2], [1, 2, 3, 3, 3], "Slice Slice Concat"),
    ],
)
def test_a_pad_that_is_not_taken_becomes_slices(mode, pads, shape, expected):
    check(fitting.padded(mode, pads, shape), "pad-with-slices", f"Q DQ {expected} Q DQ")


def test_other_pads_stay():
    check_declines(fitting.padded("reflect", [0, 0, 1, 0, 0, 2], TOKENS), "pad-with-slices")
    check_declines(fitting.padded("wrap", [0, 0, 9, 0, 0, 0], TOKENS), "pad-with-slices", "wider")
