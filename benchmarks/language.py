"""4-bit language models beside ONNX Runtime's and NNCF's: error, size, speed and cost.

Rivals' models and costs are kept in `build/language`, so a second run repeats only qwright.
"""

import argparse
import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import decoders, harness, models, samples
from benchmarks.optimize import write_big_model

CACHE = models.FOLDER.parent / "language"
PASSAGES, TOKENS = 32, 128
DECODED, ROUNDS = 16, 5
SPEEDS = ["prompt, tokens/s", "decoding, tokens/s"]
ERRORS = ["KL", "top-1", "KL, fortunes"]


class Row(NamedTuple):
    recipe: str
    calibrated: bool = False
    untied: bool = False
    opset: int | None = None


OURS = {"qwright": Row("qwright", calibrated=True), "qwright, no data": Row("qwright")}
LEVELS = {f"level {n}": Row(f"qwright, level {n}") for n in (0, 4)}
# ONNX Runtime leaves a tied output projection in float, which is more exact and slower, so it gets
# the model both ways. NNCF crashes on a tied one, and below opset 21 its model does not load.
RIVALS = {
    "ORT nearest": Row("ORT nearest"),
    "ORT nearest, asymmetric, level 4": Row("ORT nearest, asymmetric, level 4"),
    "the same, untied": Row("ORT nearest, asymmetric, level 4", untied=True),
    "ORT k-quant": Row("ORT k-quant"),
    "NNCF, untied": Row("NNCF", calibrated=True, untied=True, opset=21),
}


class Made(NamedTuple):
    path: Path
    cost: harness.Cost | None  # None if the command failed


class Texts:
    """Calibration passages in a file, and two kinds of unseen passages as token ids."""

    def __init__(self, repository, folder):
        tokenizer_file = hf_hub_download(repository, "tokenizer.json")
        tokenizer = Tokenizer.from_file(tokenizer_file)
        manual = samples.passages(samples.manual(), tokenizer, 2 * PASSAGES, TOKENS)
        fortunes = samples.passages(samples.fortunes(), tokenizer, PASSAGES, TOKENS)
        (folder / "text.txt").write_text("\n".join(manual[:PASSAGES]), "utf-8")
        self.arguments = [folder / "text.txt", tokenizer_file]
        self.unseen = [tokenizer.encode(line).ids for line in manual[PASSAGES:]]
        self.fortunes = [tokenizer.encode(line).ids for line in fortunes]


def quantize(recipe, model, out, *data):
    out.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.rivals_int4", recipe, model, out, *data]
    return Made(out, harness.run_command(command))


def make(row, model, folder, texts):
    data = texts.arguments if row.calibrated else []
    return quantize(row.recipe, model, folder / "model.onnx", *data)


def make_rival(row, model, folder, texts):
    """On a copy of the model that the rival can handle. Making the copy is not timed."""
    proto = onnx.load(model)
    if row.opset:
        proto = onnx.version_converter.convert_version(proto, row.opset)
    decoders.split_gemms(proto.graph)
    if row.untied:
        decoders.untie(proto.graph)
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(proto, prepared := Path(scratch, "model.onnx"))
        del proto
        return make(row, prepared, folder, texts)


def cached(folder, make_in):
    """What `make_in(folder)` made on an earlier run, or makes now. A failure is not kept."""
    record = folder / "cost.json"
    if record.exists():
        return Made(folder / "model.onnx", harness.Cost(*json.loads(record.read_text())))
    shutil.rmtree(folder, ignore_errors=True)
    made = make_in(folder)
    if made.cost:
        record.write_text(json.dumps(made.cost))
    return made


def slug(label):
    return "-".join(label.replace(",", "").lower().split())


def log_probabilities(decoder, ids):
    logits = decoder.step(ids)[0].astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def errors(running, passages):
    """For each decoder: KL(float, it) in nats, and top-1 agreement, as means over all tokens."""
    scores = {label: [] for label in running}
    for ids in passages:
        expected = log_probabilities(running["float"], ids)
        weights, best = np.exp(expected), expected.argmax(-1)
        for label, decoder in running.items():
            found = expected if label == "float" else log_probabilities(decoder, ids)
            divergence = (weights * (expected - found)).sum(-1)
            scores[label].append([divergence.mean(), np.mean(found.argmax(-1) == best)])
    return {label: np.mean(pairs, axis=0) for label, pairs in scores.items()}


def decode(decoder, cache, ids):
    for token in ids:
        _, cache = decoder.step([token], cache)


def speeds(running, prompt, continuation, rounds):
    """Tokens a second for the prompt in one step, and for what follows it one token at a time."""
    runs = {}
    for label, decoder in running.items():
        _, cache = decoder.step(prompt)
        runs[label, "prompt"] = functools.partial(decoder.step, prompt)
        runs[label, "decoding"] = functools.partial(decode, decoder, cache, continuation)
    ms = harness.interleaved_ms(runs, rounds)
    counts = {"prompt": len(prompt), "decoding": len(continuation)}
    return {
        label: [1000 * count / ms[label, phase] for phase, count in counts.items()]
        for label in running
    }


def print_comparison(title, model, made, texts, rounds=ROUNDS):
    paths = {"float": model} | {label: path for label, (path, cost) in made.items() if cost}
    running = {label: decoders.Decoder(harness.session(path)) for label, path in paths.items()}
    on_manual, on_fortunes = errors(running, texts.unseen), errors(running, texts.fortunes)
    rates = speeds(running, texts.unseen[0], texts.unseen[1][:DECODED], rounds)
    rows = []
    for label, path in paths.items():
        divergence, agreement = on_manual[label]
        error = [f"{divergence:.3f}", f"{agreement:.1%}", f"{on_fortunes[label][0]:.3f}"]
        speed = [f"{rate:,.1f}" for rate in rates[label]]
        cost = [f"{figure:,.0f}" for figure in made[label].cost] if label in made else ["", ""]
        rows.append([label, *error, f"{harness.megabytes(path):.1f}", *speed, *cost])
    rows += [[label, "fails"] for label in made if label not in paths]
    harness.print_table([title, *ERRORS, "MB", *SPEEDS, "seconds", "peak MB"], rows)


def beside_rivals(name, repository, folder):
    model, texts = models.ALL[name](), Texts(repository, folder)
    made = {label: make(row, model, folder / slug(label), texts) for label, row in OURS.items()}
    for label, row in RIVALS.items():
        make_in = functools.partial(make_rival, row, model, texts=texts)
        made[label] = cached(CACHE / name / slug(label), make_in)
    print_comparison(name, model, made, texts)


def levels(folder):
    model, texts = models.smollm2_cached(), Texts(models.SMOLLM2, folder)
    made = {label: make(row, model, folder / slug(label), texts) for label, row in LEVELS.items()}
    del texts.unseen[8:], texts.fortunes[8:]  # level 0 is slow
    print_comparison("accuracy_level", model, made, texts, rounds=2)


def big(folder):
    """ONNX Runtime's tool skips a weight behind a Transpose, so it gets the model without them."""
    write_big_model(model := folder / "big.onnx")
    write_big_model(plain := folder / "plain.onnx", transposed=False)
    width = onnx.load(model, load_external_data=False).graph.initializer[0].dims[0]
    rows = np.random.default_rng(0).normal(size=(PASSAGES, TOKENS, width)).astype(np.float32)
    np.savez(data := folder / "data.npz", x0=rows)

    def run(recipe, source, place, *data):
        return quantize(recipe, source, place / "model.onnx", *data)

    made = {
        "qwright": run("qwright", model, folder / "transposed"),
        "qwright, no Transposes": run("qwright", plain, folder / "plain"),
        "ORT nearest, no Transposes": cached(
            CACHE / "big" / "ort-nearest", functools.partial(run, "ORT nearest", plain)
        ),
        "qwright, verified": run("qwright, verified", model, folder / "verified"),
        "qwright, with data": run("qwright", model, folder / "calibrated", data),
    }
    size = harness.megabytes(model)

    def cells(path, cost):
        peak = [f"{cost.peak_mb:,.0f}", f"{cost.peak_mb / size:.2f}"]
        return [f"{harness.megabytes(path):,.0f}", f"{cost.seconds:.1f}", *peak]

    harness.print_table(
        [f"a model of {size:,.0f} MB", "MB", "seconds", "peak MB", "share"],
        [[label, *(cells(*one) if one.cost else ["fails"])] for label, one in made.items()],
    )


def generate(folder, question, tokens=64):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    tokenizer = genai.Tokenizer(model)
    chat = json.dumps([{"role": "user", "content": question}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
    options = genai.GeneratorParams(model)
    options.set_search_options(do_sample=False, max_length=len(prompt) + tokens)
    generator = genai.Generator(model, options)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(prompt) :])


def with_genai(folder):
    model, copy = models.smollm2_genai(), folder / "copy"
    shutil.copytree(model.parent, copy, ignore=shutil.ignore_patterns("model.onnx*"))
    made = make(OURS["qwright"], model, copy, Texts(models.SMOLLM2, folder))
    question = "What is the capital of France, and what is it known for?"
    print(question, end="\n\n")
    for label, path in {"float": model, "qwright": made.cost and made.path}.items():
        if path:
            print(f"{label}, {harness.megabytes(path):.0f} MB: {generate(path.parent, question)}\n")
        else:
            print(f"{label} fails\n")


CASES = {
    "smollm2_cached": functools.partial(beside_rivals, "smollm2_cached", models.SMOLLM2),
    "gpt2": functools.partial(beside_rivals, "gpt2", models.GPT2),
    "levels": levels,
    "big": big,
    "genai": with_genai,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--redo", action="store_true", help="run these cases' rivals again")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case is named {min(unknown)}")
    harness.print_setting("nncf", "onnxruntime-genai")
    for case in arguments.cases or CASES:
        if arguments.redo:
            shutil.rmtree(CACHE / case, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            CASES[case](Path(scratch))


if __name__ == "__main__":
    main()
