"""Run each `qwright` command that the docs show, a page at a time, on small stand-ins."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from tokenizers import Tokenizer, models, pre_tokenizers

import qwright
from qwright.cli.commands import app
from tests.folders.models import detector, prompt_file, translator
from tests.search.local_cluster import started
from tests.support import parse

ROOT = Path(__file__).parents[2]
SYNOPSIS = "api.md"  # its commands have placeholders, and `test_reference` holds it to the code
WORDS = [f"w{index}" for index in range(48)]
MODEL = """g (int64[batch_size, sequence_length] input_ids) => (float[batch_size, 8] logits) {
    rows = Gather(table, input_ids)
    hidden = MatMul(rows, inner)
    bent = Relu(hidden)
    axes = Constant<value_ints = [1]>()
    pooled = ReduceMean<keepdims = 0>(bent, axes)
    logits = MatMul(pooled, outer)
}"""


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if re.fullmatch(language, kind)]


def commands(page):
    lines = (line.removeprefix("$ ") for block in blocks(page) for line in block.splitlines())
    parts = (part.removeprefix(".venv/bin/") for line in lines for part in line.split(" && "))
    return [shlex.split(part, comments=True)[1:] for part in parts if part.startswith("qwright ")]


def cases():
    for page in sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")]):
        if page.name != SYNOPSIS and (found := commands(page)):
            needs_backend = any({"--verify-on", "--precompile"} & set(words) for words in found)
            yield pytest.param(page, id=page.name, marks=[pytest.mark.backend] * needs_backend)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the docs take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "qwright.graph.hub.HubFile.download", lambda f: tmp_path / Path(f.file).name
    )
    monkeypatch.setattr("qwright.pipeline.timing.take_turns", lambda *_: [[2], [1]])
    rng = np.random.default_rng(0)
    shapes = {"table": (len(WORDS), 64), "inner": (64, 64), "outer": (64, 8)}
    weights = {name: rng.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}
    onnx.save(parse(MODEL, weights=weights), "model.onnx")
    ids = rng.integers(len(WORDS), size=(16, 64))
    np.savez("samples.npz", input_ids=ids)
    Path("text.txt").write_text("\n".join(" ".join(WORDS[i] for i in row) for row in ids))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    made = {"data": "samples.npz", "verify": False}
    qwright.quantize("model.onnx", "model-int8.onnx", **made)
    qwright.quantize("model.onnx", "model-qdq.onnx", ranges="static", **made)
    qwright.cast_io("model.onnx", "model-fp16.onnx", source="float32", to="float16", **made)
    Path("minilm-int8.onnx").write_bytes(Path("model-int8.onnx").read_bytes())
    for name in ("flan-t5-small", "hub"):
        translator(tmp_path / name)
    monkeypatch.setattr("qwright.graph.hub.download_folder", lambda *_: tmp_path / "hub")
    prompt_file(tmp_path / "prompts.txt")
    onnx.save(detector(), "vad.onnx")
    for name in ("whisper-tiny", "recordings"):
        Path(name).mkdir()
    onnx.save(detector(), "whisper-tiny/model.onnx")
    for number, sound in enumerate(rng.uniform(-0.9, 0.9, (8, 1280))):
        soundfile.write(f"recordings/{number}.wav", sound, 16000)
    for name, page, language in (
        ("workflow.json", "olive", "json"),
        ("recipe.toml", "recipes", "toml"),
    ):
        Path(name).write_text(blocks(ROOT / "docs" / f"{page}.md", language)[0])
    return tmp_path


@pytest.mark.parametrize("page", list(cases()))
def test_a_pages_commands_succeed(page, folder, capfd):
    with contextlib.ExitStack() as stack:
        for words in commands(page):
            if "--cluster" in words:
                words[words.index("--cluster") + 1], *_ = stack.enter_context(started(folder))
            with pytest.raises(SystemExit) as stop:
                app([*words, "--json"] if words != ["rules"] else words, prog_name="qwright")
            out, err = capfd.readouterr()
            assert not stop.value.code, f"qwright {shlex.join(words)}: {err}"
            if words != ["rules"] and (written := json.loads(out)["after"]["path"]):
                assert Path(written).exists()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))])
def test_links_lead_somewhere(page):
    def anchors(target):
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
