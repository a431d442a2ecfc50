"""What `quantize --data` costs as the work grows, and what the cache saves of a second run."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks import calibrated, harness, models, samples

RNG = np.random.default_rng(0)
GOALS = (36, 39.5)  # dB, both over ResNet-50's default plan


def normal(*shape, fan=1):
    return (RNG.standard_normal(shape) / np.sqrt(fan)).astype(np.float32)


def model_of(inputs, outputs, body, weights):
    text = f'<ir_version: 10, opset_import: ["" : 17]> g ({inputs}) => ({outputs}) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def wide_layer(rows):
    weights = {"w": normal(rows, 32, fan=rows)}
    model = model_of(f"float[b,{rows}] x", "float[b,32] y", "y = MatMul(x, w)", weights)
    return model, {"x": normal(16, rows)}


def residual_convolutions(count):
    block = "c{i} = Conv<pads = [1, 1, 1, 1]>(x{i}, w{i}) r{i} = Relu(c{i}) x{j} = Add(x{i}, r{i})"
    body = " ".join(block.format(i=i, j=i + 1) for i in range(count))
    weights = {f"w{i}": normal(16, 16, 3, 3, fan=144) / count for i in range(count)}
    model = model_of("float[1,16,16,16] x0", f"float[1,16,16,16] x{count}", body, weights)
    return model, {"x0": normal(16, 16, 16, 16)}


def inputs_and_outputs(count):
    ends = (", ".join(f"float[4,32] {end}{i}" for i in range(count)) for end in "xy")
    body = " ".join(f"y{i} = MatMul(x{i}, w{i})" for i in range(count))
    model = model_of(*ends, body, {f"w{i}": normal(32, 32, fan=32) for i in range(count)})
    return model, {f"x{i}": normal(16, 4, 32) for i in range(count)}


SIZES = {wide_layer: [14336], residual_convolutions: [100, 400], inputs_and_outputs: [500, 5000]}


def quantize(model, data, folder, *options, cache=None):
    command = "quantize", model, "-o", folder / "out.onnx", "--data", data, *map(str, options)
    return harness.run_command([sys.executable, "-m", "qwright", *command], cache)


def cells(cost):
    return [f"{cost.seconds:.1f}", f"{cost.peak_mb:,.0f}"] if cost else ["fails"]


def growth(folder):
    for build, sizes in SIZES.items():
        for size in sizes:
            model, data = build(size)
            onnx.save(model, folder / "model.onnx")
            np.savez(folder / "data.npz", **data)
            cost = quantize(folder / "model.onnx", folder / "data.npz", folder)
            yield f"{build.__name__.replace('_', ' ')}, {size:,}", *cells(cost)


def resnet50(folder):
    model = models.resnet50()
    data = calibrated.stack(samples.photos(calibrated.CALIBRATION, seed=0), folder / "photos.npz")
    for tool in ("NNCF", "qwright"):
        cost = calibrated.quantize(tool, model, data, folder / "out.onnx")
        yield f"ResNet-50, {tool}, unverified", *cells(cost)
    for run, goal in zip(("first", "second"), GOALS, strict=True):
        cost = quantize(model, data, folder, "--min-sqnr", goal, cache=folder / "cache")
        yield f"ResNet-50, {run} run, {goal} dB", *cells(cost)


if __name__ == "__main__":
    parts = {"growth": growth, "resnet50": resnet50}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    harness.print_setting("nncf")
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            harness.print_table(["work", "seconds", "peak MB"], list(parts[name](Path(scratch))))
