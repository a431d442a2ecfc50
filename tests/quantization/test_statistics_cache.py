"""A second `quantize` of the same model and data does not observe again."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.quantization.calibration import cache
from qwright.runtime.parts import Part
from tests.search.models import branches, convolutions, images, rows
from tests.support import as_proto


@pytest.fixture
def runs(monkeypatch):
    """Gains an item whenever a part of a model is run, to observe or to probe."""
    found, original = [], Part.run
    monkeypatch.setattr(Part, "run", lambda *given: found.append(1) or original(*given))
    return found


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {}),
        ({"to": "int4"}, {"to": "int4", "max_size": 9}),
        ({"min_sqnr": 20}, {"min_sqnr": 38}),
        ({}, {"to": "int4", "effort": "low"}),
        ({}, {"weight_only": True}),
        ({"target": "qnn"}, {"target": "qnn", "min_sqnr": 40}),
    ],
    ids=str,
)
def test_another_goal_or_format_runs_no_part_and_gives_the_same_bytes(first, second, runs):
    model, data = convolutions(), images(16)
    qwright.quantize(model, data=data, **first)
    assert runs
    runs.clear()
    cached = qwright.quantize(model, data=data, **second)
    assert not runs
    assert as_proto(cached) == as_proto(qwright.quantize(model, data=data, cache=False, **second))


@pytest.mark.parametrize("change", ["weight", "sample", "version", "damage"])
def test_anything_else_is_observed_again(change, runs, monkeypatch, cache_home):
    model, data = branches(), rows(8)
    qwright.quantize(model, data=data, eval_data=rows(2, 99))
    runs.clear()
    if change == "weight":
        weight = max(model.graph.initializer, key=onnx.TensorProto.ByteSize)
        weight.raw_data = weight.raw_data[:-4] + bytes(4)
    elif change == "sample":
        data[-1]["x"].flat[-1] += 1
    elif change == "version":
        monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    for file in cache_home.rglob("0") if change == "damage" else ():
        file.write_bytes(file.read_bytes()[::-1])
    result = qwright.quantize(model, data=data, eval_data=rows(2, 99))
    assert runs
    fresh = qwright.quantize(model, data=data, eval_data=rows(2, 99), cache=False)
    assert as_proto(result) == as_proto(fresh)


def test_no_cache_writes_nothing(cache_home, tmp_path):
    onnx.save(branches(), tmp_path / "in.onnx")
    np.savez(tmp_path / "data.npz", x=np.stack([feed["x"] for feed in rows(8)]))
    arguments = ["quantize", tmp_path / "in.onnx", "-o", tmp_path / "out.onnx"]
    arguments = list(map(str, [*arguments, "--data", tmp_path / "data.npz"]))
    assert CliRunner().invoke(app, [*arguments, "--no-cache"]).exit_code == 0
    assert not cache_home.exists()
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert cache_home.exists()


def test_the_limit_holds_and_what_does_not_fit_is_a_warning(cache_home, monkeypatch):
    monkeypatch.setenv("QWRIGHT_CACHE_GB", "0.00001")
    report = qwright.quantize(branches(), data=rows(8)).report
    assert any("QWRIGHT_CACHE_GB" in text for text in report.warnings)
    assert sum(path.stat().st_size for path in cache_home.rglob("*") if path.is_file()) <= 10_000
