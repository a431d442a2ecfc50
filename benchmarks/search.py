"""Ask qwright and NNCF for 6 and 12 dB more than plain int8 gave, and judge on unseen samples."""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks import calibrated, harness, models

MORE_DB = (6, 12)
RIVAL = {"minilm": "NNCF transformer", "distilbert": "NNCF transformer", "resnet50": "NNCF"}


def measure(name, tools, limit, folder):
    model = models.ALL[name]()
    feeds = calibrated.CASES[name][0]([value.name for value in harness.session(model).get_inputs()])
    data = calibrated.stack(feeds[: calibrated.CALIBRATION], folder / "data.npz")
    unseen = feeds[calibrated.CALIBRATION :]
    expected = calibrated.outputs(model, unseen)

    def attempt(tool, *goal):
        """The SQNR that it reached, and its row."""
        file = folder / "out.onnx"
        cells = [name, *(goal or ["none"]), tool]
        command, start = calibrated.command(tool, model, data, file, *goal), time.monotonic()
        if not (cost := harness.run_command(["timeout", str(limit), *command])):
            is_late = time.monotonic() - start >= limit
            return None, [*cells, f"no model after {limit} s" if is_late else "fails"]
        found = harness.sqnr(expected, calibrated.outputs(file, unseen))
        times = harness.latencies_ms({"float": model, tool: file}, unseen[0], 30)
        figures = f"{times[tool] / times['float']:.2f}", f"{harness.megabytes(file):.1f}"
        return found, [*cells, f"{found:.1f}", *figures, f"{cost.seconds:.0f}"]

    plain, row = attempt("qwright")
    yield row
    for more in MORE_DB:
        for tool in list(tools):
            found, row = attempt(tool, round(plain + more, 1))
            yield row
            if found is None:  # a higher budget takes the same steps, and more
                tools.remove(tool)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RIVAL))
    parser.add_argument("--alone", action="store_true", help="without NNCF, which takes long")
    parser.add_argument("--seconds", type=int, default=360, help="the limit for one run")
    arguments = parser.parse_args()
    harness.print_setting("nncf")
    for name in arguments.models:
        tools = ["qwright"] if arguments.alone else ["qwright", RIVAL[name]]
        with tempfile.TemporaryDirectory() as scratch:
            headers = ["model", "budget, dB", "tool", "unseen, dB", "latency", "MB", "seconds"]
            harness.print_table(
                headers, list(measure(name, tools, arguments.seconds, Path(scratch)))
            )
