"""Measuring and printing. It uses none of qwright's own measures, which are under test."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort


def session(model, *, optimized=True, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def first_outputs(running, feeds):
    return np.concatenate([running.run(None, feed)[0].ravel() for feed in feeds])


def sqnr(reference, result):
    reference = reference.astype(np.float64)
    return 10 * np.log10(np.sum(reference**2) / np.sum((reference - result) ** 2))


def interleaved_ms(runs, rounds, clock=time.perf_counter):
    """The median time of each callable in the dict `runs`, taken in turns, in shuffled order."""
    rng = np.random.default_rng(0)
    times = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for index in rng.permutation(len(runs)):
            name = list(runs)[index]
            start = clock()
            runs[name]()
            times[name].append(clock() - start)
    return {name: 1000 * statistics.median(taken[1:]) for name, taken in times.items()}


def latencies_ms(models, feed, rounds):
    sessions = {name: session(path) for name, path in models.items()}
    return interleaved_ms({n: lambda s=s: s.run(None, feed) for n, s in sessions.items()}, rounds)


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


# A child's peak starts at its parent's size, so a small process stands between them.
_MEASURE = """import resource, subprocess, sys, time
start = time.perf_counter()
if subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode:
    sys.exit(1)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)"""


def run_command(command, cache=None):
    """Return its cost with this cache or an empty one. If it fails, print its last errors."""
    with tempfile.TemporaryDirectory() as empty:
        env = os.environ | {"QWRIGHT_CACHE": str(cache or empty)}
        done = subprocess.run(
            [sys.executable, "-c", _MEASURE, *command], capture_output=True, env=env
        )
    if done.returncode:
        print(*done.stderr.decode(errors="replace").splitlines()[-6:], sep="\n", file=sys.stderr)
        return None
    return Cost(*map(float, done.stdout.split()))


def megabytes(model):
    model = Path(model)
    return sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*")) / 1e6


def print_table(headers, rows):
    for cells in (headers, ["---"] * len(headers), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


def cpu_features():
    cpu = Path("/proc/cpuinfo")
    flags = cpu.read_text().split() if cpu.exists() else []
    return [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx_vnni") if flag in flags]


def has_vnni():
    return any("vnni" in feature for feature in cpu_features())


def print_setting(*packages):
    versions = [f"{name} {metadata.version(name)}" for name in ("onnxruntime", *packages)]
    print(", ".join([platform.machine(), *cpu_features(), *versions]), end="\n\n")
