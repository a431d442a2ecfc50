"""Each row of the table in docs/float16.md, beside a case that it must leave alone."""

import numpy as np
import pytest

from tests.quantization.halves import (
    F16,
    F32,
    assert_close,
    convert,
    model_of,
    run_truly,
    types,
    why,
)
from tests.support import fired, parse, random_feed, run, sqnr, trap

X = np.random.default_rng(1).standard_normal((4, 8)).astype(np.float32)


def between_products(body, constants="", inputs=""):
    """`body` makes `r` from `h`."""
    return model_of(
        f"g (float[4,8] x{inputs}) => (float[4,8] y) <{constants}>"
        f" {{ h = MatMul(x, w) {body} y = MatMul(r, w) }}"
    )


@pytest.mark.parametrize("name", ["fp16_mask_constants", "fp16_range_and_cast"])
def test_traps(name):
    assert_close(trap(name), random_feed(trap(name)), verify=True)


@pytest.mark.parametrize(("size", "wanted"), [("1e5", F32), ("1e-9", F32), ("3", F16)])
def test_what_a_constant_scales(size, wanted):
    model = between_products(
        "u = Mul(h, k) a = Abs(u) d = Add(a, k) r = Div(u, d)", f"float k = {{{size}}}"
    )
    result = assert_close(model)
    assert types(result, "Abs") == [wanted]
    assert types(result, "MatMul")[1] == F16
    assert ("outside the range" in why(result)) == (wanted == F32)


def test_a_bound_may_become_infinite():
    model = between_products("r = Clip(h, low, high)", "float low = {0}, float high = {3e38}")
    assert types(assert_close(model), "Clip") == [F16]


@pytest.mark.parametrize("square", ["Mul(h, h)", "Pow(h, two)"])
def test_rms_norm_of_large_activations(square):
    model = between_products(
        f"s = {square} m = ReduceMean(s, last) e = Add(m, eps) q = Sqrt(e) r = Div(h, q)",
        "float two = {2}, int64[1] last = {-1}, float eps = {0.001}",
    )
    result = assert_close(model, {"x": 3000 * X})
    assert "sum of squares" in why(result)
    assert types(result, "MatMul") == [F16, F16]


def test_a_square_that_is_not_summed():
    assert why(assert_close(between_products("r = Mul(h, h)"))) == ""


def test_a_softmax_that_is_spelled_out():
    model = between_products("e = Exp(h) s = ReduceSum(e, a) r = Div(e, s)", "int64[1] a = {-1}")
    assert types(assert_close(model, {"x": 10 * X}, min_sqnr=40), "Exp") == [F32]


@pytest.mark.parametrize(("epsilon", "wanted"), [("1e-12", F32), ("0.01", F16)])
def test_an_epsilon(epsilon, wanted):
    model = between_products(
        "p = Relu(h) d = Add(p, eps) r = Div(p, d)", f"float eps = {{{epsilon}}}"
    )
    assert types(assert_close(model, min_sqnr=35), "Div") == [wanted]


POSITIONS = {
    "Range": ("float", "e = Add(at, four) p = Range(at, e, one)"),
    "Cast": ("int64", "n = Add(at, steps) p = Cast<to = 1>(n)"),
    "CumSum": ("float", "n = Mul(at, first) m = Max(n, one) p = CumSum(m, zero)"),
}


@pytest.mark.parametrize("name", POSITIONS)
def test_rotary_positions_past_2048(name):
    dtype, counting = POSITIONS[name]
    model = between_products(
        f"{counting} c = Unsqueeze(p, last) a = MatMul(c, rates) s = Sin(a) r = Mul(h, s)",
        "float one = {1}, float four = {4}, int64[4] steps = {0, 1, 2, 3}, int64[1] last = {1},"
        " float[4] first = {1, 0, 0, 0}, int64 zero = {0},"
        " float[1,8] rates = {1, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01, 0.003}",
        f", {dtype} at",
    )
    result = assert_close(
        model, {"x": X, "at": np.array(5000, "float32" if dtype == "float" else dtype)}
    )
    assert types(result, "MatMul") == [F16, F32, F16]
    assert "positions" in why(result)


@pytest.mark.parametrize("dtype", ["bool", "uint8"])
def test_flags_and_bytes_are_not_positions(dtype):
    model = between_products("f = Cast<to = 1>(k) r = Mul(h, f)", inputs=f", {dtype}[4,8] k")
    assert why(assert_close(model, {"x": X, "k": (X > 0).astype(dtype)})) == ""


def test_samples_show_an_overflow_that_no_constant_does():
    model = between_products(
        "n = Neg(h) s = Mul(h, n) a = Abs(s) d = Max(a, one) r = Div(s, d)", "float one = {1}"
    )
    large, small = [{"x": 1000 * X}] * 4, [{"x": X}] * 4
    assert "close to the largest" in why(assert_close(model, large[0], data=large, verify=True))
    assert why(assert_close(model, small[0], data=small)) == ""


def test_samples_show_an_underflow():
    model = between_products("n = Neg(h) s = Mul(h, n) r = Div(s, h)")
    feed = {"x": X / 1000}
    assert "too small" in why(assert_close(model, feed, data=[feed] * 4))


@pytest.mark.parametrize("body", ["s = Add(h, far) r = Sin(s)", "s = Add(h, far) r = Sub(s, far)"])
def test_samples_show_magnified_rounding(body):
    model = between_products(body, inputs=", float[4,8] far")
    far, near = ({"x": X, "far": size + X} for size in (900, 1))
    assert "magnified" in why(assert_close(model, far, data=[far] * 4))
    assert why(assert_close(model, near, data=[near] * 4)) == ""


def test_samples_overrule_a_guess():
    model = between_products("u = Mul(h, k) r = Abs(u)", "float k = {5000}")
    feed = {"x": X / 100}
    assert types(convert(model), "Abs") == [F32]
    assert types(assert_close(model, feed, data=[feed] * 4), "Abs") == [F16]


HIDDEN = np.arange(8) >= np.array([[8], [5], [1], [0]])  # the last row is fully masked
BIAS = "b = Where(hide, low, zero)"
MASKS = {
    "Where": "s = Where(hide, low, h)",
    "Mul": "f = Cast<to = 1>(hide) b = Mul(f, low) s = Add(h, b)",
    "Max": f"{BIAS} t = Add(h, b) s = Max(t, low)",
    "ConstantOfShape": "n = Shape(hide) c = ConstantOfShape<value = float[1] {-3e38}>(n)"
    " b = Where(hide, c, zero) s = Add(h, b)",
    "two added": "b = Where(hide, less, zero) t = Add(h, b) s = Add(t, b)",
    "Equal": f"{BIAS} e = Equal(b, low) s = Where(e, low, h)",
}


def attention(body):
    return between_products(
        f"{body} r = Softmax(s)",
        "float low = {-3.4028234e38}, float less = {-1e9}, float zero = {0}, float inf = {-inf},"
        " float gain = {8}",
        ", bool[N,8] hide",
    )


@pytest.mark.parametrize("name", MASKS)
def test_masks_are_clamped(name):
    model, feed = attention(MASKS[name]), {"x": X, "hide": HIDDEN}
    result = assert_close(model, {"x": X, "hide": HIDDEN[[0, 1, 2, 2]]})
    assert sqnr(run(model, feed)["y"], run_truly(result, feed)["y"]) > 45
    assert np.isfinite(run(result, feed)["y"]).all()
    assert fired(result)["clamp-mask"] >= 1
    assert why(result) == ""


def test_an_infinite_mask_needs_no_clamp():
    result = assert_close(
        attention("s = Where(hide, inf, h)"), {"x": X, "hide": HIDDEN[[0, 1, 2, 2]]}
    )
    assert "clamp-mask" not in fired(result)
    assert why(result) == ""


@pytest.mark.parametrize(
    "body",
    [
        f"{BIAS} e = Less(b, less) s = Where(e, low, h)",
        "b = Where(hide, less, zero) t = Add(h, b) s = Mul(t, gain)",
        "b = Where(hide, less, zero) t = Add(h, b) u = Add(t, b) s = Add(u, b)",
    ],
    ids=["compared with a threshold", "scaled up", "three added"],
)
def test_masks_that_a_clamp_would_spoil(body):
    assert types(assert_close(attention(body), {"x": X, "hide": HIDDEN}), "MatMul") == [F16, F16]


def test_a_mask_that_meets_an_unclamped_one():
    model = model_of(
        """g (float[4,8] x, bool[4,8] hide) => (float[4,8] y, float[4,8] b)
        <float low = {-1e9}, float zero = {0}> {
            h = MatMul(x, w)  b = Where(hide, low, zero)  t = Where(hide, low, h)
            s = Add(t, b)  y = Softmax(s)
        }"""
    )
    assert types(assert_close(model, {"x": X, "hide": HIDDEN}), "Add") == [F32]


def test_a_mask_from_a_branch_is_clamped():
    model = attention(
        """c = ReduceMax<keepdims = 0>(hide)
        s = If(c) <then_branch = a () => (float[4,8] t) { t = Where(hide, low, h) },
            else_branch = b () => (float[4,8] e) { e = Neg(h) }>"""
    )
    result = assert_close(model, {"x": X, "hide": HIDDEN})
    assert (fired(result)["clamp-mask"], why(result)) == (1, "")


def test_a_constant_that_shows_elsewhere_is_not_clamped():
    model = model_of(
        """g (float[4,8] x, bool[4,8] hide) => (float[4,8] y, float[4,8] s) <float low = {-1e9}> {
            h = MatMul(x, w)  s = Where(hide, low, h)  y = Softmax(s)
        }"""
    )
    result = assert_close(model, {"x": X, "hide": HIDDEN})
    assert "clamp-mask" not in fired(result)
    assert types(result, "Where") == [F32]


def test_the_angle_of_a_faint_vector_stays_a_number():
    model = parse("""g (float[4,2] x) => (float[4,1] y) {
        s = Sin(x)  a, b = Split<axis = 1, num_outputs = 2>(s)
        q = Div(a, b)  t = Atan(q)  u = Tanh(t)  v = Exp(u)  y = Erf(v)
    }""")
    result, feed = convert(model), {"x": np.full((4, 2), 1e-9, "f")}
    assert "arctangent" in why(result)
    np.testing.assert_allclose(run_truly(result, feed)["y"], run(model, feed)["y"], rtol=1e-2)


def test_an_arctangent_of_a_scaled_value_is_converted():
    model = between_products("q = Div(h, two) r = Atan(q)", "float two = {2}")
    assert types(assert_close(model), "Div") == [F16]
