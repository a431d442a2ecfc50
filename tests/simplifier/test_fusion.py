"""Rules that put several operators into one."""

import numpy as np
import pytest

from tests.simplifier.cases import Case, by_rule, normal

X, HALF, IMAGE = "float[N,3,8] x", "float16[N,3,8] x", "float[N,4,5,5] x"
OLD = {"opset": 8, "ir_version": 3}
CENTRE = "m = ReduceMean(x, [-1]) d = Sub(x, m)"
ROOT = "p = Pow(d, 2.0) v = ReduceMean(p, [-1]) e = Add(v, 0.001) r = Sqrt(e)"
LAYER_NORM = f"{CENTRE} {ROOT} y = Div(d, r)"
RMS = "p = Mul(x, x) v = ReduceMean(p, [2]) e = Add(0.001, v)"
GELU = "a = Div(x, 1.4142135) e = Erf(a) p = Add(e, 1.0) m = Mul(x, p) y = Mul(m, 0.5)"
TANH = "u = Mul(s, 0.7978845608) t = Tanh(u) p = Add(1.0, t) h = Mul(0.5, x) y = Mul(h, p)"
SWISH = "a = Add(x, 3.0) c = Clip(a, 0.0, 6.0) m = Mul(x, c) y = Div(m, 6.0)"
STATS = {"g": normal(4), "b": -normal(4), "m": normal(4) / 2, "v": normal(4) ** 2}
KERNEL = {"w": normal(4, 4, 3, 3), "k": normal(4, 1, 1)}
MATRIX = {"w": normal(4, 4), "k": normal(4) + 1}
NORM = "y = BatchNormalization<epsilon=0.01>(c, g, b, m, v)"
BORDER = "[0, 0, 1, 0, 0, 0, 0, 1]"
POOL = "kernel_shape=[3,3]"


def half_gemm(weight, factor, left, why=""):
    weights = {"w": normal(4, 4, dtype="float16", scale=weight)}
    return Case(
        "float16[N,4] x", f"c = Gemm(x, w) y = Mul(c, {factor})", left, why, weights=weights
    )


def padded(pad, window, left, why="", **options):
    return Case(
        IMAGE, f"p = {pad} y = {window}", left, why, weights=KERNEL, symbols=(2,), **options
    )


# fmt: off
CASES = {
    "fuse-layer-norm": [
        Case(X, LAYER_NORM, "LayerNormalization"),
        Case(HALF, LAYER_NORM, "LayerNormalization"),
        Case(X, LAYER_NORM.replace("[-1]", "[2, 1]"), "LayerNormalization"),
        Case(X, LAYER_NORM, "ReduceMean Sub LayerNormalization", outputs="y d"),
        Case("float[2,3,N] x", LAYER_NORM, "InstanceNormalization", symbols=(0, 5)),
        Case("float[2,N] x", LAYER_NORM, None, "fixed size"),
        Case("float[2,0] x", LAYER_NORM, None, "fixed size"),
        Case(X, LAYER_NORM.replace(", [-1]", "").replace("Mean", "Mean<axes=[2]>"),
             None, "--opset 17", opset=16),
        Case(X, LAYER_NORM.replace("[-1]", "[1]"), None),
        Case(X, LAYER_NORM.replace("(x, [-1])", "(x, [1, 2])"), None),
        Case(X, LAYER_NORM.replace("2.0", "2.001"), None),
        Case(X, LAYER_NORM.replace("0.001", "k"), None, weights={"k": np.ones((1, 1, 1, 1), "f")}),
    ],
    "fuse-rms-norm": [
        *(Case(X, f"{RMS} {rest}", "RMSNormalization", opset=23) for rest in (
            "r = Sqrt(e) y = Div(x, r)", "r = Pow(e, -0.5) y = Mul(r, x)",
            "r = Sqrt(e) i = Reciprocal(r) y = Mul(x, i)",
            "r = Sqrt(e) i = Div(1.0, r) y = Mul(x, i)",
        )),
        Case(HALF, f"{RMS} r = Sqrt(e) y = Div(x, r)", "RMSNormalization", opset=23),
        Case(X, f"{RMS} r = Sqrt(e) y = Div(x, r)", None, "--opset 23"),
        Case(X, f"{RMS} r = Sqrt(e) y = Div(r, x)", None, opset=23),
        Case(X, f"{RMS} r = Sqrt(e) i = Div(2.0, r) y = Mul(x, i)", None, opset=23),
    ],
    "fuse-gelu": [
        Case(X, GELU, "Gelu"),
        Case(HALF, GELU, "Gelu"),
        Case(X, f"c = Pow(x, 3.0) k = Mul(c, 0.044715) s = Add(x, k) {TANH}", "Gelu"),
        Case(X, f"c = Mul(x, 0.044715) k = Mul(c, x) o = Add(k, 1.0) s = Mul(x, o) {TANH}", "Gelu"),
        Case(X, f"c = Pow(x, 3.0) k = Mul(c, 0.0447) s = Add(x, k) {TANH}", None),
        Case(X, GELU, None, "--opset 20", opset=19),
        Case(X, GELU.replace("1.4142135", "1.414"), None),
        Case(X, GELU.replace("0.5", "k"), None, weights={"k": np.full((1, 1, 1, 1), 0.5, "f")}),
        Case(X, GELU, None, outputs="y e"),
    ],
    "fuse-hard-swish": [
        Case(X, SWISH, "HardSwish"),
        Case(HALF, SWISH, "HardSwish"),
        Case(X, "s = HardSigmoid<alpha=0.16666667>(x) y = Mul(s, x)", "HardSwish"),
        Case(X, "s = HardSigmoid(x) y = Mul(s, x)", None),
        Case(X, SWISH.replace("0.0, 6.0", "0.0, 5.0"), None),
        Case("int32[N] x", "a = Add(x, t) c = Clip(a, z, s) m = Mul(x, c) y = Div(m, s)", None,
             weights={"t": np.int32(3), "z": np.int32(0), "s": np.int32(6)}),
        Case(X, SWISH, None, "--opset 14", opset=13),
    ],
    "fold-batch-norm": [
        Case(IMAGE, f"c = Conv(x, w) {NORM}", "Conv", weights=KERNEL | STATS),
        Case(IMAGE, f"c = Conv(x, w, m) {NORM}", "Conv", weights=KERNEL | STATS, **OLD),
        Case(IMAGE, f"c = ConvTranspose<group=2>(x, w, g) {NORM}", "ConvTranspose",
             weights={"w": normal(4, 2, 3, 3)} | STATS, symbols=(2,)),
        Case("float[N,4] x", f"c = Gemm<alpha=2.0, beta=3.0>(x, w, k) {NORM}", "Gemm",
             weights=MATRIX | STATS),
        Case(IMAGE, f"c = Conv(x, w) {NORM}", None, outputs="y c", weights=KERNEL | STATS),
        Case(IMAGE, f"c = Conv(x, w) {NORM}", None, "finite",
             weights=KERNEL | STATS | {"v": -np.ones(4, "f")}),
        Case(IMAGE, "c = Conv(x, w) y, p, q = BatchNormalization<training_mode=1>(c, g, b, m, v)",
             None, "training", weights=KERNEL | STATS),
        Case(IMAGE, f"d = DequantizeLinear(w, 0.5) c = Conv(x, d) {NORM}", None, "quantized",
             weights={"w": normal(4, 4, 1, 1, dtype="int8")} | STATS),
    ],
    "fold-scale-or-shift": [
        Case(IMAGE, "c = Conv(x, w) a = Mul(k, c) b = Sub(a, k) d = Div(b, 3.0) y = Add(1.0, d)",
             "Conv", weights=KERNEL),
        Case("float[N,4] x", "c = Gemm<transB=1, beta=0.5>(x, w, 2.0) a = Add(c, k) y = Mul(a, k)",
             "Gemm", weights=MATRIX),
        Case("float[N,4] x", "c = LayerNormalization(x, k) a = Mul(c, k) y = Add(a, k)",
             "LayerNormalization", weights=MATRIX),
        Case("float[N,4] x", "c = RMSNormalization(x, k) a = Mul(c, k) y = Add(a, k)",
             "RMSNormalization Add", weights=MATRIX, opset=23),
        half_gemm(1, "3.0", "Gemm"),
        half_gemm(1000, "1000.0", None, "overflow"),
        half_gemm(0.001, "0.0001", None, "underflow"),
        *(Case(IMAGE, f"c = Conv(x, w) y = {node}", None, weights=KERNEL | more) for node, more in (
            ("Sub(k, c)", {}), ("Div(k, c)", {}), ("Div(c, 0.0)", {}),
            ("Mul(c, k)", {"k": normal(3)}), ("Mul(c, k)", {"k": normal(1, 1, 1, 1, 1)}),
        )),
        Case("float[N,64] x", "c = Gemm(x, w) y = Mul(c, 2.0) z = Gemm(y, w)", None, "shared", "z",
             weights={"w": normal(64, 64)}),
        Case("float[64,4] x", "c = Gemm(x, w, b) y = Add(c, k) z = Gemm(y, w, b)", None, "shared",
             "z", weights=MATRIX | {"b": normal(64, 4)}),
        Case("float[64,4] x", "c = Gemm(x, w, b) y = Add(c, k)", None, "column",
             weights=MATRIX | {"b": normal(64, 1)}),
    ],
    "fuse-gemm": [
        Case("float[N,4] x", "m = MatMul(x, w) y = Add(k, m)", "Gemm", weights=MATRIX),
        Case("float[N,4] x", "m = MatMul(x, w) n = Neg(x) y = Add(m, n)", "Neg Gemm",
             weights=MATRIX),
        Case("float[4,N] x, float[N,4] v", "m = MatMul(x, v) y = Add(m, k)", "Gemm",
             weights=MATRIX),
        Case("float[2,N,4] x", "m = MatMul(x, w) y = Add(m, k)", None, weights=MATRIX),
        Case("float[1,4] x", "m = MatMul(x, w) y = Add(m, w)", None, weights=MATRIX),
        Case("int32[2,2] x", "m = MatMul(x, x) y = Add(m, x)", None),
        Case("float[N,4] x", "d = DequantizeLinear(w, 0.5) m = MatMul(x, d) y = Add(m, 1.0)", None,
             "quantized", weights={"w": normal(4, 4, dtype="int8")}),
    ],
    "fold-pad": [
        padded(f"Pad(x, {BORDER})", "Conv<pads=[1,0,2,0]>(p, w)", "Conv"),
        padded('Pad(x, [1, 2], "", [-1])', 'Conv<auto_pad="VALID">(p, w)', "Conv"),
        padded(f"Pad<pads={BORDER}>(x)", "Conv(p, w)", "Conv", **OLD),
        padded(f"Pad(x, {BORDER})", f"AveragePool<{POOL}, strides=[2,2]>(p)", "AveragePool"),
        padded(f"Pad(x, {BORDER}, -inf)", f"MaxPool<{POOL}>(p)", "MaxPool"),
        Case(IMAGE, f"r = Relu(x) p = Pad(r, {BORDER}) y = MaxPool<{POOL}>(p)", "Relu MaxPool"),
        padded(f"Pad(x, {BORDER})", f"MaxPool<{POOL}>(p)", None, "another value"),
        *(Case(f"float[1,4,{size},5] x",
               f'p = Pad(x, [2, 2], "", [2]) y = AveragePool<{POOL}>(p)', *rest)
          for size, *rest in ((1, "AveragePool"), ("N", None, "empty"))),
        padded(f"Pad(x, {BORDER}, 1.0)", "Conv(p, w)", None, "another value"),
        padded(f"Pad(x, {BORDER})", f"AveragePool<{POOL}, pads=[1,1,1,1]>(p)", None, "another"),
        padded(f"Pad(x, {BORDER})", f"AveragePool<{POOL}, ceil_mode=1>(p)", None, "windows"),
        padded(f"Pad(x, {BORDER})", "AveragePool<kernel_shape=[1,1]>(p)", None, "windows"),
        padded(f"Pad(x, {BORDER})", 'Conv<auto_pad="SAME_UPPER">(p, w)', None, "own pads"),
        padded(f'Pad<mode="edge">(x, {BORDER})', "Conv(p, w)", None, "constant border"),
        padded('Pad(x, [1, 0], "", [0])', "Conv(p, w)", None, "constant border"),
        padded('Pad(x, [-1, 0], "", [2])', "Conv(p, w)", None, "constant border"),
    ],
}
# fmt: on


@pytest.mark.parametrize(**by_rule(CASES))
def test_rule(rules, case):
    case.check(*rules)
