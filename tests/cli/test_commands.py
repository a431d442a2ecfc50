import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import qwright
from qwright import report as records
from qwright.cli.commands import app
from qwright.cli.terminal import print_report
from qwright.rewrite.rules import all_rules
from tests.graph.models import answer, linear, listing, store

OPTIMIZE, QUANTIZE = "optimize m.onnx -o o.onnx", "quantize m.onnx -o o.onnx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    store(linear(columns=512), tmp_path / "m.onnx", "weights")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qwright.pipeline.timing.take_turns", lambda *_: [[2], [1]])
    return tmp_path


def invoke(line):
    return CliRunner().invoke(app, line, prog_name="qwright", catch_exceptions=False)


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", code], **options)


def test_optimize_writes_and_reports(folder):
    done = invoke(OPTIMIZE)
    assert (done.exit_code, done.stderr) == (0, "")
    assert "Verified: " in done.stdout
    assert done.stdout.endswith("Wrote o.onnx\n")
    assert answer(folder / "o.onnx") == answer(folder / "m.onnx")


def test_no_verify_never_says_verified():
    done = invoke(f"{OPTIMIZE} --no-verify")
    assert "No output was checked" in done.stdout
    assert "verified" not in done.stdout.lower()


@pytest.mark.parametrize("line", [OPTIMIZE, f"{QUANTIZE} -v", "compare m.onnx m.onnx -q"])
def test_json_is_alone_on_stdout_and_matches_the_report_file(line):
    done = invoke(f"{line} --json --report new/r.json")
    assert done.exit_code == 0
    assert json.loads(done.stdout) == json.loads(Path("new/r.json").read_text())
    assert json.loads(done.stdout)["command"] == line.split()[0]


def test_quiet_prints_only_warnings():
    assert invoke(f"{OPTIMIZE} -q").output == ""
    done = invoke(f"{QUANTIZE} -q --keep nothing")
    assert (done.stdout, done.stderr) == ("", "warning: --keep 'nothing' matches no layer.\n")


def test_a_failed_check_exits_1_and_writes_only_the_report():
    done = invoke(f"{QUANTIZE} --min-sqnr 200 --json --report r.json")
    assert (done.exit_code, len(done.stderr.splitlines())) == (1, 1)
    assert json.loads(done.stdout)["verification"]["status"] == "failed"
    assert set(listing(Path())) == {"m.onnx", "weights", "r.json"}


RULE = all_rules()[0].name


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimize absent.onnx -o o.onnx --json", "does not exist"),
        ("optimize 'a\nb\nc' -o o.onnx", r"a\nb\nc"),
        ("optimize ~absent.onnx -o o.onnx", "does not exist"),
        ("optimize m.onnx", "--output"),
        ("optimize m.onnx -o new/", "folder"),
        ("optimise m.onnx", "optimize"),
        ("--bogus", "--bogus"),
        (f"{OPTIMIZE} --jsno", "--json"),
        (f"{OPTIMIZE} --skip {RULE[:-1]}", f"Did you mean '{RULE}'"),
        (f"{OPTIMIZE} --allow {RULE[1:]}", f"Did you mean '{RULE}'"),
        (f"{OPTIMIZE} --target cup", "cpu"),
        (f"{OPTIMIZE} --data d.npz", "wants x: float32[n, 32]"),
        (f"{OPTIMIZE} --report o.onnx", "overwrite"),
        (f"{OPTIMIZE} --report weights", "overwrite"),
        (f"{OPTIMIZE} --report .", "Cannot write"),
        (f"{OPTIMIZE} --report m.onnx/r.json", "Cannot write"),
        (f"{OPTIMIZE} --report m.onnx/r.html", "Cannot write"),
        (f"{QUANTIZE} --min-sqnr high", "--min-sqnr"),
        (f"{QUANTIZE} --keep .", "nothing to quantize"),
        ("compare m.onnx absent.onnx", "does not exist"),
    ],
)
def test_bad_usage_exits_2_with_a_short_error(folder, line, message):
    np.savez("d.npz", other=[1.0])
    before, done = listing(folder), invoke(line)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) <= 2
    assert listing(folder) == before


def test_a_traceback_needs_verbose(monkeypatch):
    monkeypatch.setattr("qwright.pipeline.optimizing.run_stages", lambda *_: {}["bug"])
    plain, verbose = invoke(OPTIMIZE), invoke(f"{OPTIMIZE} -v")
    assert plain.exit_code == verbose.exit_code == 1
    assert plain.stderr == "error: KeyError: 'bug'. Add -v for the traceback.\n"
    assert "Traceback" in verbose.stderr


def test_rules_are_listed():
    names = [rule.name for rule in all_rules()]
    assert [rule["name"] for rule in json.loads(invoke("rules --json").stdout)["rules"]] == names
    assert set(names) <= set(invoke("rules").stdout.split())


def test_no_arguments_show_the_commands():
    assert "\n  optimize " in invoke("").output


@pytest.mark.parametrize("options", ["", "-v", "--min-sqnr 200 -v", "--json"])
def test_names_from_a_model_stay_text(folder, options):
    model = linear(columns=512)
    model.graph.node[0].output[0] = model.graph.output[0].name = "[/red]:cat:\x1b[2J"
    store(model, folder / "m.onnx")
    output = invoke(f"{QUANTIZE} {options}").output
    assert "[/red]:cat:" in output
    assert "\x1b" not in output


def test_a_crowded_report_fits_a_screen(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    many, summary = [f"item{i}" for i in range(30)], records.ModelSummary("o", 9, 9, {}, 1.0)
    outputs = [records.OutputError(name + "x" * 300, False, 20, 0.9, 1) for name in many]
    report = qwright.Report(
        "quantize",
        "cpu",
        summary,
        summary,
        records.Verification(records.Status.PARTIAL, outputs=outputs, unchecked=many),
        [records.Change(name, records.Fidelity.EXACT, 1) for name in many],
        [records.Decline(name, "a reason", many) for name in many],
        many,
        many,
    )
    print_report(report, verbose=False)
    screen = capsys.readouterr().out
    assert len(screen.splitlines()) <= 24
    assert screen.count("more (-v shows all)") == 6
    print_report(report, verbose=True)
    assert capsys.readouterr().out.count("item29") == 6
    monkeypatch.delenv("LINES")  # a pipe has no height
    print_report(report, verbose=False)
    assert "warning: item3" in capsys.readouterr().out


def test_help_imports_nothing_heavy_and_telemetry_is_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = """import atexit, os, runpy, sys
atexit.register(lambda: print(os.environ["ORT_DISABLE_TELEMETRY"], *sys.modules))
sys.argv[1:] = ["--help"]
runpy.run_module("qwright", run_name="__main__")"""
    *usage, last = python(code, stdout=subprocess.PIPE, text=True).communicate()[0].splitlines()
    assert usage[0].startswith("Usage: qwright")
    assert last.split()[0] == "1"
    assert not {"onnx", "numpy", "onnxruntime", "numba"} & set(last.split())


@pytest.mark.parametrize(("seconds", "more", "shown"), [(0, [], 1), (0, ["-q"], 0), (60, [], 0)])
def test_long_work_leaves_lines_in_a_log(folder, seconds, more, shown):
    code = f"""import sys, qwright.cli.progress
qwright.cli.progress.LOG_SECONDS = {seconds}
sys.argv[1:] = {OPTIMIZE.split() + more}
qwright.cli.main()"""
    with python(code, stderr=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert (b"Applying the rules" in process.communicate()[1]) == shown
    assert process.returncode == 0


def test_long_work_shows_progress_on_a_terminal_and_a_stop_cleans_up(folder, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    code = f"""import sys, time, qwright.cli.progress, qwright.pipeline.optimizing
qwright.cli.progress.DELAY_SECONDS = 0.01
qwright.pipeline.optimizing.run_stages = lambda *_: time.sleep(20)
sys.argv[1:] = {OPTIMIZE.split()}
qwright.cli.main()"""
    screen, terminal = pty.openpty()
    before, shown = listing(folder), b""
    with python(code, stderr=terminal, stdout=subprocess.PIPE) as process:
        os.close(terminal)
        while b"Applying the rules" not in shown:
            shown += os.read(screen, 4096) or pytest.fail("no progress was shown")
        process.terminate()
        assert process.communicate()[0] == b""
    os.close(screen)
    assert process.returncode == 128 + signal.SIGTERM
    assert listing(folder) == before
