"""The time that the cost model predicts for each default plan, beside the time that it takes.

Both are shares of the optimized float model's. Padding is not skipped, since the shapes would
then depend on the data.
"""

import argparse
import tempfile
from pathlib import Path

import onnx_ir as ir

import qwright
from benchmarks import calibrated, costs, harness, models, suite
from qwright.targets.x86 import WITH_VNNI, WITHOUT_VNNI

SKIPPED = ["skip-padding"]


def measure(name, folder):
    count = suite.CALIBRATION + 1
    feeds = suite.draw(name, count) if name in suite.CASES else calibrated.garments([])[:count]
    *data, feed = feeds
    files = {kind: folder / f"{kind}.onnx" for kind in ("float", "int8")}
    qwright.optimize(models.ALL[name](), files["float"], target="cpu", skip=SKIPPED, verify=False)
    qwright.quantize(models.ALL[name](), files["int8"], data=data, skip=SKIPPED)
    times = harness.latencies_ms(files, feed, 400 if name == "fashion_cnn" else 20)
    shares = [times["int8"] / times["float"]]
    before, after = map(ir.load, files.values())
    for table in WITHOUT_VNNI, WITH_VNNI:
        shares.append(costs.predicted(after, feed, table) / costs.predicted(before, feed, table))
    return [name, *(f"{share:.2f}" for share in shares)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*suite.CASES, "fashion_cnn"])
    harness.print_setting()
    rows = []
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(name, Path(scratch)))
    harness.print_table(["model", "measured", "predicted without VNNI", "with VNNI"], rows)
