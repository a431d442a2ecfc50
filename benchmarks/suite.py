"""The accuracy suite: `quantize --data` with no other option, judged by each model's own task.

Every tool gets the same 32 samples, and is judged on others.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import calibrated, harness, models, samples
from benchmarks import task_measures as measures

CALIBRATION = 32
DYNAMIC, STATIC = "ORT dynamic", "ORT static"
PERCENTILE = f"{STATIC}, percentile"
WITHOUT_VNNI = {
    DYNAMIC: "ORT dynamic, 7-bit",
    STATIC: "ORT static, 7-bit",
    PERCENTILE: "ORT static, 7-bit, percentile",
}


class Case(NamedTuple):
    feeds: Callable  # of the input names, a count and a seed
    unseen: int
    measure: Callable
    wording: str
    rivals: tuple[str, ...]


def sentences(tokenizer):
    return lambda names, *draw: samples.padded(tokenizer, names, samples.sentences(*draw))


def photos(_names, *draw):
    return samples.crops(samples.SCENES + samples.SUBJECTS, *draw)


def scenes(_names, *draw):
    return samples.crops(samples.SCENES, *draw, samples.SCENE_SIZE)


def speech(_names, *draw):
    return samples.speech(*draw)


def searches(names, count, seed):
    """A few words of a sentence as the query, with that sentence or with another."""
    texts = samples.sentences(count + 1, seed)
    pairs = [(" ".join(texts[i].split()[1:5]), texts[i + i % 2]) for i in range(count)]
    return samples.padded(models.RERANKER, names, pairs)


MINILM = sentences("sentence-transformers/all-MiniLM-L6-v2")
TOP1 = measures.same_top1, "same top-1 {:.1%}"
CASES = {
    "minilm": Case(MINILM, 256, measures.token_sqnr, "real tokens {:.1f} dB", (DYNAMIC, STATIC)),
    "distilbert": Case(sentences(models.DISTILBERT), 256, *TOP1, (DYNAMIC,)),
    "resnet50": Case(photos, 256, *TOP1, (STATIC, PERCENTILE)),
    "mobilenetv3": Case(photos, 256, *TOP1, (STATIC, PERCENTILE)),
    "wav2vec2": Case(speech, 128, measures.words_changed, "words changed {:.1%}", (DYNAMIC,)),
    "distilgpt2": Case(
        sentences(models.DISTILGPT2), 64, measures.token_kl, "KL {:.3f}", (DYNAMIC,)
    ),
    "detr": Case(scenes, 96, measures.box_f1, "box F1 {:.3f}", (DYNAMIC, STATIC)),
    "flan_t5_encoder": Case(
        sentences(models.FLAN_T5), 256, measures.token_sqnr, "real tokens {:.1f} dB", (DYNAMIC,)
    ),
    "ner": Case(
        sentences(models.NER),
        1024,
        measures.same_token_labels,
        "same label {:.3%}",
        (DYNAMIC, STATIC),
    ),
    "reranker": Case(searches, 256, measures.same_order, "same order {:.2%}", (DYNAMIC, STATIC)),
}


def draw(name, count, seed=0):
    inputs = [value.name for value in harness.session(models.ALL[name]()).get_inputs()]
    return CASES[name].feeds(inputs, count, seed)


def stored(feeds, folder):
    folder.mkdir(exist_ok=True)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:03}.npz", **feed)
    return folder


def outputs(model, feeds):
    running = harness.session(model, threads=2)
    return [running.run(None, feed) for feed in feeds]


def with_qwright(model, data, out):
    """The whole command, as a user gives it. Returns its cost and its report."""
    report = out.with_name("report.json")
    arguments = "quantize", model, "-o", out, "--data", data, "--report", report
    cost = harness.run_command([sys.executable, "-m", "qwright", *arguments])
    return cost, json.loads(report.read_text()) if report.exists() else None


def measure(name, folder, *, alone):
    case, model = CASES[name], models.ALL[name]()
    feeds = draw(name, CALIBRATION + case.unseen)
    data, unseen = stored(feeds[:CALIBRATION], folder / "data"), feeds[CALIBRATION:]
    rivals = [r if harness.has_vnni() else WITHOUT_VNNI[r] for r in case.rivals if not alone]
    files = {tool: folder / f"{index}.onnx" for index, tool in enumerate(["qwright", *rivals])}
    costs = {"qwright": with_qwright(model, data, files["qwright"])[0]}
    costs |= {rival: calibrated.quantize(rival, model, data, files[rival]) for rival in rivals}
    made = {tool: file for tool, file in files.items() if costs[tool]}
    times = harness.latencies_ms({"float": model, **made}, unseen[0], 20)
    expected = outputs(model, unseen)
    for tool, file in files.items():
        if tool not in made:
            yield name, tool, "no model", "", "", ""
            continue
        figure = case.wording.format(case.measure(unseen, expected, outputs(file, unseen)))
        shares = times[tool] / times["float"], harness.megabytes(file) / harness.megabytes(model)
        yield name, tool, figure, *(f"{x:.2f}" for x in shares), f"{costs[tool].seconds:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES))
    parser.add_argument("--alone", action="store_true", help="without the rivals")
    arguments = parser.parse_args()
    harness.print_setting()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            rows = list(measure(name, Path(scratch), alone=arguments.alone))
        harness.print_table(["model", "tool", "on unseen data", "time", "size", "seconds"], rows)
