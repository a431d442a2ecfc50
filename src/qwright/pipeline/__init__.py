"""The public verbs. Each is imported on first use, so that a cached recipe never waits for onnx."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qwright.pipeline.casting import cast_io
    from qwright.pipeline.checking import check
    from qwright.pipeline.comparing import compare
    from qwright.pipeline.inferring import infer_shapes
    from qwright.pipeline.optimizing import optimize
    from qwright.pipeline.quantizing import quantize
    from qwright.pipeline.recipes.running import run
    from qwright.pipeline.result import Result

__all__ = ["Result", "cast_io", "check", "compare", "infer_shapes", "optimize", "quantize", "run"]

_HOMES = {
    "Result": "result",
    "cast_io": "casting",
    "check": "checking",
    "compare": "comparing",
    "infer_shapes": "inferring",
    "optimize": "optimizing",
    "quantize": "quantizing",
    "run": "recipes.running",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
