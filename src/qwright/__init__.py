"""Make ONNX models smaller and faster, and prove that they still work."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qwright import kernels
    from qwright.pipeline import (
        Result,
        cast_io,
        check,
        compare,
        infer_shapes,
        optimize,
        quantize,
        run,
    )
    from qwright.report import InputError, QwrightError, Report, VerificationError

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "QwrightError",
    "Report",
    "Result",
    "VerificationError",
    "cast_io",
    "check",
    "compare",
    "infer_shapes",
    "kernels",
    "optimize",
    "quantize",
    "run",
]

# ONNX Runtime reads this when it is first imported, by qwright or by the program around it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    """Import on first use, so that `qwright --help` and the kernels never wait for onnx."""
    if name not in __all__:
        raise AttributeError(f"module 'qwright' has no attribute {name!r}")
    if name == "kernels":
        return importlib.import_module("qwright.kernels")
    report = importlib.import_module("qwright.report")
    home = report if hasattr(report, name) else importlib.import_module("qwright.pipeline")
    return getattr(home, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
