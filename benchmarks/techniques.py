"""What each of the calibrated quantizer's techniques gives: the SQNR without it."""

import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import qwright
from benchmarks import calibrated, harness, models

PACKAGE = "qwright.quantization"
WITHOUT = {  # a function to replace and its stand-in, or options
    "nothing": {},
    "GPTQ": ("rounding.Gptq.of", lambda *_: None),
    "the Hessian's shrinkage": ("algorithms.gptq._shrink", lambda *_: None),
    "SmoothQuant and equalization": ("calibration.candidates.factors_to_try", lambda *_: ()),
    "the range search": {"calibration": "minmax"},
    "measured sensitivity": ("layerwise.evidence.measure_sensitivity", lambda *_: {}),
}


def figures(name, out):
    model = models.ALL[name]()
    feeds = calibrated.CASES[name][0]([v.name for v in harness.session(model).get_inputs()])
    data, unseen = feeds[: calibrated.CALIBRATION], feeds[calibrated.CALIBRATION :][:256]
    expected = calibrated.outputs(model, unseen)
    for change in WITHOUT.values():
        options = change if isinstance(change, dict) else {}
        patch = (
            contextlib.nullcontext()
            if options is change
            else mock.patch(f"{PACKAGE}.{change[0]}", change[1])
        )
        with patch:
            qwright.quantize(model, out, data=data, verify=False, cache=False, **options)
        yield f"{harness.sqnr(expected, calibrated.outputs(out, unseen)):.1f}"


if __name__ == "__main__":
    names = sys.argv[1:] or ["minilm", "resnet50", "fashion_cnn"]
    with tempfile.TemporaryDirectory() as folder:
        columns = [list(figures(name, Path(folder, "model.onnx"))) for name in names]
    harness.print_table(["without", *names], zip(WITHOUT, *columns, strict=True))
