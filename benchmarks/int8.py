"""int8 without data, beside ONNX Runtime's `quantize_dynamic`; and signed activations moved."""

import logging
import tempfile
from pathlib import Path

import numpy as np
from onnxruntime.quantization import quantize_dynamic

import qwright
from benchmarks import harness, models, samples

TEXT_MODELS = {
    "MiniLM": (models.minilm, "sentence-transformers/all-MiniLM-L6-v2"),
    "DistilBERT": (models.distilbert, models.DISTILBERT),
}


def without_data(folder):
    rows = []
    for name, (build, tokenizer) in TEXT_MODELS.items():
        files = {"float": build(), "ORT": folder / "ort.onnx", "qwright": folder / "ours.onnx"}
        quantize_dynamic(files["float"], files["ORT"], per_channel=True)
        qwright.quantize(files["float"], files["qwright"], verify=False)
        inputs = [value.name for value in harness.session(files["float"]).get_inputs()]
        feeds = samples.texts(tokenizer, inputs, count=256, seed=1)
        outputs = {k: harness.first_outputs(harness.session(f), feeds) for k, f in files.items()}
        times = harness.latencies_ms(files, feeds[0], rounds=300)
        for tool, file in files.items():
            error = (
                "" if tool == "float" else f"{harness.sqnr(outputs['float'], outputs[tool]):.1f}"
            )
            share = f"{times[tool]:.2f} ({times[tool] / times['float']:.3f})"
            rows.append([name, tool, f"{harness.megabytes(file):.2f}", error, share])
    harness.print_table(["model", "tool", "MB", "SQNR, dB", "ms (share of float)"], rows)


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
