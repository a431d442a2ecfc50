"""What the cache of recipes saves: a first run, one with another last step, and one unchanged."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness, models

ROUNDS = 5
OPTIMIZE = 'command = "optimize"'
INT8 = 'command = "quantize"'
INT4 = 'command = "quantize"\nto = "int4"'
IDS = 'command = "cast-io"\nfrom = "int64"\nto = "int32"'
LOGITS = 'command = "cast-io"\nmatch = "logits"'
CASES = {  # the steps, and the last one as it is edited
    "minilm": ([OPTIMIZE, INT8, IDS], IDS + '\nmatch = "input_ids"'),
    "distilbert": ([OPTIMIZE, INT8, IDS], IDS + '\nmatch = "input_ids"'),
    "smollm2": ([INT4, IDS], IDS + '\nmatch = "input_ids"'),
    "smollm2_fp16": ([LOGITS], LOGITS + '\nto = "float64"'),
}


def run_recipe(folder, model, steps):
    recipe = folder / "recipe.toml"
    head = f"version = 1\nmodel = '{model}'\noutput = 'out/model.onnx'\n"
    recipe.write_text(head + "".join(f"[[steps]]\n{step}\n" for step in steps))
    cost = harness.run_command(
        [Path(sys.executable).with_name("qwright"), "run", recipe], os.environ["QWRIGHT_CACHE"]
    )
    return cost or sys.exit(f"The recipe for {model} failed.")


def files_alone(folder, model):
    """The seconds that it takes only to read the input, and to copy the output to the disk."""
    with tempfile.TemporaryDirectory(dir=folder) as copies:
        start = time.perf_counter()
        for path in model.parent.glob(f"{model.name}*"):
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass
        for path in (folder / "out").iterdir():
            with Path(shutil.copy(path, copies)).open("r+b") as file:
                os.fsync(file.fileno())
        return time.perf_counter() - start


def measure(name):
    (steps, edited), model = CASES[name], models.ALL[name]().resolve()
    with tempfile.TemporaryDirectory(dir=models.FOLDER.parent) as place:
        folder = Path(place)
        os.environ["QWRIGHT_CACHE"] = str(folder / "cache")
        first = run_recipe(folder, model, steps)
        turns = [
            (run_recipe(folder, model, steps).seconds, files_alone(folder, model))
            for _ in range(ROUNDS)
        ]
        again, files = map(statistics.median, zip(*turns, strict=True))
        last = run_recipe(folder, model, [*steps[:-1], edited])
    times = (first.seconds, last.seconds, again, files, again - files)
    return [name, f"{harness.megabytes(model):.0f}", *(f"{seconds:.2f}" for seconds in times)]


if __name__ == "__main__":
    harness.print_setting("qwright")
    harness.print_table(
        ["model", "MB", "first run, s", "last step edited", "unchanged", "files alone", "beyond"],
        [measure(name) for name in sys.argv[1:] or CASES],
    )
