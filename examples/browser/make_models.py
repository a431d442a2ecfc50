"""Quantize a small network that paints a picture, and record what Python gets from each version.

Usage: python make_models.py [FOLDER]
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import qwright

SIDE, WIDTH = 64, 128
VERSIONS = {
    "int8": {"to": "int8", "target": "cpu"},
    "int4": {"to": "int4", "target": "webgpu"},
    "fp16": {"to": "fp16", "target": "webgpu"},
}
PAINTER = """
<ir_version: 10, opset_import: ["" : 21]>
painter (float[N,2] position) => (float[N,3] colour) {
    angles = MatMul(position, w0)
    waves = Sin(angles)
    sum1 = MatMul(waves, w1)
    hidden1 = Tanh(sum1)
    sum2 = MatMul(hidden1, w2)
    hidden2 = Tanh(sum2)
    logits = MatMul(hidden2, w3)
    colour = Sigmoid(logits)
}"""


def painter():
    model, rng = onnx.parser.parse_model(PAINTER), np.random.default_rng(0)
    for index, shape in enumerate([(2, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH, 3)]):
        weight = rng.normal(0, 2 / np.sqrt(shape[0]), shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    return model


def main(folder):
    axis = np.linspace(-1, 1, SIDE, dtype=np.float32)
    position = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    expected = {}
    for name, options in VERSIONS.items():
        path = folder / f"{name}.onnx"
        qwright.quantize(painter(), path, **options)
        (colour,) = onnxruntime.InferenceSession(path).run(None, {"position": position})
        expected[name] = colour.ravel().tolist()
    sample = {"side": SIDE, "position": position.ravel().tolist(), "expected": expected}
    (folder / "sample.json").write_text(json.dumps(sample))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "models")
