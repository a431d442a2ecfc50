import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import qwright
from qwright.cli.terminal import print_report
from tests import backends
from tests.support import operators, parse, run, sqnr

pytestmark = pytest.mark.backend

RNG = np.random.default_rng(0)
SAMPLES = {"x": RNG.standard_normal((24, 32)).astype(np.float32)}
FEED = {"x": SAMPLES["x"][:1]}
WEIGHTS = {"w": RNG.standard_normal((32, 32)).astype(np.float32) / 4}
LAYER = parse(
    "g (float[1,32] x) => (float[1,32] y) { t = MatMul(x, w) y = Sigmoid(t) }", weights=WEIGHTS
)
# The NPU leaves a lone Erf to the CPU.
SPLIT = parse("g (float[1,32] x) => (float[1,32] y) { t = Sigmoid(x) y = Erf(t) }")
DECLINED = parse("g (float[1,32] x) => (float[1,32] y) { y = Erf(x) }")
# Right in float32, but the NPU's floats have 16 bits.
OVERFLOWING = parse(
    """g (float[1,32] x) => (float[1,32] y) <float k = {1000}> {
        t = Mul(x, k) u = Mul(t, t) v = Sqrt(u) y = Div(v, k) }"""
)
ON_NPU = {"target": "qnn", "verify_on": "target", "data": SAMPLES}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    onnx.save(LAYER, tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", **SAMPLES)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def command(line, **variables):
    arguments = [sys.executable, "-m", "qwright", *line.split()]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | variables)


@pytest.mark.parametrize(("target", "samples"), [("qnn", 4), ("webgpu", 24)])
def test_compare_gives_the_back_ends_own_error(target, samples):
    model = LAYER
    if target == "webgpu":
        model = qwright.quantize(LAYER, to="fp16", target=target, verify=False).model
    report = qwright.compare(LAYER, model, data=SAMPLES, target=target, verify_on="target")
    feeds = [{"x": x[None]} for x in SAMPLES["x"][:samples]]
    session = backends.session(model, target)
    expected = sqnr([run(LAYER, f)["y"] for f in feeds], [session.run(None, f)[0] for f in feeds])
    record = report.verification
    assert 30 < expected < 90
    assert record.outputs[0].sqnr_db == pytest.approx(expected, abs=0.1)
    assert (record.samples, record.backend.name, record.backend.fallback) == (samples, target, {})
    assert report.before.latency_ms is report.after.latency_ms is None
    assert any("ran 4 of the 24 samples" in note for note in report.notes) == (target == "qnn")


def test_the_report_keeps_the_two_checks_apart_and_counts_fallbacks(capsys):
    report = qwright.optimize(SPLIT, **ON_NPU).report
    record = report.verification
    assert (record.on_cpu.status, record.on_cpu.outputs[0].identical) == ("verified", True)
    assert (record.status, record.outputs[0].identical) == ("measured", False)
    assert (record.backend.nodes, record.backend.fallback) == (1, {"Erf": 1})
    print_report(report, verbose=True)
    shown = capsys.readouterr().out
    assert "1 of 2 nodes fell back to the CPU: 1 Erf" in shown
    assert "simulator of the SC8380XP NPU" in shown
    assert "latency" not in shown


def test_a_run_that_is_all_on_the_cpu_is_no_check(folder):
    with pytest.raises(qwright.VerificationError, match="every node fell back"):
        qwright.optimize(DECLINED, "o.onnx", **ON_NPU)
    assert not (folder / "o.onnx").exists()
    record = qwright.compare(DECLINED, DECLINED, **ON_NPU).verification
    assert (record.status, record.outputs, record.backend.nodes) == ("unchecked", [], 0)


def test_a_result_that_is_only_wrong_on_the_target_fails(folder):
    with pytest.raises(qwright.VerificationError, match="on Qualcomm's simulator") as raised:
        qwright.optimize(OVERFLOWING, "o.onnx", **ON_NPU)
    assert raised.value.report.verification.on_cpu.status == "verified"
    assert not (folder / "o.onnx").exists()


@pytest.mark.parametrize("options", ["qnn --precompile --soc 8gen3", "webgpu --to fp16"])
def test_the_back_ends_print_nothing(options):
    line = f"quantize m.onnx -o o.onnx --data d.npz --verify-on target --json --target {options}"
    done = command(line)
    assert (done.returncode, done.stderr) == (0, "")
    record = json.loads(done.stdout)["verification"]
    assert record["backend"]["name"] == options.split()[0]
    assert record["outputs"][0]["sqnr_db"] > 25


def test_a_missing_adapter_is_one_line():
    line = "optimize absent.onnx -o o.onnx --target webgpu --verify-on target"
    done = command(line, VK_ICD_FILENAMES="none.json", VK_DRIVER_FILES="none.json")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: WebGPU finds no adapter")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(("model", "left"), [(LAYER, []), (SPLIT, ["Erf"])])
def test_a_precompiled_model_is_one_file_that_runs(model, left, folder):
    options = {"target": "qnn", "precompile": True, "soc": "X Elite"}
    written = qwright.optimize(model, "out/written.onnx", **options)
    qwright.optimize(model, **options).save("out/saved.onnx")
    files = sorted((folder / "out").iterdir())
    assert [path.name for path in files] == ["saved.onnx", "written.onnx"]
    assert written.report.after.bytes == files[1].stat().st_size
    assert list(written.report.precompiled.fallback) == left
    for path in files:
        assert operators(path) == ["EPContext", *left]
        assert sqnr(run(model, FEED)["y"], backends.run(path, FEED, "qnn")["y"]) > 40


@pytest.mark.parametrize(
    ("model", "soc", "error"),
    [(DECLINED, 60, qwright.VerificationError), (LAYER, 9999, qwright.InputError)],
)
def test_a_failed_compilation_leaves_the_old_output(model, soc, error, folder):
    (folder / "o.onnx").write_text("old")
    with pytest.raises(error, match=r"every node fell back|does not start for SoC 9999"):
        qwright.optimize(model, "o.onnx", target="qnn", precompile=True, soc=soc)
    assert (folder / "o.onnx").read_text() == "old"
    assert sorted(path.name for path in folder.iterdir()) == ["d.npz", "m.onnx", "o.onnx"]


def test_a_recipe_goes_to_the_back_end_once_at_its_end(folder):
    (folder / "r.toml").write_text(
        """version = 1
        model = "m.onnx"
        output = "o.onnx"
        data = "d.npz"
        target = "qnn"
        precompile = true
        soc = 57
        steps = [{ command = "quantize" }, { command = "optimize" }]"""
    )
    assert qwright.run("r.toml").report.verification.backend is None
    first, again = (qwright.run("r.toml", verify_on="target").report for _ in range(2))
    assert "SM8650" in first.verification.backend.description
    assert again.verification == first.verification
    assert "Nothing has changed" in again.notes[0]
    assert operators(folder / "o.onnx") == ["EPContext"]
