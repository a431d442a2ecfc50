"""Which files are read, what they are called in the result, and what that may replace."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.graph.publishing import MANIFEST
from tests.folders.models import WEIGHTS, greedy, prompt_file, prompts, translator
from tests.graph.models import FEED, answer, linear, listing, store
from tests.support import parse


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(linear(columns=512), Path("in/onnx/model.onnx"), "model.onnx_data")
    store(linear(1), Path("in/onnx/model_quantized.onnx"), "model_quantized.onnx_data")
    Path("in/config.json").write_text('{"a": 1}')
    Path("in/1_Pooling").mkdir()
    Path("in/1_Pooling/notes.txt").write_text("kept")


def files(folder):
    return {name for name, content in listing(Path(folder)).items() if content is not False} - {
        MANIFEST
    }


def invoke(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def test_the_result_has_the_same_names_but_no_variants():
    report = qwright.optimize("in", "out/").report
    assert files("out") == {x for x in files("in") if "quantized" not in x}
    assert answer(Path("out/onnx/model.onnx")) == answer(linear(columns=512))
    assert (report.verification.status, report.after.path) == ("verified", "out/")
    assert "model_quantized.onnx" in report.notes[-1]


def test_a_second_run_replaces_its_own_files_and_keeps_others():
    qwright.optimize("in", "in/out")
    Path("in/out/mine.txt").write_text("mine")
    Path("in/1_Pooling/notes.txt").unlink()
    qwright.quantize("in", "in/out")
    assert files("in/out") == {"onnx/model.onnx", "onnx/model.onnx_data", "config.json", "mine.txt"}


@pytest.mark.parametrize("name", ["config.json", "onnx/model.onnx", "onnx/model.onnx_data", "onnx"])
@pytest.mark.parametrize("was_ours", [False, True])
def test_a_file_that_qwright_did_not_write_is_never_replaced(name, was_ours):
    if was_ours:
        qwright.optimize("in", "out")
    shutil.rmtree(path := Path("out", name), ignore_errors=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    before = listing(Path())
    with pytest.raises(qwright.InputError, match="which qwright did not write there"):
        qwright.optimize("in", "out")
    assert listing(Path()) == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("optimize in -o in", "did not write there"),
        ("optimize in -o o.onnx", "names a file"),
        ("optimize in -o .", "Name a folder inside it"),
        ("optimize in/1_Pooling -o out", "holds 0 ONNX graphs"),
        ("optimize in -o out --layout olive", "no layout named"),
        ("optimize in -o out --report in/1_Pooling/notes.txt", "would overwrite"),
    ],
)
def test_mistakes(line, cause):
    before, done = listing(Path()), invoke(line)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.output
    assert listing(Path()) == before


def test_a_link_out_of_the_folder_is_not_copied():
    Path("secret").write_text("secret")
    Path("in/README.md").symlink_to("../secret")
    qwright.optimize("in", "out")
    assert Path("out/README.md").is_symlink()


def test_a_result_without_an_output_saves_a_folder():
    result = qwright.quantize("in")
    result.save("out")
    assert answer(result) == answer(Path("out/onnx/model.onnx"))


def test_the_layout_of_transformers_js():
    translator(Path("t5"), sidecars=True)
    Path("t5/genai_config.json").write_text(
        '{"model": {"encoder": {"filename": "encoder_model.onnx"}}}'
    )
    for to in ("int8", "int4"):
        qwright.quantize("t5", "out", layout="transformers.js", to=to, verify=False)
    graphs = {
        f"{x.stem}_{end}.onnx" for x in Path("t5").glob("*.onnx") for end in ("quantized", "q4")
    }
    assert files("out/onnx") == graphs | {f"{name}_data" for name in graphs}
    config = json.loads(Path("out/config.json").read_text())["transformers.js_config"]
    assert config == {"dtype": "q4", "use_external_data_format": dict.fromkeys(graphs, 1)}
    assert "onnx/encoder_model_q4.onnx" in Path("out/genai_config.json").read_text()
    assert onnx.load("out/onnx/encoder_model_q4.onnx").graph.initializer


def test_one_file_can_take_that_layout():
    qwright.quantize("in/onnx/model.onnx", "out", layout="transformers.js")
    name = "onnx/model_quantized.onnx"
    assert files("out") == {"config.json", name, f"{name}_data"}


def test_unknown_graphs_are_taken_one_by_one():
    other = parse(
        "g (float[n, 64] v) => (float[n, 64] y) { y = MatMul(v, w) }", weights={"w": WEIGHTS["mix"]}
    )
    store(other, Path("in/vision.onnx"))
    store(parse("g (float[n] v) => (float[n] y) { y = Relu(v) }"), Path("in/glue.onnx"))
    report = qwright.quantize("in", "out", data=iter([FEED])).report
    inputs = {part.before.path: part.verification.inputs for part in report.parts}
    assert inputs == {"glue.onnx": None, "onnx/model.onnx": "data", "vision.onnx": "generated"}
    notes = " ".join(report.notes)
    for said in ("glue.onnx is unchanged", "vision.onnx went without the data", "by itself"):
        assert said in notes
    assert len(qwright.compare("in", "out", data=FEED).parts) == 3
    with pytest.raises(qwright.InputError, match="There is no"):
        qwright.quantize("in", data={"nothing": np.ones(3)})


def test_check_names_the_graph_that_fails():
    graph = "g (int16[3] a, int16[3] b) => (int16[3] y) { y = Max(a, b) }"
    store(parse(graph, opset=13), Path("in/bad.onnx"))
    done = invoke("check in --report r.html")
    assert (done.exit_code, "in bad.onnx" in done.stderr) == (1, True)
    assert "onnx/model.onnx" in done.stdout and "onnx/model.onnx" in Path("r.html").read_text()


@pytest.mark.parametrize("config", [{"pooling_mode_cls_token": True}, {"pooling_mode": "cls"}])
def test_embeddings_are_pooled_as_sentence_transformers_does(config):
    graph = "g (float[1, 2, 64] x) => (float[1, 2, 64] y) { y = Mul(x, w) }"
    for name, last in (("in", 1), ("other", -9)):
        store(parse(graph, weights={"w": np.float32([[1], [last]])}), Path(name, "onnx/model.onnx"))
    Path("in/1_Pooling/config.json").write_text(json.dumps(config))
    task = qwright.compare(
        "in", "other", data={"x": WEIGHTS["mix"].reshape(-1, 2, 64)}
    ).verification.task
    assert (task.name, task.agreement) == ("embedding", 1)


def test_a_repository_is_fetched_without_what_is_not_needed(monkeypatch):
    Path("in/model.safetensors").touch()
    asked = []

    def download(repository, **options):
        asked.append((repository, options["revision"], options["ignore_patterns"]))
        return "in"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    qwright.optimize("hf://me/net@v1", "out")
    assert asked[0][:2] == ("me/net", "v1") and "*_quantized.onnx*" in asked[0][2]
    assert "model.safetensors" not in files("out")


def test_a_recipe_takes_a_folder():
    translator(Path("t5"))
    prompt_file(Path("p.txt"))
    steps = ["optimize'", "shapes'", "quantize'", "cast-io'\noptional = true"]
    head = "version = 1\nmodel = 't5'\noutput = 'out/'\ndata = 'p.txt'\n"
    Path("r.toml").write_text(head + "".join(f"[[steps]]\ncommand = '{x}\n" for x in steps))
    report = qwright.run("r.toml").report
    assert [step.skipped for step in report.steps] == [False, False, False, True]
    assert report.verification.task.agreement > 0.9
    assert files("out") == files("t5") and greedy(Path("out"), prompts()[0])
