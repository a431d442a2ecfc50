"""What an earlier release offered still works, and what it wrote still opens whole."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

import qwright
from tests.formats.interface import interface

HERE = Path(__file__).parent


def fields(record, path=""):
    if isinstance(record, dict):
        return {
            x
            for key, value in record.items()
            for x in (f"{path}.{key}", *fields(value, f"{path}.{key}"))
        }
    return {x for item in record for x in fields(item, path)} if isinstance(record, list) else set()


def test_a_recipe_of_format_1_gives_every_field_of_its_stored_report(tmp_path):
    stored = json.loads((HERE / "report-1.json").read_text())
    report = qwright.run(
        HERE / "recipe-1.toml", tmp_path / "out.onnx", layers=True
    ).report.to_dict()
    assert len(fields(stored)) > 60 and fields(stored) <= fields(report)
    for key in ("version", "steps", "changes", "interface"):
        assert report[key] == stored[key]


def test_every_released_function_option_rule_and_report_field_is_still_there():
    released, now = json.loads((HERE / "interface-0.1.0.json").read_text()), interface()
    assert len(released["qwright.quantize"]) > 25
    for name, members in released.items():
        assert set(members) <= set(now[name]), name
        positional = [each for each in members if each.startswith("positional")]
        assert now[name][: len(positional)] == positional


def test_a_folder_with_a_manifest_of_format_1_is_known_as_ours(tmp_path):
    (source := tmp_path / "in").mkdir()
    onnx.save(onnx.parser.parse_model((HERE / "model.onnxtxt").read_text()), source / "model.onnx")
    (earlier := tmp_path / "out").mkdir()
    (earlier / "model.onnx").write_text("an earlier result")
    with pytest.raises(qwright.InputError, match="did not write"):
        qwright.optimize(source, earlier)
    shutil.copy(HERE / "manifest-1.json", earlier / ".qwright.json")
    qwright.optimize(source, earlier)
    onnx.checker.check_model(earlier / "model.onnx")
