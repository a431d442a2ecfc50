"""Race two writers for one output, and kill `quantize` at random moments: is a model ever mixed?

python -m benchmarks.publishing [RACES [KILLS]]
"""

import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import qwright

COLUMNS = (64, 96)  # of the two models, whose weights so lie at other offsets


def store(path: Path, seed: int, columns: int, rows: int = 64) -> Path:
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]>
        g (float[n, {rows}] x) => (float[n, ?] y, float[n, ?] z) {{
            y = MatMul(x, a) z = MatMul(x, b) }}"""
    )
    rng = np.random.default_rng(seed)
    for name in "ab":
        weight = rng.standard_normal((rows, columns), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.weights")
    return path


def content(path: Path) -> list[bytes] | None:
    try:
        return [tensor.raw_data for tensor in onnx.load(path).graph.initializer]
    except (OSError, ValueError, onnx.checker.ValidationError):
        return None


def write_in_step(model: Path, output: Path, barrier, count: int) -> None:
    result = qwright.optimize(model, verify=False)
    for _ in range(count):
        barrier.wait()
        result.save(output)
        barrier.wait()


def race(folder: Path, count: int) -> Counter:
    models = [store(folder / f"{n}.onnx", n, columns) for n, columns in enumerate(COLUMNS)]
    whole, output = list(map(content, models)), folder / "raced" / "o.onnx"
    barrier, found = multiprocessing.Barrier(3, timeout=60), Counter()
    writers = [
        multiprocessing.Process(target=write_in_step, args=(model, output, barrier, count))
        for model in models
    ]
    for writer in writers:
        writer.start()
    for _ in range(count):
        barrier.wait()
        barrier.wait()
        left = content(output)
        found[f"writer {whole.index(left)}" if left in whole else "mixed"] += 1
    for writer in writers:
        writer.join()
    return found


def kill(folder: Path, count: int) -> Counter:
    """Half of the kills fall in the last third of the run, where it writes."""
    old, new = (store(folder / f"k{n}.onnx", n, 32 * c, 2048) for n, c in enumerate(COLUMNS))
    output, rng, found = folder / "killed" / "o.onnx", random.Random(0), Counter()
    command = [sys.executable, "-m", "qwright", "quantize", new, "-o", output, "-q", "--no-verify"]
    for _ in range(2):  # the first fills the caches
        qwright.optimize(old, output, verify=False)
        start = time.perf_counter()
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - start
    whole = {"old": content(old), "new": content(output)}
    for turn in range(count):
        qwright.optimize(old, output, verify=False)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            time.sleep(seconds * rng.uniform(0.7 * (turn % 2), 1))
            process.kill()
            process.communicate()
        left = content(output)
        found[next((name for name in whole if whole[name] == left), "mixed")] += 1
    return found


if __name__ == "__main__":
    races, kills = [*map(int, sys.argv[1:]), *(2000, 100)[len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as name:
        print("races:", dict(race(Path(name), races)))
        print("kills:", dict(kill(Path(name), kills)))
