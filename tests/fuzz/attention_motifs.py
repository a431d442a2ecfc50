"""Attention with a mask that hides random tokens, and the layers around it."""

from tests.fuzz.builder import BOOL, F32, MICROSOFT, motif
from tests.fuzz.lossy_motifs import within

HEADS, SIZE = 2, 3
WIDTH = HEADS * SIZE


def _tokens(g):
    """Return tokens, and flags for those that count."""
    shape = g.one_of("n", "n", 1, 3), g.one_of("m", 5)
    flags = g.op("Greater", g.input(F32, shape), g.one_of(-0.5, 0.0, -9.0), dtype=BOOL)
    return g.input(F32, (*shape, WIDTH)), flags


def _bias(g, flags):
    lowest = g.constant(g.one_of(-1e30, -1e9), F32)
    by_key = g.with_axes("Unsqueeze", flags, [1, 2], (flags.shape[0], 1, 1, flags.shape[1]))
    return g.op("Where", by_key, g.constant(0, F32), lowest, dtype=F32)


def _linear(g, x):
    product = g.op("MatMul", x, g.normal((WIDTH, WIDTH), F32, 0.4), shape=x.shape)
    return g.commuted("Add", product, g.normal((WIDTH,), F32, 0.4))


def _by_head(g, x, order=(0, 2, 1, 3)):
    parted = g.op("Reshape", x, g.integers([0, 0, HEADS, SIZE]), shape=(*x.shape[:2], HEADS, SIZE))
    return g.op("Transpose", parted, shape=[parted.shape[axis] for axis in order], perm=order)


def _attention(g, x, bias):
    queries, values = (_by_head(g, _linear(g, x)) for _ in range(2))
    keys = _by_head(g, _linear(g, x), (0, 2, 3, 1))
    scores = g.op("MatMul", queries, keys, shape=(*queries.shape[:3], x.shape[1]))
    scores = g.commuted("Add", g.op(g.one_of("Mul", "Div"), scores, 1.5), bias)
    weights = g.op("Softmax", scores, axis=g.usually(-1, 2) if g.opset >= 13 else 3)
    mixed = g.op("MatMul", weights, values, shape=values.shape)
    joined = g.op("Transpose", mixed, shape=(*x.shape[:2], HEADS, SIZE), perm=(0, 2, 1, 3))
    return g.op("Reshape", joined, g.integers([0, 0, WIDTH]), shape=x.shape)


def _gated(g, x, flags):
    return g.op("Mul", x, g.cast(g.with_axes("Unsqueeze", flags, [2], (*flags.shape, 1)), F32))


@motif(rounds=True, weight=2)
def encoder(g):
    x, flags = _tokens(g)
    bias = _bias(g, flags)
    for _ in range(g.one_of(1, 2, 2)):
        x = g.op("Tanh", g.op("Add", x, _linear(g, _attention(g, x, bias))))
    ending = g.one_of("first", "first", "last", "pooled", "all")
    if ending in ("first", "last"):
        index = g.integers(0 if ending == "first" else -1)
        return [g.op("Gather", x, index, shape=(x.shape[0], WIDTH), axis=1)]
    return [_gated(g, x, flags) if ending == "pooled" else x]


@motif(opset=17)
def residual_norm(g):
    x = g.pick(3, fixed=(2,), dtype=F32)
    total = g.commuted("Add", x, g.op("Relu", x))
    return [g.op("LayerNormalization", total, g.normal(x.shape[2:], F32))]


@motif(rounds=True, opset=23)
def standard_attention(g):
    x, _ = _tokens(g)
    operands = [_by_head(g, _linear(g, x)) for _ in range(3)]
    return [g.op("Attention", *operands, is_causal=g.usually(0, 1))]


@motif(rounds=True)
def flattened_gemm(g):
    x = g.input(F32, (g.one_of("n", 2), 3, WIDTH))
    rows = g.op("Reshape", x, g.integers([-1, WIDTH]), shape=(None, WIDTH))
    weights = g.normal((WIDTH, WIDTH), F32), g.normal((WIDTH,), F32)
    product = g.op("Gemm", rows, *weights, shape=rows.shape, transB=g.usually(0, 1))
    return [g.op("Reshape", product, g.integers([-1, 3, WIDTH]), shape=x.shape)]


@motif(rounds=True, quantizes=True, bounds=("unpad-tokens",), opset=13)
def padded_output(g):
    x, flags = _tokens(g)
    bias, zeros = _bias(g, flags), g.op("Sub", *[g.cast(flags, F32)] * 2)
    rows = g.with_axes("Unsqueeze", zeros, [1, 3], (x.shape[0], 1, x.shape[1], 1))
    operands = [*(_linear(g, x) for _ in range(3)), None, None, g.op("Add", bias, rows)]
    mixed = g.op("MultiHeadAttention", *operands, shape=x.shape, num_heads=HEADS, domain=MICROSOFT)
    result = g.op("Tanh", _linear(g, mixed))
    g.made.clear()  # whose padded positions have no bound
    return [*within(result, 1), *within(_gated(g, result, flags), 0)]
