"""Small graphs of each kind of work, at seeded sizes, to which `benchmarks.costs` fits a table.

None is taken from a model of the suite.
"""

from typing import NamedTuple

import numpy as np
import onnx

RNG = np.random.default_rng(0)
_HEADER = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
_MOST_WORK = 1.5e8  # multiply-adds


class Graph(NamedTuple):
    kind: str
    model: onnx.ModelProto
    feed: dict


def graph(kind, body, shape, dtype="float", **weights):
    """A graph from `x` to `y`. Its batch is symbolic, as that of most models is."""
    dims = ",".join(map(str, ("n", *shape[1:])))
    model = onnx.parser.parse_model(f"{_HEADER} g ({dtype}[{dims}] x) => (y) {{ {body} }}")
    weights |= {"s": np.float32(0.1), "t": np.float32(0.2), "z": np.uint8(128)}
    read = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in weights.items() if n in read
    )
    x = floats(*shape) if dtype == "float" else RNG.integers(0, 256, shape, np.uint8)
    return Graph(kind, model, {"x": x})


def floats(*shape):
    return RNG.standard_normal(shape, np.float32) / 8


def integers(*shape):
    return RNG.integers(-64, 64, shape, np.int8)


def pick(*options):
    return options[RNG.integers(len(options))]


def requantized(source, result, scale="s"):
    codes = f"{result}_q = QuantizeLinear({source}, {scale}, z)"
    return f"{codes} {result} = DequantizeLinear({result}_q, {scale}, z)"


def behind_dq(*shape, axis):
    """The text and the tensors of an int8 weight `w`."""
    count = shape[axis]
    scale = np.full(count, 1e-3, np.float32)
    tensors = {"wq": integers(*shape), "ws": scale, "wz": np.zeros(count, np.int8)}
    return f"w = DequantizeLinear<axis = {axis}>(wq, ws, wz)", tensors


def products():
    rows, inner = pick(1, 1, 8, 32, 64, 128, 256), pick(32, 128, 256, 512, 768, 1024, 2048)
    columns = pick(10, 64, 256, 512, 1024, 2048)
    if rows * inner * columns > _MOST_WORK:
        return
    shape, (weight, tensors) = (1, rows, inner), behind_dq(inner, columns, axis=1)
    yield graph("float product", "y = MatMul(x, w)", shape, w=floats(inner, columns))
    body = f"{requantized('x', 'd')} {weight} y = MatMul(d, w)"
    yield graph("static product", body, shape, **tensors)
    body = """q, k, o = DynamicQuantizeLinear(x) m = Mul(k, ws) p = MatMulInteger(q, wq, o)
        f = Cast<to = 1>(p) y = Mul(f, m)"""
    yield graph("dynamic product", body, shape, **tensors)
    if not inner % (size := pick(32, 64, 128, 128, 256, 256)):
        options = f"K = {inner}, N = {columns}, bits = 8, block_size = {size}, accuracy_level = 4"
        packed = integers(columns, inner // size, size).view(np.uint8)
        body = f"y = com.microsoft.MatMulNBits<{options}>(x, w, k)"
        yield graph("8-bit blocks", body, shape, w=packed, k=floats(columns, inner // size))


def batched_products():
    heads, tokens, width = pick(4, 12), pick(32, 64, 128, 256), pick(32, 64)
    body = "r = Reshape(x, turned) p = MatMul(x, r) y = MatMul(p, x)"
    turned = np.array([0, 0, width, tokens])
    yield graph("batched product", body, (1, heads, tokens, width), turned=turned)


def convolutions(kind):
    """Two in a row where the shapes allow it, so that changes of layout stand apart."""
    side, stride, rank = pick(7, 14, 28, 40, 56, 112), pick(1, 1, 2), 2
    inputs = outputs = pick(16, 24, 32, 40, 64, 96, 128, 200, 256, 512)
    groups, size = 1, pick(1, 1, 3)
    if kind == "first":
        inputs, outputs, size = pick(1, 3, 3), pick(16, 32, 64), pick(3, 5, 7)
        side = pick(28, 64, 160)
    elif kind == "depthwise":
        groups, size = inputs, pick(3, 3, 5)
    elif kind == "grouped":
        groups, size = pick(2, 4, 8), 3
    elif kind == "1-D":
        side, size, rank = pick(100, 400, 2000), pick(2, 3, 5), 1
    else:
        outputs = pick(inputs, 32, 128, 384)
    weight, shape = (outputs, inputs // groups, *[size] * rank), (1, inputs, *[side] * rank)
    count = pick(1, 3) if inputs == outputs and stride == 1 else 1
    work = count * np.prod(weight) * (side / stride) ** rank
    if work > _MOST_WORK or np.prod(shape) > 1e6:
        return
    options = f"group = {groups}, strides = {[stride] * rank}, pads = {[size // 2] * 2 * rank}"
    layers = [f"c{i} = Conv<{options}>(v{i}, w)" for i in range(count)]
    body = " ".join(f"{layer} v{i + 1} = Relu(c{i})" for i, layer in enumerate(layers))
    end = f"y = Flatten(v{count})"
    yield graph(f"float {kind} Conv", f"v0 = Identity(x) {body} {end}", shape, w=floats(*weight))
    dequantized, tensors = behind_dq(*weight, axis=0)
    body = " ".join(f"{x} {requantized(f'c{i}', f'v{i + 1}')}" for i, x in enumerate(layers))
    body = f"{dequantized} {requantized('x', 'v0')} {body} y = Neg(v{count})"
    yield graph(f"integer {kind} Conv", body, shape, **tensors)


def lstms():
    steps, batch = pick(4, 16, 48), pick(1, 1, 4)
    inner, hidden = pick(64, 256), pick(32, 64, 128, 256, 512)
    shape, gates, options = (steps, batch, inner), 4 * hidden, f"<hidden_size = {hidden}>"
    weights = {"w": floats(1, gates, inner), "r": floats(1, gates, hidden)}
    yield graph("float LSTM", f"y = LSTM{options}(x, w, r)", shape, **weights)
    weights = {"w": integers(1, inner, gates), "r": integers(1, hidden, gates)}
    weights |= {"k": np.full((1, gates), 1e-3, "f"), "o": np.zeros((1, gates), np.int8)}
    body = f"y = com.microsoft.DynamicQuantizeLSTM{options}(x, w, r, , , , , , k, o, k, o)"
    yield graph("integer LSTM", body, shape, **weights)


def passes():
    rows, width = pick(1, 16, 64, 256, 512), pick(64, 384, 1024)
    shape, gain = (1, rows, width), floats(width)
    for kind, body in {
        "elementwise": "a = Mul(x, g) b = Add(a, x) c = Sub(b, g) y = Mul(c, x)",
        "transcendental": "y = Gelu(x)",
        "normalization": "y = LayerNormalization(x, g, g)",
        "skip normalization": "y = com.microsoft.SkipLayerNormalization(x, x, g, g)",
        "softmax": "y = Softmax(x)",
        "transpose": "y = Transpose<perm = [0, 2, 1]>(x)",
        "quantize": "y = QuantizeLinear(x, s, z)",
    }.items():
        yield graph(kind, body, shape, g=gain)
    yield graph("dequantize", "y = DequantizeLinear(x, s, z)", shape, "uint8")
    body = "d = DequantizeLinear(x, s, z) a = Add(d, d) y = QuantizeLinear(a, t, z)"
    yield graph("integer elementwise", body, shape, "uint8")


def all_graphs():
    draws = [(products, 70), (batched_products, 8), (lstms, 16), (passes, 10)]
    for kind, count in (
        ("dense", 70),
        ("first", 16),
        ("depthwise", 36),
        ("grouped", 20),
        ("1-D", 16),
    ):
        draws.append((lambda kind=kind: convolutions(kind), count))
    return [each for draw, count in draws for _ in range(count) for each in draw()]
