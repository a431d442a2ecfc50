"""`lower-qdq` and `raise-qoperators`."""

import numpy as np
import pytest

from tests.rewrite.qdq import CONTRIB, build, check, check_declines, codes, optimize_twice, outline
from tests.support import apply_rules, assert_same_outputs, fired, trap

LOWER, RAISE = "lower-qdq", "raise-qoperators"
EACH = np.float32([0.004, 0.005, 0.006, 0.007])
CONSTANTS = {"s": np.float32(0.125), "so": np.float32(0.1), "sw": EACH, "sb": EACH / 8}
CONSTANTS |= {"k": codes("int8", 4, 4, 2, 2), "m": codes("int8", 4, 4), "zw": np.zeros(4, "int8")}
CONSTANTS |= {"bias": 50 * codes("int32", 4), "f": EACH}
BIAS = "b = DQ<axis=0>(bias, sb)"
CONV = f"w = DQ<axis=0>(k, sw, zw) {BIAS} c = Conv<pads=[1,0,1,0]>(d, w, b)"
GEMM = f"w = DQ(m, sw, zw) {BIAS} c = Gemm(d, w, b)"
FINE = {"so": np.float32(1 / 64)}


def unit(body, storage="uint8", domain="", opset=21, **given):
    x, y = ("[4,4]", "[?,?]") if "Gemm" in body else ("[2,4,5,4]", "[?,?,?,?]")
    zero_point = np.array(3 + 120 * storage.startswith("u"), storage)
    body = f"q = Q(x, s, z) d = DQ(q, s, z) {body} o = Q(c, so, z) y = DQ(o, so, z)"
    constants = CONSTANTS | {"z": zero_point} | given
    return build(f"(float{x} x) => (float{y} y)", body, constants, domain, opset=opset)


@pytest.mark.parametrize("storage", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("body", "given", "name"),
    [
        (CONV, {}, "QLinearConv"),
        (CONV, {"domain": CONTRIB, "opset": 11}, "QLinearConv"),
        ("w = DQ(k, sw) c = Conv(d, w)", {"sw": EACH[0]}, "QLinearConv"),
        ("w = DQ(m, sw, zw) c = MatMul(d, w)", {"zw": np.int8([0, 5, -5, 9])}, "QLinearMatMul"),
        (GEMM, {}, "QGemm"),
        ("w = DQ<axis=0>(m, sw) c = Gemm<transA=1, transB=1>(d, w)", {}, "QGemm"),
        (GEMM.replace("Gemm", "Gemm<alpha=0.5, beta=2.0>"), {"sb": EACH / 32}, "QGemm"),
        (GEMM.replace("Gemm", "Gemm<alpha=-1.0, beta=-1.0>"), {}, "QGemm"),
        ("c = Add(d, d)", {}, "QLinearAdd"),
        ("c = Mul(d, d)", {}, "QLinearMul"),
        ("c = Sigmoid(d)", FINE, "QLinearSigmoid"),
        ("c = LeakyRelu<alpha=0.3>(d)", {}, "QLinearLeakyRelu"),
        ("c = Softmax(d)", FINE, "QLinearSoftmax"),
        ("c = Softmax(d)", FINE | {"opset": 11}, "QLinearSoftmax"),
        ("c = Softmax<axis=1>(d)", FINE, "QLinearSoftmax"),
        ("c = GlobalAveragePool(d)", FINE, "QLinearGlobalAveragePool"),
        ("c = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(d)", FINE, "QLinearAveragePool"),
        (
            "c = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(d)",
            FINE,
            "QLinearAveragePool",
        ),
        ("c = Concat<axis=-1>(d, d, d)", {}, "QLinearConcat"),
    ],
)
def test_there_and_back(body, given, name, storage):
    model = unit(body, storage, **given)
    raised = apply_rules(check(model, LOWER, f"Q {name} DQ", min_sqnr=30), RAISE)
    assert set(outline(raised).split()) == set(outline(model).split())
    assert_same_outputs(model, raised, min_sqnr=40)


@pytest.mark.parametrize(
    ("body", "given", "why"),
    [
        (CONV, {"sb": EACH / 7}, "bias's scale"),
        (GEMM.replace("Gemm", "Gemm<beta=2.0>"), {}, "bias's scale"),
        (CONV.replace("w, b)", "w, f)"), {}, "not int32"),
        (CONV.replace("axis=0>(k", "axis=1>(k"), {}, "output channels"),
        (CONV, {"zw": np.int8([0, 1, 0, 0])}, "one zero point"),
        (CONV, {"storage": "int16"}, "8-bit"),
        (CONV, {"storage": "int4"}, "8-bit"),
        (CONV, {"so": np.float32(-0.1)}, "not positive"),
        (CONV, {"domain": CONTRIB, "opset": 9}, "opset"),
        ("c = Add(d, f)", {}, "not quantized"),
        ("a = Add(d, d) c = Relu(a)", {}, "Relu"),
        ("c = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(d)", {}, "attributes"),
        (
            "c = AveragePool<kernel_shape=[2,2],strides=[2,2],ceil_mode=1,count_include_pad=1>(d)",
            {},
            "padding",
        ),
        ("c = Softmax(d)", {"so": np.float32(0.03)}, "whole number"),
    ],
)
def test_units_that_stay(body, given, why):
    check_declines(unit(body, **given), LOWER, why)


def blocked(storage="int4", rows=48, block=16, real="float32", zeros=False, more="", tail=""):
    shape, low = (-(-rows // block), 6), -8 * storage.startswith("i")
    constants = {"k": codes(storage, rows, 6, low=low, high=low + 16)}
    constants["s"] = np.linspace(0.01, 0.1, np.prod(shape)).reshape(shape).astype(real)
    constants["z"] = codes(storage, *shape, low=0, high=7)
    body = f"w = DQ<axis=0, block_size={block}>(k, s{', z' * zeros}) y = MatMul(x, w) {tail}"
    kind = real.replace("32", "")
    return build(f"({kind}[2,3,{rows}] x) => ({kind}[2,3,6] y{more})", body, constants)


@pytest.mark.parametrize("storage", ["int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize(
    "given", [{}, {"zeros": True}, {"rows": 41}, {"block": 64}, {"real": "float16"}], ids=str
)
def test_blocked_there_and_back(storage, given):
    model, floor = blocked(storage, **given), 50 if "real" in given else 100
    lowered = check(model, LOWER, "MatMulNBits", min_sqnr=floor)
    assert_same_outputs(model, check(lowered, RAISE, "DQ MatMul", min_sqnr=floor))


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"block": 24}, "blocks of 16"),
        ({"storage": "int16"}, "4 or 8 bits"),
        ({"rows": 4096, "more": ", float[4096,6] v", "tail": "v = Neg(w)"}, "would grow"),
    ],
)
def test_blocks_that_stay(given, why):
    check_declines(blocked(**given), LOWER, why)


def nbits(inputs="k, s", bits=4, **options):
    body = f"y = {CONTRIB}MatMulNBits<K=32, N=4, block_size=16, bits={bits}>(x, {inputs})"
    constants = {"k": codes("uint8", 4, 2, 2 * bits, low=0, high=256), "s": np.tile(EACH, 2)}
    constants |= {"f": EACH, "order": np.int32([0, 1] * 16)}
    return build("(float[3,32] x) => (float[3,4] y)", body, constants, **options)


def qgemm(inputs, y="float", opset=21, **given):
    body = f"y = {CONTRIB}QGemm(x, s, z, m, sw, zw{inputs})"
    constants = CONSTANTS | {"z": np.uint8(9)} | given
    return build(f"(uint8[4,4] x) => ({y}[4,4] y)", body, constants, opset=opset)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nbits(), "DQ MatMul"),
        (nbits(bits=8), "DQ MatMul"),
        (nbits(bits=2, opset=25, ir_version=13), "DQ MatMul"),
        (nbits("k, s, , , f"), "DQ MatMul Add"),
        (qgemm(", bias"), "DQ DQ DQ Gemm"),
        (qgemm(", , so, z", "uint8"), "DQ DQ Gemm Q"),
    ],
    ids=range(6),
)
def test_raising_spells_out_what_is_implied(model, expected):
    check(model, RAISE, expected, min_sqnr=60)


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (nbits(opset=17), "--opset 21"),
        (nbits("k, s, , order"), "reordered"),
        (nbits("k, s, s"), "fractional"),
        (nbits(bits=3), "3 bits"),
        (qgemm(", bias", bias=np.int32([5])), "bias"),
        (qgemm("", opset=10), "--opset 11"),
    ],
    ids=range(6),
)
def test_operators_that_stay(model, why):
    check_declines(model, RAISE, why)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("bias_scale_mismatch", 0),
        ("bias_overflows_int32", 0),
        ("blocked_dq_matmul_shared", 3),
        ("contrib_qdq", 0),
        ("convtranspose_groups", 0),
        ("gather_block_int4", 0),
    ],
)
def test_traps(name, count):
    lowered = optimize_twice(trap(name), allow=LOWER)
    raised = optimize_twice(lowered.model, allow=RAISE)
    assert fired(lowered).get(LOWER, 0) == fired(raised).get(RAISE, 0) == count
    for result in (lowered, raised):
        assert_same_outputs(trap(name), result, min_sqnr=100)


def test_a_shared_weight_is_stored_once():
    graph = optimize_twice(trap("blocked_dq_matmul_shared"), allow=LOWER).model.graph
    assert len({node.inputs[1] for node in graph}) == 2


def test_float_weights_reach_integer_operators_in_one_run():
    model = trap("shared_weight_and_bias")
    result = optimize_twice(model, allow=["quantize-weight-bias", LOWER])
    assert outline(result) == "Q QLinearConv DQ Q QLinearConv DQ"


def test_activations_become_unsigned_before_they_are_lowered_for_a_cpu():
    model = unit(CONV, "int8")
    check_declines(model, LOWER, "slow on int8", target="cpu")
    result = optimize_twice(model, allow=LOWER, target="cpu")
    assert outline(result) == "Q QLinearConv DQ"
    assert result.model.graph[1].inputs[2].dtype.numpy() == np.uint8


def test_a_tied_weight_is_not_raised():
    body = f"y = {CONTRIB}MatMulNBits<K=32, N=4096, block_size=32>(x, k, s) v = Gather(k, i)"
    constants = {"k": codes("uint8", 4096, 1, 16), "s": np.ones(4096, "f")}
    signature = "(float[1,32] x, int64 i) => (float[1,4096] y, uint8[1,16] v)"
    check_declines(build(signature, body, constants), RAISE, "would grow")
