"""float16 beside ONNX Runtime's converter, with every float16 tensor rounded as on a GPU."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import qwright
from benchmarks import harness, models, samples
from qwright.graph.load import open_model
from qwright.graph.save import Draft
from qwright.runtime.emulation import rounding_twin

UNSEEN = 8


def texts(tokenizer, count=UNSEEN):
    def feeds(session):
        """Every second one is half padding."""
        names = [value.name for value in session.get_inputs() if "past" not in value.name]
        caches = {v.name: np.zeros((1, 3, 0, 64), "f") for v in session.get_inputs()[len(names) :]}
        made = samples.texts(tokenizer, names, count, seed=1)
        for feed in made[1::2] if not caches else ():
            feed["attention_mask"][:, 32:] = 0
        return [feed | caches for feed in made]

    return feeds


def utterances(_session):
    """Random phonemes between two pauses, in a random voice."""
    rng = np.random.default_rng(0)
    return [
        {
            "input_ids": np.array([[0, *rng.integers(43, 69, 6), 0]]),
            "style": rng.normal(0, 0.1, (1, 256)).astype("f"),
            "speed": np.ones(1, "f"),
        }
        for _ in range(4)
    ]


CASES = {
    "minilm": texts("sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert": texts(models.DISTILBERT, 128),
    "resnet50": lambda _: samples.photos(UNSEEN, seed=1),
    "smollm2": texts(models.SMOLLM2),
    "smollm2_genai": texts(models.SMOLLM2),
    "kokoro": utterances,
}


def with_ort(model, out):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(onnx.load(model), keep_io_types=True))
    converted.topological_sort()
    onnx.save(converted.model, out)


def with_qwright(model, out):
    qwright.quantize(model, out, to="fp16", verify=False)


def seeded(model, folder):
    """A copy whose random operators give the same numbers in every version of it."""
    proto = onnx.load(model)
    drawing = [node for node in proto.graph.node if node.op_type.startswith("Random")]
    for node in drawing:
        node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    if drawing:
        onnx.save(proto, model := folder / "seeded.onnx")
    return model


def first_outputs(name, model, feeds):
    """For speech, the spectrogram: a waveform's phase drifts with the least change."""
    running = harness.session(model, threads=2)
    found = [running.run(None, feed)[0].ravel() for feed in feeds]
    if name == "kokoro":
        found = [abs(np.fft.rfft(x.reshape(-1, 600) * np.hanning(600))).ravel() for x in found]
    return found


def score(name, expected, model, feeds):
    """Speech whose rounded durations differ cannot be compared, and is counted apart."""
    found = first_outputs(name, model, feeds)
    if not all(np.isfinite(x).all() for x in found):
        return "NaN"
    pairs = [(a, b) for a, b in zip(expected, found, strict=True) if a.shape == b.shape]
    figure = f"{harness.sqnr(*map(np.concatenate, zip(*pairs, strict=True))):.1f}" if pairs else ""
    return figure + f" ({len(pairs)} of {len(feeds)} keep their length)" * (len(pairs) < len(feeds))


def checker(model, original=None):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return (
            "fails, as the original does" if original and checker(original) != "passes" else "fails"
        )
    return "passes"


def rows(name, folder):
    model = seeded(models.ALL[name](), folder)
    feeds = CASES[name](harness.session(model))
    expected = first_outputs(name, model, feeds)
    for tool, convert in {"qwright": with_qwright, "ORT": with_ort}.items():
        convert(model, out := folder / f"{tool}.onnx")
        twin = rounding_twin(open_model(out).skeleton)
        twin = Draft(twin, folder / f"twin-{tool}.onnx", external=False).written()
        casts = sum(
            n.op_type == "Cast" for n in onnx.load(out, load_external_data=False).graph.node
        )
        size = f"{harness.megabytes(out) / harness.megabytes(model):.3f}"
        scores = [score(name, expected, file, feeds) for file in (twin, out)]
        yield [name, tool, *scores, size, casts, checker(out, model)]


if __name__ == "__main__":
    harness.print_setting()
    table = []
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            table += rows(case, Path(scratch))
    headers = ["model", "tool", "true float16, dB", "on the CPU, dB", "size", "Casts", "checker"]
    harness.print_table(headers, table)
