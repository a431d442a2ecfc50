"""int8 without data, beside ONNX Runtime's `quantize_dynamic`; and signed activations moved."""

import logging
import tempfile
from pathlib import Path

import numpy as np

import qwright
from benchmarks import harness, models, rivals, samples, suite

TEXT_MODELS = ("minilm", "distilbert", "distilgpt2", "flan_t5_encoder")


def without_data(folder):
    rows = []
    for name in TEXT_MODELS:
        case, model = suite.CASES[name], models.ALL[name]()
        files = {"float": model, "ORT": folder / "ort.onnx", "qwright": folder / "ours.onnx"}
        rivals.ort_dynamic(model, None, files["ORT"], reduce_range=not harness.has_vnni())
        qwright.quantize(model, files["qwright"])
        feeds = suite.draw(name, case.unseen, seed=1)
        expected, times = suite.outputs(model, feeds), harness.latencies_ms(files, feeds[0], 50)
        for tool in ("ORT", "qwright"):
            figure = case.measure(feeds, expected, suite.outputs(files[tool], feeds))
            size, time = harness.megabytes(files[tool]), times[tool] / times["float"]
            rows.append([name, tool, case.wording.format(figure), f"{time:.2f}", f"{size:.1f}"])
    harness.print_table(["model", "tool", "against float", "time", "MB"], rows)


def signed_activations(folder):
    files = {"quantize_static": models.resnet50_qdq(), "then qwright": folder / "resnet.onnx"}
    qwright.optimize(files["quantize_static"], files["then qwright"], target="cpu", verify=False)
    feeds = samples.photos(16, seed=1)
    true = harness.first_outputs(harness.session(models.resnet50()), feeds)
    times = harness.latencies_ms(files, feeds[0], rounds=100)
    written = [
        harness.first_outputs(harness.session(f, optimized=False), feeds) for f in files.values()
    ]
    rows = [
        [
            name,
            np.array_equal(written[0].view(np.uint32), outputs.view(np.uint32)),
            f"{harness.sqnr(true, harness.first_outputs(harness.session(file), feeds)):.1f}",
            f"{times[name]:.1f} ({times[name] / times['quantize_static']:.2f})",
        ]
        for (name, file), outputs in zip(files.items(), written, strict=True)
    ]
    harness.print_table(["ResNet-50", "same bits", "SQNR from float, dB", "ms (share)"], rows)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    harness.print_setting()
    with tempfile.TemporaryDirectory() as scratch:
        without_data(Path(scratch))
        signed_activations(Path(scratch))
