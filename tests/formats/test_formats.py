"""Recipes and reports that an earlier release wrote still open whole."""

import json
from pathlib import Path

import qwright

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
