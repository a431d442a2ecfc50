"""Small models, each tool's quantization of them, and ways to spoil and disguise the results."""

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

import qwright
from qwright.graph.load import open_model
from qwright.verification.layers import layer_errors
from tests.support import as_proto, parse

WIDTH = 32


def normal(*shape, seed=0, spread=1.0):
    return (spread * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def perceptron(depth=4, activation="Tanh"):
    """Layer `i` is the nodes `fc{i}`, `bias{i}` and `act{i}`."""
    lines, weights = [], {}
    for i in range(depth):
        lines += [
            f"[fc{i}] p{i} = MatMul(x{i}, w{i})",
            f"[bias{i}] s{i} = Add(p{i}, b{i})",
            f"[act{i}] x{i + 1} = {activation}(s{i})",
        ]
        weights[f"w{i}"] = normal(WIDTH, WIDTH, seed=i, spread=WIDTH**-0.5)
        weights[f"b{i}"] = normal(WIDTH, seed=100 + i, spread=0.3)
    header = f"g (float[N,{WIDTH}] x0) => (float[N,{WIDTH}] x{depth})"
    return parse(f"{header} {{ {' '.join(lines)} }}", weights=weights)


def rows(count=6):
    return [{"x0": normal(16, WIDTH, seed=200 + seed)} for seed in range(count)]


def convolutions():
    lines = [
        f"[conv{i}] c{i} = Conv<pads=[1,1,1,1]>(x{i}, w{i}, b{i}) [relu{i}] x{i + 1} = Relu(c{i})"
        for i in range(4)
    ]
    weights = {f"w{i}": normal(8, 8, 3, 3, seed=i, spread=0.17) for i in range(4)}
    weights |= {f"b{i}": normal(8, seed=100 + i, spread=0.1) for i in range(4)}
    header = "g (float[1,8,12,12] x0) => (float[1,8,12,12] x4)"
    return parse(f"{header} {{ {' '.join(lines)} }}", weights=weights)


def images(count=6):
    return [{"x0": normal(1, 8, 12, 12, seed=200 + seed)} for seed in range(count)]


def by_qwright(model, feeds=None, **options):
    return as_proto(qwright.quantize(model, data=feeds, verify=False, **options))


def by_runtime(model, feeds, folder, form=None):
    """Dynamic without a `form`. Seven bits, so that no CPU's kernel saturates."""
    source, out, pending = folder / "float.onnx", folder / "int8.onnx", iter(feeds)
    onnx.save(model, source)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(pending, None)

    if form is None:
        quantization.quantize_dynamic(source, out, reduce_range=True)
    else:
        options = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
        quantization.quantize_static(
            source, out, Reader(), quantization.QuantFormat[form], **options
        )
    return onnx.load(out)


def scaled(model, **factors):
    """A copy with these initializers multiplied."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        if tensor.name in factors:
            array = numpy_helper.to_array(tensor)
            product = np.asarray(array * factors.pop(tensor.name), array.dtype)
            tensor.CopyFrom(numpy_helper.from_array(product, tensor.name))
    assert not factors, [tensor.name for tensor in copy.graph.initializer]
    return copy


def renamed(model, names=None):
    """All but the inputs and outputs. `names` are used up first, and may be another model's."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    graph, pool = copy.graph, iter(names or ())
    new = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}
    for index, tensor in enumerate(graph.initializer):
        tensor.name = new.setdefault(tensor.name, f"k{index}")
    for index, node in enumerate(graph.node):
        node.name = f"n{index}"
        node.input[:] = [new[name] for name in node.input]
        node.output[:] = [new.setdefault(n, next(pool, f"v{len(new)}")) for n in node.output]
    graph.ClearField("value_info")
    return copy


def analyze(original, result, feeds, folder):
    return layer_errors(open_model(original).skeleton, open_model(result).skeleton, feeds, folder)


def worst(found):
    return found.layers[found.worst[0]]


def layer(found, node):
    (only,) = (each for each in found.layers if each.node == node)
    return only
