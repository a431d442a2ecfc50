"""Whole models, each through its own client, beside ONNX Runtime's dynamic int8 of every file.

python -m benchmarks.folders --client PYTHON [NAME...]

PYTHON has optimum-onnx, scipy and soundfile. It exports the folders into build/folders.
The streaming model comes with `pip install --no-deps silero-vad`.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks import harness, rivals, samples
from benchmarks.task_measures import edit_distance, same_order, token_kl

HOME = Path("build/folders")
EXPORTS = {
    "whisper-tiny": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "flan-t5-small": ("google/flan-t5-small", "text2text-generation-with-past"),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
}
REQUESTS = ("Translate to German:", "Summarize:", "Write a question about this:", "Paraphrase:")
FITTED, UNSEEN = 32, 64


def exported(name, client):
    if name not in EXPORTS:
        return next(x.locate() for x in metadata.files(name) if x.name == "silero_vad.onnx")
    if not (folder := HOME / name).exists():
        repository, task = EXPORTS[name]
        command = ["-m", "optimum.exporters.onnx", "-m", repository, "--task", task, folder]
        subprocess.run([client, *command], check=True, capture_output=True)
    return folder


def ours(folder, data, work, *options):
    command = [sys.executable, "-m", "qwright", "quantize", folder, "-o", work / "ours"]
    cost = harness.run_command([*command, "--data", data, "--report", work / "r.json", *options])
    print(f"{folder.name}: {cost.seconds:.0f} s, {cost.peak_mb:.0f} MB.", end=" ")
    print(json.loads((work / "r.json").read_text())["verification"]["task"]["summary"], flush=True)
    return work / "ours"


def rival(folder, work):
    shutil.copytree(folder, work / "rival", ignore=shutil.ignore_patterns("*.onnx*"))
    options = {"reduce_range": not harness.has_vnni(), "extra_options": {"EnableSubgraph": True}}
    for graph in folder.glob("*.onnx"):
        rivals.ort_dynamic(graph, None, work / "rival" / graph.name, **options)
    return work / "rival"


def megabytes(folder):
    return f"{sum(path.stat().st_size for path in folder.glob('*.onnx*')) / 1e6:.1f}"


def generated(client, kind, inputs, folders, work):
    (work / "inputs.json").write_text(json.dumps(inputs))
    script = Path(__file__).with_name("folder_client.py")
    command = [client, "-P", script, kind, work / "inputs.json", *folders]
    found = json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
    )
    return found["texts"], [f"{seconds / found['seconds'][0]:.2f}" for seconds in found["seconds"]]


def lines(path, texts):
    path.write_text("\n".join(texts))
    return path


def show(measure, folders, figures, times):
    rows = zip(
        ("float", "qwright", "ONNX Runtime"), figures, map(megabytes, folders), times, strict=False
    )
    harness.print_table(("", measure, "MB", "time"), rows)


def prompts():
    """Return the recordings of 2 to 10 seconds, shuffled."""
    found = (x for x in sorted(samples.PROMPTS.glob("*.wav")) if 32e3 < x.stat().st_size < 160e3)
    return [str(path) for path in np.random.default_rng(0).permutation(list(found))]


def whisper(folder, client, work):
    recordings = prompts()
    (work / "wav").mkdir()
    for path in recordings[:FITTED]:
        shutil.copy(path, work / "wav")
    folders = folder, ours(folder, work / "wav", work), rival(folder, work)
    texts, times = generated(client, "speech", recordings[FITTED:][:UNSEEN], folders, work)
    words = [[re.findall(r"[\w']+", text.lower()) for text in own] for own in texts]
    errors = [sum(map(edit_distance, words[0], own)) for own in words]
    show(f"word errors of {sum(map(len, words[0]))}", folders, errors, times)


def flan_t5(folder, client, work):
    sentences = enumerate(samples.sentences(2 * FITTED + UNSEEN, 0))
    texts = [f"{REQUESTS[index % len(REQUESTS)]} {text}" for index, text in sentences]
    data = lines(work / "prompts.txt", texts[UNSEEN:])
    folders = folder, ours(folder, data, work), rival(folder, work)
    texts, times = generated(client, "text", texts[:UNSEEN], folders, work)
    differing = [sum(map(str.__ne__, texts[0], own)) for own in texts]
    show(f"outputs of {UNSEEN} that differ", folders, differing, times)


def reranker(folder, _client, work):
    """Each query is some words of one passage, and ranks that and 15 others."""
    from transformers import AutoTokenizer

    passages, tokenizer = samples.sentences(16 * 28, 0), AutoTokenizer.from_pretrained(folder)
    groups = [passages[start : start + 16] for start in range(0, len(passages), 16)]
    pairs = [[(" ".join(own[0].split()[:6]), passage) for passage in own] for own in groups]
    fitted = (json.dumps({"query": a, "passage": b}) for own in pairs[20:] for a, b in own[:8])
    folders = folder, ours(folder, lines(work / "pairs.jsonl", fitted), work), rival(folder, work)
    feeds = [[dict(tokenizer(*pair, return_tensors="np")) for pair in own] for own in pairs[:20]]
    sessions = [harness.session(str(each / "model.onnx")) for each in folders]
    scores = [[[session.run(None, feed) for feed in own] for own in feeds] for session in sessions]
    swapped = [
        round(sum(120 * (1 - same_order(None, *both)) for both in zip(scores[0], own, strict=True)))
        for own in scores
    ]
    files = {each: str(each / "model.onnx") for each in folders}
    times = list(harness.latencies_ms(files, feeds[0][0], 50).values())
    show(
        "pairs of 2,400 that change order", folders, swapped, [f"{x / times[0]:.2f}" for x in times]
    )


def distilgpt2(folder, client, work):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = samples.passages(samples.manual() + samples.fortunes(), tokenizer, 64 + 32, 128)
    folders = folder, ours(folder, lines(work / "texts.txt", texts[32:]), work, "--to", "int4")
    sessions = [harness.session(str(each / "model.onnx")) for each in folders]
    empty = {
        x.name: np.zeros((1, 12, 0, 64), "f") for x in sessions[0].get_inputs() if "past" in x.name
    }
    divergences = []
    for text in texts[:32]:
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), **empty}
        feed["position_ids"] = np.arange(ids.shape[1])[None]
        divergences.append(token_kl([feed], *([each.run(["logits"], feed)] for each in sessions)))
    _, times = generated(client, "causal", [text[:80] for text in texts[:8]], folders, work)
    show("KL", folders, [0, f"{np.mean(divergences):.4f}"], times)


def silero(model, _client, work):
    """Its own client feeds 512 new samples after the last 64, at 16 kHz."""
    from scipy import signal
    from scipy.io import wavfile

    def chunks(path):
        wave = np.pad(signal.resample_poly(wavfile.read(path)[1] / 2**15, 2, 1), 4096).astype("f")
        return np.lib.stride_tricks.sliding_window_view(wave, 576)[::512, np.newaxis]

    def is_speech(session, recording):
        state, rate = np.zeros((2, 1, 128), "f"), np.array(16000)
        for chunk in recording:
            probability, state = session.run(None, {"input": chunk, "state": state, "sr": rate})
            yield probability.item() > 0.5

    recordings = list(map(chunks, prompts()))
    (work / "data").mkdir()
    for number, recording in enumerate(recordings[:FITTED]):
        np.savez(work / "data" / f"{number}.npz", input=recording, sr=16000)
    (folder := work / "float").mkdir()
    shutil.copy(model, folder / "model.onnx")
    folders = folder, ours(folder, work / "data", work)
    sessions = (harness.session(str(each / "model.onnx")) for each in folders)
    found = [
        [x for own in recordings[FITTED:][:UNSEEN] for x in is_speech(s, own)] for s in sessions
    ]
    differing = [int(np.not_equal(found[0], own).sum()) for own in found]
    show(f"chunks of {len(found[0]):,} that differ", folders, differing, ["", ""])


BENCHMARKS = dict(zip(EXPORTS, (whisper, flan_t5, reranker, distilgpt2), strict=True))
BENCHMARKS["silero-vad"] = silero

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--client", required=True)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    arguments = parser.parse_args()
    harness.print_setting()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as work:
            BENCHMARKS[name](exported(name, arguments.client), arguments.client, Path(work))
