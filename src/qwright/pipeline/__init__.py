"""The public verbs."""

from qwright.pipeline.comparing import compare
from qwright.pipeline.inferring import infer_shapes
from qwright.pipeline.optimizing import optimize
from qwright.pipeline.quantizing import quantize
from qwright.pipeline.result import Result

__all__ = ["Result", "compare", "infer_shapes", "optimize", "quantize"]
