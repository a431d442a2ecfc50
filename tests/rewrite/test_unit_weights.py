import numpy as np
import pytest

from tests.rewrite import qdq
from tests.rewrite.qdq import CONTRIB, check, check_declines, codes, normal, optimize_twice, stored
from tests.support import apply_rules, assert_same_outputs, fired, trap

RULE = "quantize-weight-bias"
SHAPES = {"Conv": (6, 4, 2, 2), "ConvTranspose": (4, 3, 2, 2), "Gemm": (4, 6)}


def unit(node, tail="", before="", more="", real="float32", storage="int8", options=None, **given):
    """DQ -> `node` -> `tail` -> Q, where the tail turns `c` into `t`."""
    name = node.replace("<", "(").partition("(")[0]
    floats = {"s": 0.125, "so": 0.125, "w": normal(*SHAPES[name]), "b": 9 * normal(6, seed=1)}
    floats |= {"lo": -3, "hi": 6, "sw": np.linspace(0.004, 0.009, 6)}
    constants = {key: np.array(value, real) for key, value in floats.items()}
    constants |= {"z": np.zeros((), storage), "k": codes("int8", *SHAPES[name])} | given
    body = f"""q = Q(x, s, z) d = DQ(q, s, z) {before} c = {node} {tail}
        o = Q({"t" if tail else "c"}, so, z) y = DQ(o, so, z)"""
    kind = real.replace("32", "")
    x, y = ("[5,4]", "[5,?]") if name == "Gemm" else ("[1,4,5,5]", "[1,?,?,?]")
    return qdq.build(f"({kind}{x} x) => ({kind}{y} y{more})", body, constants, **(options or {}))


@pytest.mark.parametrize(
    ("node", "given", "scales"),
    [
        ("Conv(d, w, b)", {}, 6),
        ("Conv<group=2>(d, w, b)", {"w": normal(6, 2, 2, 2)}, 6),
        ("ConvTranspose(d, w, b)", {"b": normal(3)}, 3),
        ("ConvTranspose<group=2>(d, w, b)", {}, 3),
        ("ConvTranspose<group=4>(d, w, b)", {"w": normal(4, 1, 2, 2), "b": normal(4)}, 1),
        ("Gemm(d, w, b)", {}, 6),
        ("Gemm<transB=1>(d, w, b)", {"w": normal(6, 4)}, 6),
        ("Gemm<alpha=-0.5, beta=2.0>(d, w, b)", {}, 6),
        ("Gemm(d, w, b)", {"b": np.float32(2)}, 6),
        ("Gemm(d, w, b)", {"b": normal(5, 1)}, 6),
        ("Gemm(d, w, b)", {"b": normal(5, 6)}, 6),
        ("Gemm(d, w, b)", {"w": normal(4, 6) * np.float32([0, 1, 1, 1, 1, 1])}, 6),
        ("Gemm(d, w, b)", {"w": normal(4, 6) * np.float32([1e-12, 1, 1, 1, 1, 1])}, 6),
        ("Gemm(d, w, b)", {"w": np.zeros((4, 6), "f")}, 6),
        ("Conv(d, w, b)", {"storage": "int16"}, 6),
        ("Conv(d, w, b)", {"real": "float16"}, 6),
        ("Conv(d, w, b)", {"options": {"opset": 11}}, 1),
        ("Conv(d, w, b)", {"storage": "int16", "options": {"opset": 17, "domain": CONTRIB}}, 6),
        ("Conv(d, w, b)", {"real": "float16", "options": {"opset": 17, "domain": CONTRIB}}, 6),
    ],
)
def test_weight_and_bias(node, given, scales):
    name = node.replace("<", "(").partition("(")[0]
    result = check(unit(node, **given), RULE, f"Q DQ DQ DQ {name} Q DQ", min_sqnr=30)
    (weight,), (bias,) = stored(result, name, 1), stored(result, name, 2)
    assert (weight[0].dtype, weight[1].size, bias[0].dtype) == (np.int8, scales, np.int32)
    np.testing.assert_array_equal(bias[1], np.resize(weight[1] / 8, bias[1].shape))
    assert not {a.name for n in result.graph.node for a in n.attribute} & {"alpha", "beta"}


@pytest.mark.parametrize(
    ("tail", "between"),
    [
        ("t = Relu(c)", "Relu"),
        ("t = Clip(c, lo, hi)", "Clip"),
        ("r = Relu(c) u = Clip(r, lo, hi) t = Relu(u)", "Relu Clip Relu"),
    ],
)
def test_through_clamps(tail, between):
    check(unit("Conv(d, w)", tail), RULE, f"Q DQ DQ Conv {between} Q DQ", min_sqnr=30)


@pytest.mark.parametrize(
    ("tail", "more"),
    [
        ("t = Abs(c)", ""),
        ("t = Relu(c)", ", float[5,6] c"),
        ("t = Relu(c)", ", float[5,6] t"),
        ("t = Relu(c) v = Neg(t)", ", float[5,6] v"),
    ],
)
def test_no_clear_path_to_q(tail, more):
    check_declines(unit("Gemm(d, w, b)", tail, more=more), RULE, "does not reach a Q")


def test_propagation_brings_the_q_closer():
    model = unit("Conv(d, w, b)", "r = Relu(c) t = Transpose<perm=[0,2,3,1]>(r)")
    check_declines(model, RULE, "does not reach a Q")
    assert fired(optimize_twice(model, allow=RULE))[RULE] == 1


@pytest.mark.parametrize("how", ["", "<alpha=2.0, beta=0.5>"])
def test_a_quantized_weight_keeps_its_codes(how):
    model = unit(f"Gemm{how}(d, v, b)", before="v = DQ(k, sw)")
    result = check(model, RULE, "Q DQ DQ DQ Gemm Q DQ", min_sqnr=30)
    np.testing.assert_array_equal(stored(result, "Gemm", 1)[0][0], codes("int8", 4, 6))


@pytest.mark.parametrize(
    ("node", "given", "why"),
    [
        ("Gemm(x, w, b)", {}, ""),
        ("Gemm(d, w, b)", {"w": np.full((4, 6), np.inf, "f")}, "not finite"),
        ("Gemm(d, w, b)", {"s": np.float32(-0.1)}, "positive"),
        ("Gemm(d, v, b)", {"before": "v = DQ<axis=0>(k, sw)", "sw": normal(4)}, "channels"),
        ("Gemm(d, v, b)", {"before": "v = DQ(k, sw)", "sw": np.float32(1e-12)}, "overflows"),
        ("Gemm(d, v, b)", {"before": "v = Sin(w)"}, "neither"),
        (
            "Gemm(d, v, b)",
            {"before": "v = DQ<output_dtype=1>(k, sw)", "sw": np.float16(0.01)}
            | {"options": {"opset": 23, "ir_version": 11}},
            "type",
        ),
    ],
)
def test_declines(node, given, why):
    check_declines(unit(node, **given), RULE, why)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("bias_overflows_int32", 0),
        ("bias_scale_mismatch", 0),
        ("convtranspose_groups", 1),
        ("shared_weight_and_bias", 2),
    ],
)
def test_traps(name, count):
    for result in (apply_rules(trap(name), RULE), optimize_twice(trap(name), allow=RULE)):
        assert fired(result).get(RULE, 0) == count
        assert_same_outputs(trap(name), result, min_sqnr=35)


def test_a_shared_bias_is_stored_at_each_input_scale():
    first, second = stored(apply_rules(trap("shared_weight_and_bias"), RULE), "Conv", 2)
    np.testing.assert_allclose(first[1], 16 * second[1], rtol=1e-6)
