"""Reshapes, Transposes, Slices, Concats and Casts."""

import numpy as np
import onnx
import pytest

from tests.simplifier.cases import Case, by_rule, normal
from tests.support import apply_rules, as_proto, operators, parse

X = "float[N,4,6] x"
OLD = {"opset": 8, "ir_version": 3}
THERE, BACK = "t = Transpose<perm=[1,2,0]>(x)", "y = Transpose<perm=[2,0,1]>(r)"
BATCH = "n = Shape<end=1>(x)"
HALVES = "y = Slice(x, [0], [2], [2]) z = Slice(x, [2], [99], [-1])"


def casts(source, middle, result, left, why=""):
    codes = {"float": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "float16": 10, "double": 11}
    body = f"a = Cast<to={codes[middle]}>(x) y = Cast<to={codes[result]}>(a)"
    return Case(f"{source}[N,9] x", body, left, why)


# fmt: off
CASES = {
    "merge-reshapes": [
        Case(X, "a = Unsqueeze(x, [0]) b = Squeeze(a, [0]) y = Neg(b)", "Neg"),
        Case(X, "a = Unsqueeze(x, [0]) y = Unsqueeze(a, [-1])", "Unsqueeze"),
        Case(X, "a = Unsqueeze<axes=[0]>(x) y = Unsqueeze<axes=[2]>(a)", "Unsqueeze", **OLD),
        Case(X, "a = Unsqueeze<axes=[1]>(x) y = Flatten(a)", "Reshape", **OLD),
        Case("float[1,N,1] x", "a = Squeeze(x, [0]) y = Squeeze(a, [1])", "Squeeze"),
        Case(X, "a = Flatten(x) y = Reshape(a, [-1, 3])", "Reshape"),
        Case(X, "a = Flatten<axis=2>(x) y = Reshape(a, [0, 2, 3])", "Reshape"),
        Case(X, "a = Flatten(x) y = Reshape(a, [-1])", "Flatten Reshape", outputs="a y"),
        Case("float[N,M,2] x", "a = Unsqueeze(x, [0]) y = Flatten<axis=2>(a)", None),
        Case("float[N,1] x", "a = Squeeze(x) y = Unsqueeze(a, [0])", None),
    ],
    "make-reshape-constant": [
        Case(X, f"{BATCH} s = Concat<axis=0>(n, [24]) y = Reshape(x, s)", "Reshape"),
        Case("float[N,M] x", "t = Transpose(x) s = Shape(t) y = Reshape(x, s)", None),
    ],
    "make-expand-constant": [
        Case("float[N,1] x", f"{BATCH} s = Concat<axis=0>([2], n, [5]) y = Expand(x, s)", "Expand"),
        Case("float[N] x, float[1] v", f"{BATCH} y = Expand(v, n)", None),
    ],
    "transpose-without-reshapes": [
        Case("float[2,3,4] x", "a = Reshape(x, [6, 4]) t = Transpose(a) y = Reshape(t, [4, 2, 3])",
             "Transpose"),
        Case("float[2,3,4] x", "a = Reshape(x, [6, 4]) t = Transpose(a) y = Reshape(t, [4, 3, 2])",
             None),
        Case("float[2,3,4] x", "a = Reshape(x, [3, 8]) t = Transpose(a) y = Reshape(t, [4, 2, 3])",
             None),
        Case("float x", "a = Reshape(x, []) t = Transpose(a) y = Reshape(t, [])", None),
    ],
    "merge-transposes": [
        Case(X, f"{THERE} y = Transpose<perm=[2,0,1]>(t)", "Identity"),
        Case(X, f"{THERE} y = Transpose(t)", "Transpose"),
        Case(X, f"{THERE} y = Transpose(t)", None, outputs="y t"),
    ],
    "cancel-transposes": [
        Case(X, f'{THERE} a = Clip(t, "", 1.0) b = Mul(a, w) r = Add(b, a) {BACK}',
             "Clip Mul Add", weights={"w": normal(6, 1)}),
        Case("float[9,8,7] x", f"{THERE} r = Sub(w, t) {BACK}", "Sub",
             weights={"w": normal(8, 7, 9)}),
        Case(X, f"{THERE} r = Relu(t) {BACK}", "Transpose Relu", outputs="y t"),
        Case(X, f"{THERE} r = Relu(t) {BACK}", None, outputs="y r"),
        Case(X, f"{THERE} r = Relu(t) y = Transpose<perm=[1,2,0]>(r)", None),
        Case(X, f"{THERE} r = Sigmoid(t) {BACK}", None),
        Case(f"{X}, float[6,1] v", f"{THERE} r = Add(t, v) {BACK}", None),
        Case("float[9,8,7] x", f"{THERE} r = Sub(w, t) {BACK} z = Neg(w)", None, outputs="y z",
             weights={"w": normal(8, 7, 9)}),
        Case(X, f"{THERE} s = Cast<to=8>(t) r = Equal(s, w) {BACK}", None,
             weights={"w": np.array([["0"], ["1"]] * 3, object)}),
    ],
    "cancel-transposes-around-functions": [
        Case(X, f"{THERE} s = Sigmoid(t) r = Mul(s, t) {BACK}", "Sigmoid Mul"),
        Case(X, f"{THERE} r = Softmax(t) {BACK}", None),
    ],
    "merge-slices": [
        Case(X, "a = Slice(x, [1], [6], [2], [2]) y = Slice(a, [1], [9], [-1])", "Slice"),
        Case(X, "a = Slice(x, [1], [9223372036854775807], [0], [2])"
             " y = Slice(a, [0], [9223372036854775807], [0], [3])", "Slice", symbols=(0, 1, 20)),
        Case(X, "a = Slice(x, [-1], [-9], [2], [-1]) y = Slice(a, [-2], [9], [0])", "Slice"),
        Case(X, "a = Slice(x, [1], [2], [1]) y = Slice(a, [3], [4], [1])", "Slice"),
        Case(X, "a = Slice<starts=[1], ends=[9]>(x) y = Slice<starts=[1, 1], ends=[2, 3]>(a)",
             "Slice", **OLD),
        Case(X, "a = Slice(x, [0], [2]) y = Slice(a, [-1], [9])", None),
        Case(X, "a = Slice(x, [0], [2]) y = Slice(a, [1], [9])", None, outputs="a y"),
    ],
    "slices-to-split": [
        *(Case(f"{dtype}[N,4,6] x", HALVES, "Split", outputs="y z")
          for dtype in ("float", "float16", "double", "bool", "int16")),
        Case(X, "z = Slice<starts=[1], ends=[4], axes=[1]>(x) n = Neg(z)"
             " y = Slice<starts=[0], ends=[1], axes=[1]>(x)", "Split Neg", outputs="y n", **OLD),
        Case(X, HALVES, "Split"),
        Case(X, HALVES, None, outputs="z"),
        Case(X, HALVES.replace("99", "5"), None, outputs="y z"),
        Case("float[2,4,N] x", HALVES, None, outputs="y z"),
    ],
    "merge-concats": [
        Case(X, "n = Neg(x) a = Concat<axis=-1>(x, n) y = Concat<axis=2>(n, a)", "Neg Concat"),
        Case(f"{X}, float[N,0,6] v", "y = Concat<axis=1>(x, v, x)", "Concat"),
        Case(X, "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=-2>(a, b)", "Identity"),
        Case(X, "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)", None),
        Case(X, "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=2>(a, b)", None),
        Case(X, "a = Concat<axis=1>(x, x) b = Tile(x, [1, 2, 1]) y = Concat<axis=2>(a, b)", None),
        Case("float[0,2] x", "y = Concat<axis=1>(x, x)", None),
    ],
    "merge-casts": [
        casts("float16", "float", "double", "Cast"),
        casts("int32", "int64", "uint8", "Cast"),
        casts("bool", "float16", "int32", "Cast"),
        casts("int8", "float16", "int32", "Cast"),
        casts("int8", "float", "uint8", None, "wraps"),
        casts("int8", "uint8", "int32", None, "may change"),
        casts("int32", "float", "int64", None, "may change"),
        casts("float", "float16", "float", None, "may change"),
    ],
    "cast-like-to-cast": [
        Case(f"{X}, int32[2] v", "n = Neg(v) y = CastLike<saturate=1>(x, n)", "Cast"),
    ],
}
# fmt: on


@pytest.mark.parametrize(**by_rule(CASES))
def test_rule(rules, case):
    case.check(*rules)


@pytest.mark.parametrize(("opset", "left"), [(19, "Reshape"), (21, "Unsqueeze")])
def test_float8_is_only_given_to_operators_that_take_it(opset, left):
    graph = """g (float8e4m3fn[4] x, float[1,4] v) => (float8e4m3fn[1,4] y)
        { s = Shape(v) y = Reshape(x, s) }"""
    result = apply_rules(parse(graph, opset=opset), "make-reshape-constant")
    assert operators(result) == [left]
    onnx.checker.check_model(as_proto(result), full_check=True)
