"""Constants, duplicates and no-ops."""

import ml_dtypes
import numpy as np
import pytest

from tests.simplifier.cases import Case, by_rule, ints, normal
from tests.support import apply_rules, assert_same_outputs, fired, operators, parse, reasons

X = "float[N,4] x"
W = {"w": normal(64, 64)}
CODES = {"w": normal(4, 4, dtype="int8", scale=30)}
OLD = {"opset": 8, "ir_version": 3}
TRUE = {"t": np.array(True)}
BRANCHES = """<then_branch = a () => (float[N,4] p, float[N,4] q) <float k = {2}>
    { p = Mul(x, k) q = Neg(p) }, else_branch = b () => (float[N,4] p, float[N,4] q)
    { p = Abs(x) q = Sin(x) }>"""
HALVES = "a = Slice(w, [0], [32]) b = Slice(w, [32], [64])"

# fmt: off
CASES = {
    "lift-constant": [
        Case(X, "c = Constant<value_float=2.0>() y = Mul(x, c)", "Mul"),
        Case(X, "y = Constant<value_float=2.0>()", None),
        Case(X, "c = Constant<value=float {2}>() y = Mul(x, c)", None, **OLD),
    ],
    "fold-constants": [
        Case(X, "a = Sqrt(2.0) b = Div(a, 3.0) c = Mul(b, 0.1) y = Mul(x, c)", "Mul"),
        Case(X, "a = Transpose(w) b = Reshape(a, [-1]) y = Exp(b)", "Identity", weights=W),
        Case(X, "a, y, z = Split<num_outputs=3>(w)", "Identity Identity", outputs="y z", weights=W),
        Case(X, "s = Concat<axis=0>([2], [-1]) y = Reshape(x, s)", "Reshape", symbols=(3,), **OLD),
        Case(X, "c = Neg(2.0) y = Mul(x, c)", "Mul", **OLD),
        Case(X, "y = Mul(i, i)", "Identity", weights={"i": np.array([2**30 + 1], "int32")}),
        Case(X, "y = Div([-7, 7], [2, -2])", "Identity"),
        Case(X, "y = Cast<to=10>(1.0e9)", "Identity"),
        Case(X, "y = Div(1.0, 0.0)", "Identity"),
        Case(X, "y = Cast<to=1>(s)", None, "numeric", weights={"s": np.array(["1.5"], object)}),
        Case(X, "t = Transpose(w) y = DequantizeLinear(t, 0.5)", "DequantizeLinear",
             weights={"w": normal(65, 63, scale=2).astype(ml_dtypes.int4)}),
        Case(X, f"{HALVES} y = Sub(a, b)", "Identity", weights=W),
        Case(X, "y = Cast<to=1>(w)", None, "quantized", weights=CODES),
        Case(X, "y = DequantizeLinear(w, 0.5)", None, weights=CODES),
        Case(X, "y = ConstantOfShape([64, 64])", None, "grow"),
        Case(X, "y = NonZero(w)", None, "known size", weights=W),
        Case(X, "y = RandomUniformLike(w)", None, "random", weights=W),
        Case(X, "y = Dropout(w, 0.5, t)", None, "random", weights=W | TRUE),
        # A tied weight, whatever its other reader is.
        Case("float[N,64] x", "y = MatMul(x, w) z = Transpose(w)", None, "grow", "y z", weights=W),
        Case(X, "y = Slice(w, [0], [32]) z = Transpose(w)", None, "grow", "y z", weights=W),
        Case(X, "y = Slice(w, [0], [32]) z = RandomNormalLike(w)", None, "grow", "y z", weights=W),
    ],
    "fold-shape-arithmetic": [
        Case(X, "s = Shape(x) y = Gather(s, [1])", "Identity"),
        Case("float[2,4] x", "s = Shape(x) y = Reshape(x, s)", "Reshape", **OLD),
        Case(X, "s = Shape(x) y = Gather(s, [0])", None),
    ],
    "inline-if remove-identity": [
        Case(X, f"y, z = If(t) {BRANCHES}", "Mul Neg", outputs="y z", weights=TRUE),
        Case(X, f"z, y = If(t) {BRANCHES}", "Mul Neg", weights=TRUE),
        Case(X, f"y, z = If(t) {BRANCHES}", "Abs", weights={"t": np.array([False])}),
        Case(X, f"s = Shape<start=1>(x) t = Equal(s, [4]) y, z = If(t) {BRANCHES}", "Mul"),
        Case(f"{X}, bool t", f"y, z = If(t) {BRANCHES}", None),
    ],
    "merge-equal-initializers": [
        Case(X, "a = Add(w, v) y = Add(a, u)", "Add Add",
             weights={"w": W["w"], "u": -W["w"], "v": W["w"]}),
        Case(X, "y = Add(w, v)", None,
             weights=W | {"v": np.concatenate([W["w"][:-1], normal(1, 64)])}),
        Case(X, "a = Add(x, 0.0) y = Add(a, -0.0)", None),
    ],
    "merge-equal-nodes": [
        Case(X, "a = Sin(x) b = Sin(x) c = Neg(a) d = Neg(b) y = Add(c, d)", "Sin Neg Add"),
        Case(X, "y = Sin(x) z = Sin(x)", "Sin Identity", outputs="y z"),
        Case(X, "y, a = Split<axis=1, num_outputs=2>(x) b, z = Split<axis=1, num_outputs=2>(x)",
             "Split", outputs="y z"),
        Case(X, "a = Elu<alpha=0.0>(x) b = Elu<alpha=-0.0>(x) y = Add(a, b)", None),
        Case(X, "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", None),
    ],
    "merge-equal-shapes": [
        Case(X, "n = Neg(x) a = Shape(x) b = Shape(n) y = Add(a, b)", "Shape Add"),
        Case(X, "n = Neg(x) y = Shape(x) z = Shape(n)", "Shape Identity", outputs="y z"),
        Case(f"{X}, float[M,4] v", "a = Shape(x) b = Shape(v) y = Add(a, b)", None),
        Case("float[?] x, float[?] v", "a = Shape(x) b = Shape(v) y = Add(a, b)", None),
    ],
    "remove-no-op": [
        *(Case(X, f"a = {node} y = Neg(a)", "Neg") for node in (
            "Reshape(x, [0, 4])", "Flatten(x)", "Expand(x, [1, 4])", "Tile(x, [1, 1])", "Sum(x)",
            "Concat<axis=0>(x)", "Cast<to=1>(x)", "CastLike(x, 1.0)", "Transpose<perm=[0,1]>(x)",
            "Slice(x, [0], [9], [1])", "Pad(x, [0, 0, 0, 0])", "Dropout(x)",
        )),
        Case(X, "y = Dropout(x)", "Identity", **OLD),
        *(Case("float[4,4] x", f"y = {node}", None, weights=TRUE) for node in (
            "Expand(x, [1, 1, 1])", "Transpose(x)", "Slice(x, [-1], [-9], [1], [-1])",
            "Pad(x, [1, 0, -1, 0])", "Dropout(x, 0.5, t)", "Cast<to=10>(x)",
        )),
        Case(X, "y = Slice(x, [0], [9], [0])", None),
        Case(X, "y, mask = Dropout(x)", None, outputs="y mask"),
    ],
    "remove-neutral-operand": [
        *(Case(X, f"a = {node} y = Neg(a)", "Neg")
          for node in ("Mul(1.0, x)", "Div(x, 1.0)", "Sub(x, 0.0)", "Add(x, -0.0)")),
        Case("int64[N] x", "y = Add([0], x)", "Identity"),
        Case("bool[N] x", "y = And(t, x)", "Identity", weights=TRUE),
        Case("bool[N] x", "y = Or(t, x)", None, weights=TRUE),
        *(Case(X, f"y = {node}", None, weights={"ones": np.ones((1, 1, 4), "f")}) for node in (
            "Div(1.0, x)", "Sub(0.0, x)", "Add(x, 0.0)", "Mul(x, 1.0000001)", "Mul(x, ones)",
        )),
        Case("int64[N] x", "y = Mul(x, ones)", None, weights={"ones": ints(1, 1, 1)}),
    ],
    "remove-neutral-float-operand": [
        Case(X, "a = Add(0.0, x) y = Pow(a, 1.0)", "Identity"),
        Case(X, "a = Add(x, 1.0e-30) y = Pow(1.0, a)", None),
    ],
    "remove-decided-where": [
        Case(X, "y = Where(t, x, 2.0)", "Identity", weights=TRUE),
        Case(X, "y = Where(t, 2.0, x)", "Identity", weights={"t": np.zeros(4, bool)}),
        Case(X, "y = Where(t, 2.0, x)", None, weights=TRUE),
        Case(X, "y = Where(t, x, 2.0)", None, weights={"t": np.arange(4) > 0}),
    ],
}
# fmt: on


@pytest.mark.parametrize(**by_rule(CASES))
def test_rule(rules, case):
    case.check(*rules)


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
def test_twin_dq_nodes_stay_apart(domain):
    twins = " ".join(f"{name} = {domain}DequantizeLinear(x, s)" for name in "ab")
    case = Case("int8[N] x", f"{twins} y = Add(a, b)", None, weights={"s": np.float32(0.5)})
    case.check("merge-equal-nodes", "merge-equal-shapes", "fold-constants")


@pytest.mark.parametrize(("divisor", "why"), [(-1, "overflow"), (0, "cannot compute")])
@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_a_division_that_cannot_run_is_left(op_type, divisor, why):
    weights = {"a": np.full(200, -(2**63)), "b": np.full(200, divisor)}
    model = parse(f"g () => (int64[200] y) {{ y = {op_type}(a, b) }}", weights=weights)
    assert why in reasons(apply_rules(model, "fold-constants"), "fold-constants")


def test_folding_in_a_function_leaves_constant_nodes():
    model = parse("""g (float[2] x) => (float[2] y, float[2] z) { y, z = local.f(x) }
        <domain: "local", opset_import: ["": 21]> f (v) => (out, c) {
        k = Constant<value_floats=[1.0, 2.0]>() c = Exp(k) t = Constant<value=bool {1}>()
        out = If(t) <then_branch = a () => (float[2] p) <float w = {2}>
                     { n = Neg(w) p = Mul(v, n) },
                     else_branch = b () => (float[2] q) { q = Abs(v) }> }""")
    result = apply_rules(model, "lift-constant", "fold-constants", "inline-if", "remove-identity")
    assert operators(result) == ["f", "Mul"]
    assert_same_outputs(model, result)


def test_a_size_that_grows_in_a_loop_is_not_folded():
    model = parse("""g (float[1] x) => (float[?] y, int64[3] sizes) <int64 n = {3}> {
        y, sizes = Loop(n, "", x) <body = b (int64 i, bool c, float[?] v)
        => (bool go, float[?] out, int64 size)
        { go = Identity(c) out = Concat<axis=0>(v, v) size = Size(v) }> }""")
    assert not fired(apply_rules(model, "fold-shape-arithmetic", "fold-constants"))
