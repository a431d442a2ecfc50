"""When the compiler runs, where its work is kept, and who may call at once."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qwright.kernels import quantize_linear

BIG_CALL = """
import numpy as np
from qwright.kernels import dequantize_linear, quantize_linear
codes = quantize_linear(np.full(5_000_000, 3, "float16"), np.float16(0.5))
assert (dequantize_linear(codes, np.float16(0.5)) == 3).all()
"""


def python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_small_arrays_import_neither_numba_nor_onnx():
    code = BIG_CALL.replace("5_000_000", "100_000")
    assert python(code + "import sys; print({'numba', 'onnx'} & set(sys.modules))") == "set()\n"


def test_a_second_process_loads_what_the_first_compiled(tmp_path):
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = python(BIG_CALL, **settings), python(BIG_CALL, **settings)
    assert (first.count("data saved"), first.count("data loaded")) == (2, 0)
    assert (second.count("data saved"), second.count("data loaded")) == (0, 2)


def test_no_folder_for_the_cache():
    read_only = """
from numba.core import caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
"""
    assert "data" not in python(read_only + BIG_CALL, NUMBA_DEBUG_CACHE="1")


def test_float16_on_a_processor_without_instructions_for_it(tmp_path):
    code = """
import numpy as np
from qwright.kernels import dequantize_linear, execute, quantize_linear
codes, scale = np.arange(2**16, dtype="uint16"), np.float16(0.0371)
results = []
for execute.COMPILE_AFTER in (2**62, 0):
    wide = [dequantize_linear(codes, np.float32(s), dtype="float16") for s in (1e-9, 0.0371, 3)]
    narrow = quantize_linear(codes.view("float16"), scale, dtype="int16")
    results.append(b"".join(array.tobytes() for array in (*wide, narrow)))
print(results[0] == results[1])
"""
    assert python(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path)) == "True\n"


@pytest.mark.usefixtures("path")
def test_callers_on_several_threads():
    x = np.arange(3000, dtype="f").reshape(30, 100)

    def call(offset):
        return quantize_linear(x, np.ones(100, "f"), offset, dtype="uint16", threads=2) - offset

    with ThreadPoolExecutor(8) as pool:
        assert all((codes == x).all() for codes in pool.map(call, range(32)))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::2, ::-1]])
def test_the_input_is_never_copied(view):
    x = view(np.ones((4096, 2048), "f"))
    scale = np.ones(x.shape[1], "f")
    for _ in range(2):  # past the point of compiling
        out = quantize_linear(x, scale)
    tracemalloc.start()
    quantize_linear(x, scale, out=out, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 16
