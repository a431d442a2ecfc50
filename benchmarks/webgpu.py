"""`--target webgpu` beside ONNX Runtime's float16 converter, on native WebGPU."""

import sys
import tempfile
from pathlib import Path

import numpy as np

import qwright
from benchmarks import float16, harness, models, samples
from tests import backends

TOKENS = 32
# The tokenizer and the number of passages. DistilBERT gives only two numbers for each.
CASES = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", 4),
    "distilbert": (models.DISTILBERT, 8),
}


def with_qwright(**options):
    return lambda model, out: qwright.quantize(model, out, verify=False, **options)


TOOLS = {
    "ORT, float16": float16.with_ort,
    **{
        f"qwright {to}": with_qwright(to=to, target="webgpu")
        for to in ("fp16", "int8", "int4,fp16")
    },
}


def one_batch(name, session):
    """Every second passage is half padding."""
    tokenizer, count = CASES[name]
    names = [value.name for value in session.get_inputs()]
    passages = samples.texts(tokenizer, names, count, seed=1, tokens=TOKENS)
    feed = {name: np.concatenate([passage[name] for passage in passages]) for name in names}
    feed["attention_mask"][1::2, TOKENS // 2 :] = 0
    return feed


def rows(name, folder):
    model = models.ALL[name]()
    original = harness.session(model)
    feeds = [one_batch(name, original)]
    expected = harness.first_outputs(original, feeds)
    for index, (tool, convert) in enumerate(TOOLS.items()):
        convert(model, out := folder / f"{index}.onnx")
        on_gpu = backends.session(out, "webgpu")
        found = (harness.first_outputs(s, feeds) for s in (on_gpu, harness.session(out)))
        scores = [f"{harness.sqnr(expected, outputs):.1f}" for outputs in found]
        size = f"{harness.megabytes(out) / harness.megabytes(model):.3f}"
        yield [name, tool, *scores, size, len(backends.on_cpu(on_gpu))]


if __name__ == "__main__":
    harness.print_setting("onnxruntime-ep-webgpu")
    headers = ["model", "tool", "on WebGPU, dB", "on the CPU, dB", "size", "nodes left to the CPU"]
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            harness.print_table(headers, rows(case, Path(scratch)))
