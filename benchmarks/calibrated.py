"""Calibrated int8 beside each rival's best recipes: 32 samples to fit, unseen ones to judge."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness, models, samples

CALIBRATION = 32
TRANSFORMER = ("ORT dynamic", "ORT dynamic, 7-bit", "NNCF transformer")
CONVOLUTIONAL = ("ORT static", "ORT static, 7-bit", "ORT static, 7-bit, percentile", "NNCF")


def texts(tokenizer, unseen):
    return lambda names: samples.texts(tokenizer, names, CALIBRATION + unseen, seed=0)


def photos(unseen):
    return lambda _: samples.photos(CALIBRATION + unseen, seed=0)


def garments(_names):
    images = [*samples.fashion("train")[0][:CALIBRATION], *samples.fashion("t10k")[0]]
    return [{"image": image[None]} for image in images]


def agreement(expected, found):
    return f"top-1 agreement {np.mean(expected.argmax(-1) == found.argmax(-1)):.1%}"


def cosine(expected, found):
    a, b = (x.mean(axis=1) if x.ndim == 3 else x for x in (expected, found))
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    return f"embedding cosine {cosines.mean():.4f}"


def accuracy(expected, found):
    labels = samples.fashion("t10k")[1]
    ours, true = (np.mean(logits.argmax(-1) == labels) for logits in (found, expected))
    return f"accuracy {ours:.2%} (float {true:.2%})"


CASES = {
    "minilm": (texts("sentence-transformers/all-MiniLM-L6-v2", 64), TRANSFORMER, cosine),
    "distilbert": (texts(models.DISTILBERT, 256), TRANSFORMER, agreement),
    "resnet50": (photos(64), CONVOLUTIONAL, agreement),
    "dinov2": (photos(32), TRANSFORMER, cosine),
    "distilgpt2": (texts(models.DISTILGPT2, 32), TRANSFORMER, agreement),
    "fashion_cnn": (garments, CONVOLUTIONAL, accuracy),
}


def stack(feeds, path):
    np.savez(path, **{name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]})
    return path


def command(recipe, model, data, out, *goal):
    return [sys.executable, "-m", "benchmarks.rivals", recipe, model, data, out, *map(str, goal)]


def quantize(recipe, model, data, out):
    return harness.run_command(command(recipe, model, data, out))


def outputs(model, feeds):
    running = harness.session(model, threads=2)
    return np.concatenate([running.run(None, feed)[0] for feed in feeds])


def measure(name, folder):
    (make_feeds, rivals, task), model = CASES[name], models.ALL[name]()
    feeds = make_feeds([value.name for value in harness.session(model).get_inputs()])
    data, unseen = stack(feeds[:CALIBRATION], folder / "data.npz"), feeds[CALIBRATION:]
    files = {recipe: folder / f"{index}.onnx" for index, recipe in enumerate(("qwright", *rivals))}
    costs = {recipe: quantize(recipe, model, data, file) for recipe, file in files.items()}
    made = {recipe: file for recipe, file in files.items() if costs[recipe]}
    times = harness.latencies_ms(
        {"float": model, **made}, unseen[0], 400 if name == "fashion_cnn" else 20
    )
    expected, rows = (
        outputs(model, unseen),
        [[name, recipe, "fails"] for recipe in files if recipe not in made],
    )
    for recipe, file in made.items():
        found = outputs(file, unseen)
        figures = [
            f"{harness.sqnr(expected, found):.1f}",
            task(expected, found),
            f"{times[recipe] / times['float']:.2f}",
        ]
        rows.append(
            [
                name,
                recipe,
                *figures,
                f"{harness.megabytes(file):.3g}",
                f"{costs[recipe].seconds:.0f}",
            ]
        )
    harness.print_table(["model", "recipe", "SQNR, dB", "task", "latency", "MB", "seconds"], rows)


def memory(folder):
    rows = []
    for count in (32, 320):
        data = stack(samples.photos(count, seed=0), folder / "photos.npz")
        cost = quantize("qwright", models.resnet50(), data, folder / "out.onnx")
        rows.append([count, f"{cost.peak_mb:,.0f}", f"{cost.seconds:.0f}"])
    harness.print_table(["ResNet-50 samples", "peak memory, MB", "seconds"], rows)


if __name__ == "__main__":
    harness.print_setting("nncf")
    for case in sys.argv[1:] or [*CASES, "memory"]:
        with tempfile.TemporaryDirectory() as scratch:
            memory(Path(scratch)) if case == "memory" else measure(case, Path(scratch))
