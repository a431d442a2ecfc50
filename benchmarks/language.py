"""4-bit language models beside llama.cpp's, ONNX Runtime's and NNCF's: error, size, speed and cost.

Rivals' models and costs are kept in `build/language`, so a second run repeats only qwright.
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import big_decoder, decoders, harness, models, samples
from benchmarks.rivals_int4 import SIZES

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


OURS = {"qwright": Row("qwright, verified", calibrated=True), "qwright, no data": Row("qwright")}
AT_SIZES = {f"qwright, {mb} MB": Row(f"qwright, {mb} MB", calibrated=True) for mb in SIZES}
LLAMA_CPP = ("Q4_K_M", "Q4_1", "IQ4_NL")
FIRST_RELEASE = "5c78d83"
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


def log_probabilities(logits):
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True, dtype=np.float64)).astype("f")


def errors(forwards, passages):
    """For each function from ids to logits: KL(float, it) in nats, and top-1 agreement."""
    scores = {label: [] for label in forwards}
    for ids in passages:
        expected = log_probabilities(forwards["float"](ids))
        weights, best = np.exp(expected), expected.argmax(-1)
        for label, forward in forwards.items():
            found = expected if label == "float" else log_probabilities(forward(ids))
            divergence = (weights * (expected - found)).sum(-1, dtype=np.float64)
            scores[label].append([divergence.mean(), np.mean(found.argmax(-1) == best)])
    return {label: np.mean(pairs, axis=0) for label, pairs in scores.items()}


def forward_of(path):
    decoder = decoders.Decoder(harness.session(path, threads=0))
    return lambda ids: decoder.step(ids)[0]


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


def print_comparison(title, model, made, texts, rounds=ROUNDS, llama_cpp=None):
    paths = {"float": model} | {label: path for label, (path, cost) in made.items() if cost}
    files = {f"llama.cpp {kind}": llama_cpp.quantize(kind) for kind in LLAMA_CPP if llama_cpp}
    forwards = {label: forward_of(path) for label, path in paths.items()}
    forwards |= {label: llama_cpp.logits(path) for label, path in files.items()}
    on_manual, on_fortunes = errors(forwards, texts.unseen), errors(forwards, texts.fortunes)
    del forwards
    running = {label: decoders.Decoder(harness.session(path)) for label, path in paths.items()}
    rates = speeds(running, texts.unseen[0], texts.unseen[1][:DECODED], rounds)
    rates |= {x: llama_cpp.tokens_a_second(path, TOKENS, DECODED) for x, path in files.items()}
    rows = []
    for label, path in (paths | files).items():
        divergence, agreement = on_manual[label]
        error = [f"{divergence:.4f}", f"{agreement:.1%}", f"{on_fortunes[label][0]:.4f}"]
        speed = [f"{rate:,.1f}" for rate in rates[label]]
        cost = [f"{figure:,.0f}" for figure in made[label].cost] if label in made else ["", ""]
        rows.append([label, *error, f"{harness.megabytes(path):.1f}", *speed, *cost])
    rows += [[label, "fails"] for label in made if label not in paths]
    harness.print_table([title, *ERRORS, "MB", *SPEEDS, "seconds", "peak MB"], rows)


def beside_llama_cpp(folder):
    from benchmarks.llama_cpp import LlamaCpp

    model, texts = models.smollm2_cached(), Texts(models.SMOLLM2, folder)
    rows = AT_SIZES | OURS | {"qwright, int2": Row("qwright, int2")}
    made = {label: make(row, model, folder / slug(label), texts) for label, row in rows.items()}
    rival = LlamaCpp(models.SMOLLM2, texts.arguments[0], TOKENS, CACHE / "llama_cpp")
    print_comparison("SmolLM2-135M", model, made, texts, rounds=3, llama_cpp=rival)


def beside_first_release(folder):
    model, texts = models.pythia(), Texts(models.PYTHIA, folder)
    made = {"qwright": make(OURS["qwright"], model, folder / "now", texts)}

    def make_in(place):
        source = subprocess.run(["git", "archive", FIRST_RELEASE, "src"], capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=source.stdout, check=True)
        with mock.patch.dict(os.environ, PYTHONPATH=str(folder / "src")):
            return make(Row("qwright", calibrated=True), model, place, texts)

    made["qwright 0.1.0"] = cached(CACHE / "first_release", make_in)
    print_comparison(model.parent.name, model, made, texts, rounds=3)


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
    big_decoder.write(model := folder / "big.onnx")
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in onnx.load(model, load_external_data=False).graph.input
    }
    ids = np.random.default_rng(0).integers(big_decoder.VOCABULARY, size=(PASSAGES, TOKENS))
    cache = {name: x.repeat(PASSAGES, 0) for name, x in decoders.empty_cache(shapes).items()}
    np.savez(data := folder / "data.npz", input_ids=ids, attention_mask=np.ones_like(ids), **cache)
    out, size = folder / "out" / "model.onnx", harness.megabytes(model)

    def cells(path, cost):
        peak = [f"{cost.peak_mb:,.0f}", f"{cost.peak_mb / size:.2f}"]
        return [f"{harness.megabytes(path):,.0f}", f"{cost.seconds:.0f}", *peak]

    runs = {
        "with data, verified": ["qwright, verified", data],
        "--effort low, without data, unverified": ["qwright, low effort"],
    }
    made = ((x, quantize(recipe, model, out, *data)) for x, (recipe, *data) in runs.items())
    harness.print_table(
        [f"a model of {size:,.0f} MB", "MB", "seconds", "peak MB", "share"],
        [[label, *(cells(*one) if one.cost else ["fails"])] for label, one in made],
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
    texts = Texts(models.SMOLLM2, folder)
    made = make(OURS["qwright"], model, copy, texts)
    rival = Made(models.smollm2_int4(), harness.Cost(0, 0))
    print_comparison("GenAI's SmolLM2", model, {"qwright": made, "GenAI int4": rival}, texts, 9)
    question = "What is the capital of France, and what is it known for?"
    print(question, end="\n\n")
    for label, path in {"float": model, "qwright": made.cost and made.path}.items():
        if path:
            print(f"{label}, {harness.megabytes(path):.0f} MB: {generate(path.parent, question)}\n")
        else:
            print(f"{label} fails\n")


CASES = {
    "llama_cpp": beside_llama_cpp,
    "first_release": beside_first_release,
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
