"""The `--keep` that is advised, and the command that shows it."""

import itertools
import json
import re
import shlex

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.quantization.settings import matches
from tests.layers import models
from tests.layers.models import analyze, scaled
from tests.support import run, sqnr


def _error(model, result, feeds):
    expected, found = ([*(run(each, feed)["x4"] for feed in feeds)] for each in (model, result))
    return sqnr(np.stack(expected), np.stack(found))


def _with_a_loud_channel(model, axes):
    """A channel of `x2` that the next layer ignores, and that sets the tensor's whole range."""
    size = 8 if axes else models.WIDTH
    is_loud = np.arange(size) == 0
    offset = onnx.numpy_helper.from_array(np.float32(300 * is_loud), "b1")
    next(tensor for tensor in model.graph.initializer if tensor.name == "b1").CopyFrom(offset)
    return scaled(model, w2=(~is_loud).reshape(-1, *[1] * max(axes, 1)))


def test_keeping_a_product_helps(tmp_path):
    model, feeds = _with_a_loud_channel(models.perceptron(activation="Relu"), 0), models.rows()
    result = models.by_qwright(model)
    found = analyze(model, result, feeds, tmp_path)
    assert found.keep == "^fc2$"
    assert (found.histograms[0].tensor, found.histograms[0].high) == ("x2", None)
    advised = models.by_qwright(model, keep=found.keep)
    assert _error(model, advised, feeds) > _error(model, result, feeds) + 10


def test_a_bad_output_quantizer_keeps_its_readers_too(tmp_path):
    model, feeds = _with_a_loud_channel(models.convolutions(), 2), models.images()
    found = analyze(model, models.by_runtime(model, feeds, tmp_path, "QDQ"), feeds, tmp_path)
    assert found.keep == "^(conv1|conv2)$"


@pytest.mark.parametrize(
    "names", [["a.b", "a+b", "a.b.c", "a"], ["", "", "", ""], ["MatMul", "w2", "p0", "x"]]
)
def test_each_pattern_matches_its_layer_alone(names, tmp_path):
    model = models.perceptron()
    for node, name in zip(model.graph.node[::3], names, strict=True):
        node.name = name
    nodes = list(ir.from_proto(model).graph)
    for each in analyze(model, scaled(model, w1=2), models.rows(), tmp_path).layers:
        matched = [n.outputs[0].name for n in nodes if matches(re.compile(each.keep), n)]
        assert matched == [each.tensor]


@pytest.fixture
def compare(tmp_path, monkeypatch):
    model = models.perceptron(6)
    model.graph.node[3].name = "it's [red]\n$(the) " + "long " * 12 + "one"
    onnx.save(model, tmp_path / "a.onnx")
    onnx.save(scaled(models.by_qwright(model), w1_scale=2), tmp_path / "b.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qwright.pipeline.timing.take_turns", lambda *_: [[2], [1]])
    return lambda flags: CliRunner().invoke(app, f"compare a.onnx b.onnx {flags}").stdout


def test_the_command_gives_a_pattern_to_paste(compare):
    lines = compare("--layers").splitlines()
    (advice,) = (line for line in lines if "--keep" in line)
    assert max(len(line) for line in lines if line != advice) <= 80
    assert next(b for a, b in itertools.pairwise(lines) if a.startswith("layer")).startswith("...")
    declined = qwright.quantize(
        "a.onnx", keep=shlex.split(advice)[-1], verify=False
    ).report.declined
    assert [name[:4] for decline in declined for name in decline.nodes] == ["it's"]


def test_all_layers_are_in_the_long_report_and_in_json(compare):
    assert "act5" in compare("--layers -v")
    assert "act5" not in compare("--layers")
    assert len(json.loads(compare("--layers --json"))["layers"]["layers"]) == 18
    assert json.loads(compare("--json"))["layers"] is None
