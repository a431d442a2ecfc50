"""A Dask scheduler and its workers, as processes on this machine."""

import contextlib
import json
import os
import subprocess
import sys
import time

from distributed import Client

LOCAL = ["--host", "127.0.0.1", "--no-dashboard"]


def dask(*words, home):
    command = [sys.executable, "-m", "dask", *words, *LOCAL]
    settings = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(home), "TMPDIR": str(home)}
    return subprocess.Popen(command, cwd=home, env=settings, stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def started(home, count=2):
    """The address, the scheduler and the workers."""
    record = home / "scheduler.json"
    processes = [
        dask(
            "scheduler",
            "--port",
            "0",
            "--scheduler-file",
            record,
            "--dashboard-address",
            "127.0.0.1:0",
            home=home,
        )
    ]
    try:
        deadline = time.monotonic() + 60
        while not (record.exists() and record.read_text().endswith("}")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        address = json.loads(record.read_text())["address"]
        options = "--nthreads", "1", "--no-nanny"
        processes += [dask("worker", address, *options, home=home) for _ in range(count)]
        with Client(address, set_as_default=False) as client:
            if count:
                client.wait_for_workers(count, timeout=60)
        yield address, processes[0], processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
