"""How often a reported interval holds the figure on 256 unseen samples, over 10 draws of 32."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import qwright
from benchmarks import harness, models, suite
from benchmarks import task_measures as measures

DRAWS, UNSEEN = 10, 256


def plain_sqnr(_feeds, expected, found):
    return harness.sqnr(*(np.concatenate([each[0] for each in side]) for side in (expected, found)))


# The task's agreement, and the SQNR.
FIGURES = {
    "minilm": (measures.pooled_cosine, measures.token_sqnr),
    "mobilenetv3": (measures.same_top1, plain_sqnr),
    "distilbert": (measures.same_top1, plain_sqnr),
}


def measure(name, out):
    model, feeds = models.ALL[name](), suite.draw(name, UNSEEN + DRAWS * suite.CALIBRATION, seed=1)
    unseen, rest = feeds[:UNSEEN], feeds[UNSEEN:]
    expected, figures, intervals = suite.outputs(model, unseen), [], []
    for draw in range(DRAWS):
        record = qwright.quantize(model, out, data=rest[draw::DRAWS]).report.verification
        found = suite.outputs(out, unseen)
        figures.append([figure(unseen, expected, found) for figure in FIGURES[name]])
        intervals.append([record.task.interval, record.outputs[0].sqnr_interval_db])
    figures, (low, high) = np.array(figures), np.moveaxis(intervals, 2, 0)
    holds, widths = (
        ((low <= figures) & (figures <= high)).sum(axis=0),
        np.median(high - low, axis=0),
    )
    for index, figure in enumerate(("agreement", "SQNR, dB")):
        span = f"{figures[:, index].min():.4g} to {figures[:, index].max():.4g}"
        yield name, figure, span, f"{holds[index]} of {DRAWS}", f"{widths[index]:.2g}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(FIGURES))
    harness.print_setting()
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as scratch:
            rows = list(measure(name, Path(scratch, "out.onnx")))
        harness.print_table(["model", "figure", "on unseen data", "held", "median width"], rows)
