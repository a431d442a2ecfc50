"""The time of `quantize --data` beside the fastest of ONNX Runtime's recipes, on 1 and 2 threads.

python -m benchmarks.speed [--skip RULE...] [--openvino] [MODEL...]

The rivals' files are kept in build/speed. With --skip, qwright is also timed without each rule.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import calibrated, harness, models, samples, suite

HOME = Path("build/speed")
ROUNDS, SECONDS = 15, 6
TOKENIZERS = {
    "distilbert": models.DISTILBERT,
    "reranker": models.RERANKER,
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
ALLOWED = {"minilm": ["--allow", "unpad-tokens"]}
TRANSFORMER_RIVALS = ("ORT dynamic", "ORT optimizer, dynamic")
RIVALS = dict.fromkeys([*TOKENIZERS, "dinov2"], TRANSFORMER_RIVALS)
RIVALS |= dict.fromkeys(["resnet50", "mobilenetv3"], ("ORT static",))


def text_batch(name, inputs, lengths, tokens):
    from transformers import AutoTokenizer

    tokenizer, words = AutoTokenizer.from_pretrained(TOKENIZERS[name]), samples.manual()
    ids = np.zeros((len(lengths), tokens), np.int64)
    for row, length in enumerate(lengths):
        text = " ".join(words[1000 * row :][:tokens])
        ids[row, :length] = tokenizer(text, truncation=True, max_length=length)["input_ids"]
    known = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
    return {name: known.get(name, np.zeros_like(ids)) for name in inputs}


def workloads(name):
    if name not in TOKENIZERS:
        return {"one image": samples.photos(1, 1)[0]}
    inputs = [value.name for value in harness.session(models.ALL[name]()).get_inputs()]
    half = [128, 16, 96, 32, 80, 48, 64, 48]  # 512 of 1,024
    found = {"8 x 128, half real": text_batch(name, inputs, half, 128)}
    return found | {f"1 x {n}": text_batch(name, inputs, [n], n) for n in (16, 128, 512)}


def calibration(name, folder):
    feeds = suite.draw(name, 32) if name in suite.CASES else suite.photos(None, 32, 0)
    return suite.stored(feeds, folder / "data")


def rival_files(name, recipes, data):
    for recipe in recipes:
        if not harness.has_vnni() and recipe.startswith("ORT"):
            recipe += ", 7-bit"
        file = HOME / name / f"{recipe}.{'onnx' if recipe.startswith('ORT') else 'xml'}"
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists() or calibrated.quantize(recipe, models.ALL[name](), data, file):
            yield recipe, file


def with_qwright(command, name, out, *options):
    arguments = [command, models.ALL[name](), "-o", out, "--target", "cpu", *options]
    assert harness.run_command([sys.executable, "-m", "qwright", *arguments], HOME / "cache")
    return out


def on_openvino(file, threads):
    import openvino

    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(file, "CPU", options)


def shares(files, feed, threads):
    """Return each file's time as a share of float's, and that in milliseconds."""
    runs = {}
    for tool, file in files.items():
        if tool.startswith("OpenVINO"):
            runs[tool] = lambda model=on_openvino(file, threads): model(feed)  # noqa: B008
        else:
            session = harness.session(file, threads=threads)
            runs[tool] = lambda session=session: session.run(None, feed)
    once = sum(harness.interleaved_ms(runs, 1).values())
    times = harness.interleaved_ms(runs, max(ROUNDS, min(300, int(1000 * SECONDS / once))))
    return {tool: time / times["float"] for tool, time in times.items()}, times["float"]


def measure(name, folder, arguments):
    data, allowed = calibration(name, folder), ALLOWED.get(name, [])
    nncf = ["OpenVINO" + " transformer" * (RIVALS[name] is TRANSFORMER_RIVALS)]
    rivals = dict(rival_files(name, [*RIVALS[name], *nncf * arguments.openvino], data))
    files = {"float": models.ALL[name](), **rivals}
    files["optimized"] = with_qwright("optimize", name, folder / "optimized.onnx", *allowed)
    variants = {"qwright": []} | {f"without {x}": x.split(",") for x in arguments.skip}
    for index, (tool, rules) in enumerate(variants.items()):
        options = [word for rule in rules for word in ("--skip", rule)]
        options += [] if "unpad-tokens" in rules else allowed
        out = folder / f"{index}.onnx"
        files[tool] = with_qwright("quantize", name, out, "--data", data, *options)
    print(name, end="\n\n")
    rows = []
    for work, feed in workloads(name).items():
        for threads in arguments.threads:
            found, milliseconds = shares(files, feed, threads)
            fastest = min(found[recipe] for recipe in rivals if recipe.startswith("ORT"))
            cells = [f"{share:.2f}" for share in list(found.values())[1:]]
            rows.append([work, threads, f"{milliseconds:.1f}", *cells])
            rows[-1].append(f"{found['qwright'] / fastest:.2f}")
    harness.print_table(["work", "threads", "float, ms", *list(files)[1:], "of ORT's"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RIVALS))
    parser.add_argument("--skip", action="append", default=[], help="rules, with commas between")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--openvino", action="store_true", help="also NNCF's model on OpenVINO")
    arguments = parser.parse_args()
    harness.print_setting()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, Path(scratch), arguments)
