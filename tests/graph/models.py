"""Small models whose weights are big enough to be kept apart, and ways to store them."""

import numpy as np
import onnx

from tests.support import parse, run

FEED = {"x": np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)}


def weight(seed=0, columns=32):
    return np.random.default_rng(seed).standard_normal((32, columns), np.float32)


def linear(seed=0, columns=32):
    graph = "g (float[n, 32] x) => (float[n, ?] y, float[n, 32] z) {"
    return parse(
        graph + "y = MatMul(x, a) z = MatMul(x, b) }",
        weights={"a": weight(seed, columns), "b": weight(seed + 100)},
    )


def store(model, path, sidecar=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=bool(sidecar), location=sidecar, **options)
    return path


def relocate(path, **entries):
    """Change what a stored model says about its external data."""
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def answer(model):
    return [output.tobytes() for output in run(model, FEED).values()]


def listing(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
