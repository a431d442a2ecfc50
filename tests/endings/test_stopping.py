"""However a run ends, it does end, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import pytest

import qwright
from qwright.graph.placing import scratch_folder
from qwright.quantization.workers import on_this_machine, parallel_map
from qwright.runtime.session import Session
from qwright.verification import limits
from tests.endings.programs import CASES, finish, start, wait_for
from tests.graph.models import answer, linear, listing, store
from tests.support import parse

ENDLESS = CASES / "endless_loop.onnxtxt"
RUNNING = ".qwright-*.draft/*/reference"
NEVER_ENDS = {"x": np.full(4, -1, np.float32)}
TRAPPING = {"a": np.full((1, 2), -(2**31), np.int32), "b": np.full((1, 2), -1, np.int32)}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_an_endless_run(tmp_path, number):
    usual = f"import signal; signal.signal({int(number)}, signal.SIG_DFL)"
    process = start("optimize", ENDLESS, "-o", tmp_path / "o.onnx", before=usual)
    wait_for(tmp_path, RUNNING)
    process.send_signal(number)
    assert finish(process, 10) == (128 + number, "")
    assert not listing(tmp_path)


def interrupt_soon():
    threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    yield
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize(
    "spread",
    [lambda run, feeds: run(feeds[0]), on_this_machine, lambda *x: list(parallel_map(*x))],
    ids=["alone", "on_this_machine", "parallel_map"],
)
def test_ctrl_c_ends_the_runs_of_every_thread(ctrl_c, spread):
    session = Session(
        onnx.parser.parse_model(ENDLESS.read_text()).SerializeToString(), optimized=False
    )
    threads = threading.active_count()
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        spread(session.run, [NEVER_ENDS] * 3)
    time.sleep(0.1)
    assert threading.active_count() <= threads


def test_a_run_on_generated_inputs_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "SECONDS", 0.3)
    record = qwright.optimize(ENDLESS).report.verification
    assert record.status == "unchecked"
    assert "did not finish within the limit" in record.unchecked[0]


def test_a_result_that_never_ends_is_no_hang(monkeypatch):
    monkeypatch.setattr(limits, "SECONDS", 0.1)
    ending = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    record = qwright.compare(ending, ENDLESS, data=[{"x": np.float32([-1, 1, 2, 3])}]).verification
    assert "did not finish" in record.unchecked[0]


def test_a_division_that_traps_is_the_datas_fault(tmp_path):
    model = CASES / "division_traps.onnxtxt"
    with pytest.raises(qwright.InputError, match=r"fails on sample 0 .* ended the process"):
        qwright.optimize(model, tmp_path / "o.onnx", data=[TRAPPING])
    assert not listing(tmp_path)
    harmless = TRAPPING | {"b": np.full((1, 2), 7, np.int32)}
    assert qwright.optimize(model, data=[harmless]).report.verification.status == "verified"


@pytest.mark.parametrize(
    ("step", "status"), [("reference.Reference._keep", 2), ("verify.Verifier._measure", 1)]
)
def test_a_crash_names_its_step_and_leaves_no_draft(tmp_path, step, status):
    model = store(linear(), tmp_path / "m.onnx")
    crash = "import os, qwright.verification.verify\n"
    crash += f"qwright.verification.{step} = lambda *_, **__: os.kill(os.getpid(), 11)"
    found, text = finish(start("optimize", model, "-o", tmp_path / "o.onnx", before=crash))
    assert found == status
    assert text.startswith("error: The work died (Segmentation fault) at the step")
    assert set(listing(tmp_path)) == {"m.onnx"}


def test_work_that_hears_no_signal_is_killed(tmp_path):
    deaf = "import signal, qwright.pipeline.job as job, time\n"
    deaf += "job.open_model = lambda _: (signal.signal(15, signal.SIG_IGN),"
    deaf += f" open({str(tmp_path / 'deaf')!r}, 'w'), time.sleep(99))"
    process = start("optimize", ENDLESS, "-o", tmp_path / "o.onnx", before=deaf)
    wait_for(tmp_path, "deaf")
    process.terminate()
    assert finish(process, 10)[0] == 128 + signal.SIGTERM
    assert set(listing(tmp_path)) == {"deaf"}


def test_the_next_run_removes_a_killed_runs_draft_and_no_other(tmp_path):
    with scratch_folder(tmp_path / "living.onnx") as living:
        process = start("optimize", ENDLESS, "-o", tmp_path / "o.onnx")
        wait_for(tmp_path, RUNNING)
        process.kill()
        finish(process, 10)  # which waits for the child too, since it shares the pipes
        qwright.optimize(linear(), tmp_path / "o.onnx", verify=False)
        assert set(tmp_path.iterdir()) == {living, tmp_path / "o.onnx"}


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_stdout_changes_neither_the_status_nor_the_files(tmp_path, options):
    model, (reader, writer) = store(linear(), tmp_path / "m.onnx"), os.pipe()
    os.close(reader)
    outputs = "-o", tmp_path / "o.onnx", "--report", tmp_path / "r.json"
    process = start("optimize", model, *outputs, *options, stdout=writer)
    os.close(writer)
    assert finish(process) == (0, "")
    assert set(listing(tmp_path)) == {"m.onnx", "o.onnx", "r.json"}


@pytest.mark.parametrize("sidecar", [None, "weights"])
def test_a_path_that_is_not_utf8_is_verified_like_any_other(tmp_path, sidecar):
    store(linear(columns=512), tmp_path / "plain" / "m.onnx", sidecar)
    folder = (tmp_path / "plain").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    model = (folder / "m.onnx").rename(folder / os.fsdecode(b"\xff.onnx"))
    output = folder / os.fsdecode(b"\xfe.onnx")
    command = ["quantize", model, "-o", output, "--report", folder / "r.html"]
    done = subprocess.run([sys.executable, "-m", "qwright", *command], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"not checked" not in done.stdout
    assert qwright.optimize(output, tmp_path / "o.onnx").report.verification.status == "verified"
    assert len(answer(tmp_path / "o.onnx")) == 2
