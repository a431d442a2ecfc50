"""Each client loads a result as it loads the float folder, and computes nearly the same.

Random weights leave near ties between tokens. So a client generates a given text, on its own
cache, and its logits are compared.
"""

import json
import random
import shutil
import string

import numpy as np
import pytest
from typer.testing import CliRunner

from qwright.cli.commands import app
from tests.support import operators, sqnr

pytestmark = pytest.mark.client


def lines(count, *, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(string.ascii_letters, k=rng.randint(4, 12))) for _ in range(count)]


UNSEEN, TEXT = lines(6, seed=1), "quick"
MIN_SQNR = {"int8": 18, "int4": 12}
JS = ("--layout", "transformers.js")


@pytest.fixture
def result(tmp_path):
    return tmp_path / "result"


@pytest.fixture
def quantize(tmp_path, result):
    """Run the command with lines of text as its data, and return the report."""
    data = tmp_path / "lines.txt"
    data.write_text("\n".join(lines(32, seed=0)))

    def run(folder, to, *options):
        words = ["quantize", folder, "-o", result, "--to", to, "--data", data, *options, "--json"]
        done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)

    return run


def assert_close(expected, found, to):
    """Only what varies with the text counts. Equal values would mean that a float graph ran."""
    expected, found = (np.array(x).reshape(-1, np.shape(x)[-1]) for x in (expected, found))
    assert found.shape == expected.shape
    usual = expected.mean(axis=0)
    assert MIN_SQNR[to] < sqnr(expected - usual, found - usual) < 80


def copied(folder, tmp_path, *left_out):
    return shutil.copytree(folder, tmp_path / "float", ignore=shutil.ignore_patterns(*left_out))


@pytest.mark.parametrize(
    ("left_out", "decoders"),
    [
        ([], ["decoder_model_merged.onnx"]),
        (["*_merged.onnx"], ["decoder_model.onnx", "decoder_with_past_model.onnx"]),
    ],
    ids=["merged", "separate"],
)
def test_optimum_generates_with_an_encoder(
    optimum, t5, quantize, result, tmp_path, left_out, decoders
):
    original = copied(t5, tmp_path, *left_out)
    report = quantize(original, "int8")
    before, after = (
        optimum("generate", x, "ORTModelForSeq2SeqLM", UNSEEN, TEXT) for x in (original, result)
    )
    assert report["verification"]["task"]["name"] == "generation"
    assert after["graphs"] == before["graphs"] == [*decoders, "encoder_model.onnx"]
    for graph in after["graphs"]:
        assert (result / graph).stat().st_size < 0.6 * (original / graph).stat().st_size
    assert_close(before["logits"], after["logits"], "int8")


def test_optimum_generates_with_int4(optimum, gpt2, quantize, result):
    quantize(gpt2, "int4")
    before, after = (
        optimum("generate", x, "ORTModelForCausalLM", UNSEEN, TEXT) for x in (gpt2, result)
    )
    assert "MatMulNBits" in operators(result / "model.onnx")
    assert_close(before["logits"], after["logits"], "int4")


def test_genai_generates_with_int4(genai, llama, quantize, result):
    report = quantize(llama, "int4")
    before, after = (genai("generate", x, UNSEEN, TEXT) for x in (llama, result))
    assert report["verification"]["task"]["identical_outputs"] is not None  # it generated
    assert {"GroupQueryAttention", "MatMulNBits"} <= set(operators(result / "model.onnx"))
    assert_close(before, after, "int4")


def test_sentence_transformers_embeds(optimum, bert, quantize, result):
    task = quantize(bert, "int8")["verification"]["task"]
    assert (task["name"], task["found_from"]) == ("embedding", "sentence-transformers pools by cls")
    assert_close(*(optimum("embed", x, UNSEEN) for x in (bert, result)), "int8")


def test_transformers_js_finds_each_format_and_its_sidecar(transformers_js, bert, quantize, result):
    sidecar = {"path": "model.onnx.data", "data": "onnx/model.onnx.data"}
    options = {"dtype": "fp32", "session_options": {"externalData": [sidecar]}}
    before = transformers_js("embed", bert, UNSEEN, options)
    quantize(bert, "int8", *JS)
    quantize(bert, "int4", *JS)
    for options, to, graph in [
        ({"dtype": "q8"}, "int8", "onnx/model_quantized.onnx"),
        ({"dtype": "q4"}, "int4", "onnx/model_q4.onnx"),
        ({}, "int4", "onnx/model_q4.onnx"),
    ]:
        after = transformers_js("embed", result, UNSEEN, options)
        assert after["files"] == [graph, f"{graph}_data"]
        assert_close(before["values"], after["values"], to)


def test_transformers_js_generates_with_an_encoder(transformers_js, t5, quantize, result):
    quantize(t5, "int8", *JS)
    request = "AutoModelForSeq2SeqLM", UNSEEN, TEXT
    before = transformers_js("generate", t5, *request, {"subfolder": ""})
    after = transformers_js("generate", result, *request, {})
    graphs = "decoder_model_merged", "encoder_model"
    assert after["files"] == [f"onnx/{graph}_quantized.onnx" for graph in graphs]
    assert_close(before["values"], after["values"], "int8")


def test_transformers_js_generates_from_an_older_repository(
    transformers_js, gpt2, quantize, result, tmp_path
):
    """Its decoder has optimum's former name, and its config chooses a format for each device."""
    original = copied(gpt2, tmp_path)
    (original / "model.onnx").rename(original / "decoder_model_merged.onnx")
    config = json.loads((original / "config.json").read_text())
    config["transformers.js_config"] = {"device_config": {"cpu": {"dtype": "fp32"}}}
    (original / "config.json").write_text(json.dumps(config))
    quantize(original, "int4", *JS)
    request = "AutoModelForCausalLM", UNSEEN, TEXT
    before = transformers_js("generate", gpt2, *request, {"subfolder": ""})
    after = transformers_js("generate", result, *request, {})
    assert after["files"] == ["onnx/model_q4.onnx"]
    assert_close(before["values"], after["values"], "int4")
