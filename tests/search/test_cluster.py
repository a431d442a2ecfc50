"""`--cluster`, on a scheduler and two workers that these tests start on this machine."""

import contextlib
import logging
import socket
import subprocess
import sys

import pytest
from distributed import Client

import qwright
from qwright.quantization import cluster as cluster_module
from qwright.quantization.workers import parallel_map, using
from tests.quantization.decoders import decoder, prompts
from tests.search.local_cluster import started
from tests.search.models import branches, convolutions, images, rows
from tests.support import as_proto

CASES = {
    "int8": (convolutions, {"data": images(40), "min_sqnr": 38}),
    "qnn": (convolutions, {"data": images(20), "target": "qnn"}),
    "int4": (decoder, {"data": prompts(20), "to": "int4", "target": "onnx", "min_sqnr": 25}),
    "no data": (branches, {"to": "int4,fp16"}),
}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with started(tmp_path_factory.mktemp("cluster")) as (address, *_):
        yield address


def tasks_done(address):
    with Client(address, set_as_default=False) as client:
        return client.run(lambda dask_worker: dask_worker.state.executed_count)


@contextlib.contextmanager
def at_step(words, action):
    """Do something when qwright first says that it has come this far."""
    handler, log, pending = logging.Handler(), logging.getLogger("qwright.progress"), [action]
    handler.emit = lambda record: words in record.getMessage() and pending and pending.pop()()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    assert not pending


@pytest.mark.parametrize("case", CASES)
def test_a_cluster_makes_the_same_model(case, address):
    build, options = CASES[case]
    before = tasks_done(address)
    there = qwright.quantize(build(), cluster=address, **options)
    assert as_proto(there) == as_proto(qwright.quantize(build(), **options))
    assert all(count > before[worker] for worker, count in tasks_done(address).items())


@pytest.mark.parametrize("step", ["Observing", "Trying plan 2"])
def test_a_worker_may_be_killed_midway(step, tmp_path):
    build, options = CASES["int8"]
    with started(tmp_path) as (address, _, workers), at_step(step, workers[0].kill):
        there = qwright.quantize(build(), cluster=address, **options)
        assert len(tasks_done(address)) == 1
    assert as_proto(there) == as_proto(qwright.quantize(build(), **options))


@pytest.mark.parametrize(("lost", "message"), [(1, "has no worker"), (0, "The cluster at")])
def test_a_cluster_that_is_lost_is_an_error(lost, message, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "_WORKER_SECONDS", 1)
    with (
        started(tmp_path, count=1) as (address, scheduler, workers),
        at_step("Observing", [scheduler, *workers][lost].kill),
        pytest.raises(qwright.InputError, match=message),
    ):
        qwright.quantize(branches(), tmp_path / "out.onnx", data=rows(64), cluster=address)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("listens", [False, True])
def test_an_address_that_does_not_answer_is_one_line(listens, tmp_path):
    (tmp_path / "m.onnx").write_bytes(branches().SerializeToString())
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        words = f"quantize m.onnx -o o.onnx --cluster 127.0.0.1:{silent.getsockname()[1]}".split()
        done = subprocess.run(
            [sys.executable, "-m", "qwright", *words], cwd=tmp_path, capture_output=True, timeout=60
        )
    assert done.returncode == 2
    assert done.stderr.startswith(b"error: No Dask scheduler") and done.stderr.count(b"\n") == 1


@pytest.mark.parametrize("given", ["", " ", "nonsense://127.0.0.1:1", "127.0.0.1:port"])
def test_what_is_no_address_is_refused(given):
    with pytest.raises(qwright.InputError, match="dask scheduler"):
        qwright.quantize(branches(), cluster=given)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(qwright.InputError, match=r"\.\[dask\]"):
        qwright.quantize(branches(), cluster="127.0.0.1:1")


def test_a_worker_without_our_packages_is_named(address, monkeypatch, tmp_path):
    info = tmp_path / "only_here-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: only-here\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cluster_module, "_MUST_MATCH", ["only-here"])
    with pytest.raises(qwright.InputError, match=r"has no only-here\. Install 1\.0"):
        qwright.quantize(branches(), cluster=address)


def test_jobs_keep_their_order_and_raise_their_own_errors(address):
    with using(address):
        assert list(parallel_map(pow, range(20), 2)) == [2**n for n in range(20)]
        with pytest.raises(ZeroDivisionError):
            list(parallel_map(divmod, [1, 0], 2))
