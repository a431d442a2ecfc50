"""Tiny models that do not fit the NPU as they are, shared by the rule and the back end tests."""

import math

import numpy as np

from tests.rewrite.qdq import build, codes, normal

F32 = np.float32
CONSTANTS = {
    "s": F32(0.1),
    "z": np.uint8(128),
    "fine": F32(0.01),
    "sv": F32(0.2),
    "z0": np.uint8(0),
    "zi": np.int8(0),
    "w": normal(2, 2, 3, 3),
    "w1": normal(2, 2, 3),
    "bias": normal(2),
    "wq": codes("int8", 2, 2, 3, 3),
    "ws": F32([0.004, 0.005]),
    "wz": np.int8([3, -4]),
    "centred": np.int8([0, 0]),
    "bq": np.int32([300, -200]),
    "matrix": normal(8, 4),
    "gq": codes("int8", 8, low=60, high=127),
    "uq": codes("uint8", 8, low=100, high=160),
    "gain": 1 + normal(8),
    "shift": normal(8, seed=1),
    "last": np.int64([-1]),
    "root": F32(math.sqrt(2)),
    "half": F32(0.5),
    "one": F32(1),
    "two": F32(2),
    "eps": F32(1e-5),
    "full": np.uint8(255),
    "unit": F32(1 / 255),
}
IMAGE, TOKENS = [1, 2, 8, 8], [1, 4, 8]


def plain(shape, result, body, opset=21, **constants):
    """From x to y."""
    stored = CONSTANTS | {k: np.int64(v) if type(v) is list else v for k, v in constants.items()}
    return build(f"(float{shape} x) => (float{result} y)", body, stored, opset=opset)


def pair(source, result, grid="s, z"):
    return f" {result}_q = Q({source}, {grid}) {result} = DQ({result}_q, {grid}) "


def quantized(shape, result, body, opset=21, **constants):
    """From a to b, between pairs."""
    return plain(shape, result, pair("x", "a") + body + pair("b", "y"), opset, **constants)


def two_constants(first="full, unit, z0", second="full, fine, z0", **constants):
    body = f"c = DQ({first}) p = Mul(a, c) {pair('p', 'p2')} d = DQ({second}) b = Mul(p2, d)"
    return quantized(TOKENS, TOKENS, body, **constants)


def spelled_gelu(opset=21, **constants):
    body = f"""d = Div(a, root) e = Erf(d) {pair("e", "e2", "fine, z")}
        c = DQ(full, unit, z0) p = Add(e2, c) {pair("p", "p2", "fine, z0")}
        m = Mul(a, p2) {pair("m", "m2", "sv, z")} b = Mul(m2, half)"""
    return quantized(TOKENS, TOKENS, body, opset, **constants)


def spelled_layer_norm(opset=17, **constants):
    body = f"""m = ReduceMean<axes = [-1]>(a) c = Sub(a, m) p = Pow(c, two)
        v = ReduceMean<axes = [-1]>(p) {pair("v", "v2", "sv, z0")} e = Add(v2, eps) r = Sqrt(e)
        n = Div(c, r) {pair("n", "n2")} g = DQ(gq, fine, zi) h = Mul(n2, g) {pair("h", "h2")}
        b = Add(h2, shift)"""
    return quantized(TOKENS, TOKENS, body, opset, **constants)


def float_weight(**constants):
    return quantized(IMAGE, [1, 2, 6, 6], "c = Conv(a, w, bias) b = Relu(c)", **constants)


def skewed_weight(**constants):
    body = "v = DQ<axis = 0>(wq, ws, wz) u = DQ(bq, fine) b = Conv(a, v, u)"
    return quantized(IMAGE, [1, 2, 6, 6], body, **constants)


def signed_gain(**constants):
    body = "g = DQ(gq, fine, zi) u = DQ(uq, s, z) b = LayerNormalization(a, g, u)"
    return quantized(TOKENS, TOKENS, body, **constants)


def norm_with(body):
    return quantized(TOKENS, TOKENS, body)


def pool_on_codes(**constants):
    body = "q = Q(x, s, z) p = MaxPool<kernel_shape = [2, 2]>(q) y = DQ(p, s, z)"
    return plain(IMAGE, [1, 2, 7, 7], body, **constants)


def pixel_shuffle():
    body = f"""r = Reshape(a, parts) {pair("r", "r2")} t = Transpose<perm = [0, 1, 4, 2, 5, 3]>(r2)
        {pair("t", "t2")} b = Reshape(t2, whole)"""
    return quantized([2, 8, 3, 3], [2, 2, 6, 6], body, parts=[2, 2, 2, 2, 3, 3], whole=[2, 2, 6, 6])


def ceil_pool(options=""):
    pool = f"b = AveragePool<kernel_shape = [3], strides = [2], ceil_mode = 1{options}>(a)"
    return quantized([1, 2, 8], "[1, 2, ?]", pool)


def padded(mode, pads, shape=IMAGE):
    result = [size + a + b for size, a, b in zip(shape, pads, pads[len(shape) :], strict=False)]
    return quantized(shape, result, f'b = Pad<mode = "{mode}">(a, pads)', pads=pads)


def padded_by_axes():
    return quantized(IMAGE, [1, 2, 8, 11], "b = Pad(a, pads, , last)", pads=[1, 2])
