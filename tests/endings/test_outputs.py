"""An output replaces no input but the model, and is never half another run's."""

import os
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from tests.graph.models import FEED, answer, linear, listing, store

RECIPE = """version = 1
model = "m.onnx"
output = "o.onnx"
data = "d.npz"
tokenizer = "words.json"
[[steps]]
command = "optimize"
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(linear(), tmp_path / "m.onnx", "weights")
    Path("samples").mkdir()
    for name in ("d.npz", "e.npz", "samples/0.npz"):
        np.savez(name, **FEED)
    for name in ("words.json", "config.json", "tokenizer_config.json", "w.data"):
        Path(name).write_text("{}")
    Path("lines.jsonl").write_text('{"text": "a"}')
    Path("r.toml").write_text(RECIPE)
    Path("link.npz").symlink_to("d.npz")
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "optimize m.onnx --data d.npz -o d.npz",
        "optimize m.onnx --data link.npz -o d.npz",
        "optimize m.onnx --data samples -o samples/0.npz",
        "quantize m.onnx --data d.npz --eval-data e.npz -o e.npz",
        "quantize m.onnx --tokenizer words.json -o ./words.json",
        "quantize m.onnx --tokenizer w.data -o w",
        "cast-io m.onnx --preprocessor words.json -o words.json",
        "shapes m.onnx -o config.json",
        "optimize m.onnx -o o.onnx --report config.json",
        "optimize m.onnx -o o.onnx --report tokenizer_config.json",
        "optimize m.onnx -o o.onnx --tokenizer words.json --report words.json",
        "compare m.onnx m.onnx --preprocessor words.json --report words.json",
        "compare m.onnx m.onnx --data lines.jsonl --report lines.jsonl",
        "run r.toml -o r.toml",
        "run r.toml -o d.npz",
        "run r.toml -o words.json --no-cache",
        "run r.toml --report words.json",
        "run r.toml --report o.onnx",
    ],
)
def test_no_output_replaces_an_input(folder, line):
    before = listing(folder)
    done = CliRunner().invoke(app, line, catch_exceptions=False)
    assert (done.exit_code, "would overwrite" in done.stderr) == (2, True), done.output
    assert listing(folder) == before


def test_outputs_may_lie_among_the_data_run_after_run():
    for _ in range(2):
        line = "optimize m.onnx --data samples -o samples/o.onnx --report samples/r.json"
        assert CliRunner().invoke(app, line, catch_exceptions=False).exit_code == 0


def test_a_result_is_not_saved_over_its_data():
    for result in (qwright.optimize("m.onnx", data="d.npz"), qwright.run("r.toml")):
        with pytest.raises(qwright.InputError, match="would overwrite an input"):
            result.save("d.npz")


def test_a_second_writer_waits_until_the_first_has_renamed_all(folder, monkeypatch):
    """The second starts between the first's sidecar and its model."""
    other = store(linear(1, 64), folder / "other.onnx", "other.data")
    options = {"output": folder / "out" / "o.onnx", "verify": False}
    second, replace = (
        threading.Thread(target=qwright.optimize, args=[other], kwargs=options),
        os.replace,
    )

    def replace_and_pause(source, destination):
        replace(source, destination)
        if second.ident is None:
            second.start()
            second.join(1)

    monkeypatch.setattr(os, "replace", replace_and_pause)
    qwright.optimize("m.onnx", **options)
    second.join()
    assert answer(onnx.load(options["output"])) == answer(linear(1, 64))
    assert set(listing(folder / "out")) == {"o.onnx", "o.onnx.data"}
