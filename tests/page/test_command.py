import json
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from typer.testing import CliRunner

from qwright.cli.commands import app
from qwright.cli.rule_list import print_rules
from qwright.rewrite.rules import all_rules
from tests.page.models import marked_up_model
from tests.page.reports import MARKUP, parsed


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    onnx.save(marked_up_model(), tmp_path / "m.onnx")
    recipe = 'version = 1\nmodel = "m.onnx"\n[[steps]]\ncommand = "optimize"\n'
    (tmp_path / "r.toml").write_text(recipe)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qwright.pipeline.timing.take_turns", lambda *_: [[2], [1]])


def invoke(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def read(name):
    return parsed(Path(name).read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("line", "verdict", "section"),
    [
        ("optimize m.onnx -o o.onnx", "Verified", "Rules fired"),
        ("optimize m.onnx -o o.onnx --no-verify", "No output was checked", "Rules fired"),
        ("quantize m.onnx -o o.onnx", "SQNR", "Outputs"),
        (
            "cast-io m.onnx -o o.onnx --from float32 --to float64",
            "Verified",
            "Changed inputs and outputs",
        ),
        ("shapes m.onnx", "resolved", "Tensors"),
        ("check m.onnx", "It runs whole", "Contents"),
        ("compare m.onnx m.onnx", "identical", "B against A"),
        ("run r.toml -o o.onnx", "Verified", "Steps"),
    ],
)
def test_every_command_writes_its_page(line, verdict, section):
    done = invoke(f"{line} --report new/r.HTM")
    assert done.exit_code == 0, done.stderr
    root = read("new/r.HTM")
    assert verdict in root.texts("h1")[0]
    assert section in root.texts("h2")
    assert not root.all("script") + root.all("img")


def test_a_failed_check_writes_its_page_and_json_stays_on_stdout():
    done = invoke("quantize m.onnx -o o.onnx --to fp16 --min-sqnr 900 --json --report r.html")
    assert done.exit_code == 1
    failure = json.loads(done.stdout)["verification"]["failure"]
    assert failure[1:] in read("r.html").all(".verdict")[0].text
    assert MARKUP in read("r.html").text
    assert not Path("o.onnx").exists()


def test_a_page_replaces_an_earlier_one_and_nobody_elses():
    assert [invoke("shapes m.onnx --report r.html").exit_code for _ in range(2)] == [0, 0]
    Path("index.html").write_text("<!DOCTYPE html><p>mine")
    for line in ("shapes m.onnx --report index.html", "shapes m.onnx -o r.html --report r.html"):
        done = invoke(line)
        assert (done.exit_code, "overwrite" in done.stderr) == (2, True)
    assert read("r.html").texts("h1")
    assert Path("index.html").read_text().endswith("mine")


def test_the_list_of_rules_is_saved_in_both_forms(capsys):
    print_rules(as_json=True, report_file=Path("r.json"))
    assert Path("r.json").read_text() == capsys.readouterr().out
    print_rules(as_json=False, report_file=Path("r.html"))
    assert read("r.html").texts("code") == [rule.name for rule in all_rules()]


def test_a_report_gives_the_same_bytes_in_any_process_and_loads_the_page_on_use():
    code = (
        "import sys, qwright.cli.commands, tests.page.reports as reports;"
        "assert 'qwright.report.page' not in sys.modules;"
        "sys.stdout.buffer.write(reports.full().to_html().encode())"
    )
    root = Path(__file__).parents[2]
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=root, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second != b""
