"""Runs under one release of ONNX Runtime for `benchmarks.releases`, and so imports nothing of ours.

release_worker.py kernels         prints the CPU's kernels and their schemas
release_worker.py run < FILES     prints for each model whether it gives the values beside it
"""

import json
import sys

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as state

LEAST_SQNR_DB = 30  # releases differ in how kernels round, and in what they quantize at run time


def kernels():
    found = [
        (k.domain, k.op_name, k.version_range, k.type_constraints)
        for k in state.get_all_opkernel_def()
        if k.provider == "CPUExecutionProvider"
    ]
    schemas = [
        (s.domain, s.name, s.since_version, slots("in", s.inputs) | slots("out", s.outputs))
        for s in state.get_all_operator_schema()
    ]
    return {"kernels": found, "schemas": schemas}


def slots(side, parameters):
    return {f"{side}{i}": (p.typeStr, p.option.name) for i, p in enumerate(parameters)}


def outputs(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feed)


def agrees(expected, found):
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, found)
    finite = np.isfinite(expected)
    signal, noise = expected[finite].astype(float), found[finite].astype(float) - expected[finite]
    is_close = np.sum(noise**2) <= 1e-10 + np.sum(signal**2) / 10 ** (LEAST_SQNR_DB / 10)
    return is_close and np.array_equal(expected[~finite], found[~finite], equal_nan=True)


def outcome(model):
    with np.load(f"{model}.in.npz") as feed, np.load(f"{model}.out.npz") as expected:
        try:
            found = outputs(model, dict(feed))
        except Exception as error:  # the runtime's errors have no other common base
            return " ".join(str(error).split())[-200:]
        return "ok" if all(map(agrees, expected.values(), found)) else "other values"


if __name__ == "__main__":
    if sys.argv[1] == "kernels":
        print(json.dumps(kernels()))
    else:
        for line in sys.stdin.read().splitlines():
            print(f"outcome: {outcome(line)}", flush=True)
