"""The cpu target's cost table beside what this machine measures."""

import numpy as np
import onnx
import onnx_ir as ir

import qwright
from benchmarks import harness
from qwright.targets import TARGETS, Kernel

ROWS, WIDTH = 128, 768
RNG = np.random.default_rng(0)


def model(body, shape, weight):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    built = onnx.parser.parse_model(f"{header} g (float{shape} x) => (float{shape} y) {{ {body} }}")
    arrays = {
        "w": RNG.normal(0, 0.03, weight),
        "v": RNG.normal(0, 0.03, weight),
        "s": RNG.random(shape[-1]),
    }
    built.graph.initializer.extend(
        onnx.numpy_helper.from_array(a.astype("f"), n) for n, a in arrays.items()
    )
    return built, {"x": RNG.standard_normal(shape, np.float32)}


def times(source, feed, **variants):
    built = {"float": source} | {
        name: qwright.quantize(source, verify=False, effort="low", **options).model
        for name, options in variants.items()
    }
    protos = {n: m if m is source else ir.to_proto(m) for n, m in built.items()}
    return harness.latencies_ms({n: p.SerializeToString() for n, p in protos.items()}, feed, 200)


if __name__ == "__main__":
    harness.print_setting()
    cpu = TARGETS["cpu"]
    product, rows = model("m = MatMul(x, w) y = Add(m, s)", [1, ROWS, WIDTH], (WIDTH, WIDTH))
    matmul = times(product, rows, dynamic={}, static={"data": [rows], "ranges": "static"})
    padded = "Conv<pads = [1, 1, 1, 1]>"
    layers, image = model(
        f"c = {padded}(x, w) y = {padded}(c, v)", [1, 128, 28, 28], (128, 128, 3, 3)
    )
    conv = times(layers, image, static={"data": [image]})
    twice, _ = model("a = Mul(x, s) y = Mul(a, s)", [1, ROWS, WIDTH], (1,))
    once, _ = model("y = Mul(x, s)", [1, ROWS, WIDTH], (1,))
    passes = harness.latencies_ms(
        {1: once.SerializeToString(), 2: twice.SerializeToString()}, rows, 500
    )
    figures = [
        (
            "MatMul, dynamic",
            cpu.costs["MatMul", Kernel.DYNAMIC_INT8],
            matmul["dynamic"] / matmul["float"],
        ),
        (
            "MatMul, static",
            cpu.costs["MatMul", Kernel.STATIC_INT8],
            matmul["static"] / matmul["float"],
        ),
        ("Conv, static", cpu.costs["Conv", Kernel.STATIC_INT8], conv["static"] / conv["float"]),
        (
            "a pass over one element",
            cpu.element_costs.scale,
            (passes[2] - passes[1]) / matmul["float"] * WIDTH,
        ),
    ]
    harness.print_table(["cost", "table", "measured"], [[n, t, f"{m:.2f}"] for n, t, m in figures])
