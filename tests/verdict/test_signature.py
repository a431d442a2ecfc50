"""Roles come from the graph, whatever the names."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qwright
from qwright.runtime.generate import Generator
from qwright.runtime.signature import Sense, Signature
from tests.support import parse

RNG = np.random.default_rng(0)
CONSTANTS = {
    "w": RNG.standard_normal((8, 8)).astype("f"),
    "vector": RNG.standard_normal(8).astype("f"),
    "low": np.float32(-1e4),
    "zero": np.float32(0),
    "one": np.float32(1),
    "none": np.int64(0),
    "last": np.array([2]),
    "middle": np.array([1]),
}
KEEPS, HIDES, ADDS = Sense.ONE_KEEPS, Sense.ONE_HIDES, Sense.ADDITIVE
ATTEND = "p = Softmax(z) y = MatMul(p, h)"


def masked(kind, body, name="m", length="T"):
    start = (
        f"h = MatMul(x, w) t = Transpose<perm=[0,2,1]>(h) s = MatMul(h, t) m2 = Identity({name})"
    )
    start += " rows = Unsqueeze(m2, last) keys = Unsqueeze(m2, middle)"
    inputs = f"float[B,{length},8] x, {kind}[B,{length}] {name}"
    return parse(f"g ({inputs}) => (float[B,{length},8] y) {{ {start} {body} }}", weights=CONSTANTS)


def signature(model):
    return Signature.of(ir.from_proto(model))


@pytest.mark.parametrize("name", ["m", "padding_mask"])
@pytest.mark.parametrize(
    ("kind", "body", "sense"),
    [
        ("bool", "y = Where(rows, zero, h)", HIDES),
        ("bool", "y = Where(rows, h, zero)", KEEPS),
        ("bool", "n = Not(rows) f = Cast<to=1>(n) y = Mul(h, f)", HIDES),
        ("int64", "f = Cast<to=1>(rows) y = Mul(f, h)", KEEPS),
        ("float", "y = Mul(h, rows)", KEEPS),
        ("int64", f"e = Equal(keys, none) z = Where(e, low, s) {ATTEND}", KEEPS),
        ("float", f"i = Sub(one, keys) b = Mul(i, low) z = Add(s, b) {ATTEND}", KEEPS),
        ("float", f"b = Mul(keys, low) z = Add(s, b) {ATTEND}", HIDES),
        ("bool", f"b = Where(keys, low, zero) z = Add(b, s) {ATTEND}", HIDES),
        ("float", f"z = Add(s, keys) {ATTEND}", ADDS),
        (
            "float",
            f"k = Constant<value_float=-30.0>() b = Mul(keys, k) z = Add(s, b) {ATTEND}",
            HIDES,
        ),
        ("bool", "y = Where(rows, h, x)", None),
        ("int64", "f = Cast<to=1>(rows) v = Mul(f, vector) y = Add(h, v)", None),
        ("float", "i = Sub(one, rows) a = Mul(h, rows) b = Mul(x, i) y = Add(a, b)", None),
    ],
)
def test_a_masks_sense_is_how_the_graph_uses_it(kind, body, sense, name):
    assert signature(masked(kind, body, name)).inputs[name].sense is sense


def test_a_name_decides_only_where_the_graph_does_not():
    assert signature(masked("bool", "y = Neg(h)", "a_mask")).inputs["a_mask"].sense is KEEPS
    for name in ("m", "padding_mask"):
        assert signature(masked("bool", "y = Neg(h)", name)).inputs[name].sense is None


def test_a_mask_is_followed_into_a_function():
    model = masked("bool", "y = local.Hide(rows, h, zero)", "attention_mask")
    text = '<domain: "local", opset_import: ["": 21]> Hide (a, b, c) => (d) { d = Where(a, c, b) }'
    model.functions.append(onnx.parser.parse_function(text))
    assert signature(model).inputs["attention_mask"].sense is HIDES


def test_a_vector_of_settings_is_no_mask():
    body = "g = Gather(scales, none) y = Mul(x, g)"
    model = parse(
        f"g (float[B,3] x, float[3] scales) => (float[B,3] y) {{ {body} }}", weights=CONSTANTS
    )
    assert not signature(model).masks


def test_generated_masks_have_the_graphs_sense():
    model = ir.from_proto(masked("bool", "y = Where(rows, zero, h)"))
    plain, padded, _ = (next(each)["m"] for each in Generator(model).samples(stress=False))
    assert not plain.any() and not padded[0].any() and padded[1].tolist()[-4:] == [0, 1, 1, 1]


@pytest.mark.parametrize("length", ["T", 6])
@pytest.mark.parametrize("filling", [1e6, np.nan, np.inf])
def test_hidden_positions_of_an_output_count_nowhere(filling, length):
    body = "kept = Where(rows, h, zero) y = Mul(h, gain)"
    a, b = (
        masked("bool", f"gain = Constant<value_float={x}>() {body}", length=length)
        for x in (1.0, 1.1)
    )
    x, kept = RNG.standard_normal((8, 6, 8)).astype("f"), np.arange(6) < RNG.integers(0, 6, (8, 1))
    x[~kept] = filling
    (error,) = qwright.compare(a, b, data={"x": x, "m": kept}).verification.outputs
    assert error.sqnr_db == pytest.approx(20, abs=0.01) and error.max_abs_error < 2


def test_as_many_classes_as_tokens_are_no_positions():
    body = "k = Where(rows, h, zero) y = ReduceSum<keepdims=0>(k, middle)"
    model = masked("bool", body, length=8)
    del model.graph.output[0].type.tensor_type.shape.dim[2]
    assert signature(model).kept("y", (1, 8), {"m": np.arange(8)[None] < 3}).all()


def test_time_may_come_before_the_batch():
    body = "t = Transpose(m) rows = Unsqueeze(t, last) y = Where(rows, zero, x)"
    graph = f"g (float[T,B,8] x, bool[B,T] m) => (float[T,B,8] y) {{ {body} }}"
    hidden = np.array([[0, 0, 1], [0, 1, 1]], bool)
    kept = signature(parse(graph, weights=CONSTANTS)).kept("y", (3, 2, 8), {"m": hidden})
    np.testing.assert_array_equal(kept[..., 0], ~hidden.T)


@pytest.mark.parametrize(
    ("output", "body", "role", "is_selected", "is_resized"),
    [
        ("float[B,8]", "y = Softmax(h)", "probabilities", False, False),
        ("float[B,16]", "p = Sigmoid(h) y = Concat<axis=1>(p, h)", "values", False, False),
        ("int64[B,1]", "y = ArgMax<axis=1>(h)", "labels", False, False),
        ("int64[B,2]", "v, y = TopK(h, last)", "labels", True, False),
        ("int64[2,N]", "r = Relu(h) y = NonZero(r)", "labels", True, True),
        ("int64[2,N]", "y = NonZero(x)", "labels", False, False),
        ("uint8[B,8]", "r = Round(h) y = Cast<to=2>(r)", "values", False, False),
    ],
)
def test_the_role_of_an_output(output, body, role, is_selected, is_resized):
    graph = f"g (float[B,8] x) => ({output} y) {{ h = MatMul(x, w) {body} }}"
    found = signature(parse(graph, weights=CONSTANTS)).outputs["y"]
    assert (found.role, found.is_selected, found.is_resized) == (role, is_selected, is_resized)
