"""Warnings about a result that is too large for where it is meant to run."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from qwright.graph.walk import all_graphs, values_of
from qwright.report import counted
from qwright.shapes import Shapes
from qwright.targets import Target

_MIB = 1 << 20


def size_warnings(model: ir.Model, nbytes: int, target: Target) -> Iterator[str]:
    """`nbytes` is the size on disk, with any sidecar."""
    if target.largest_file is not None and nbytes > target.largest_file:
        yield (
            f"The result takes {_mebibytes(nbytes)}, and a browser may refuse a file over"
            f" {_mebibytes(target.largest_file)}. Try quantize --to int4,fp16."
        )
    if (limit := target.largest_buffer) is None:
        return
    if over := {name: size for name, size in _tensor_sizes(model) if size > limit}:
        name = max(over, key=over.__getitem__)
        yield (
            f"A GPU may refuse a buffer over {_mebibytes(limit)}, and the result has"
            f" {counted(len(over), 'such tensor')}: '{name}' takes {_mebibytes(over[name])}."
            " Try fewer bits with quantize --to, or smaller inputs."
        )


def _tensor_sizes(model: ir.Model) -> Iterator[tuple[str, int]]:
    """Computed tensors count too, since a weight may be widened as it loads."""
    shapes = Shapes(model)
    for value in (value for graph in all_graphs(model) for value in values_of(graph)):
        fact = shapes[value]
        shape = fact.static_shape()
        if shape is not None and fact.dtype not in (None, ir.DataType.STRING):
            assert fact.dtype is not None
            yield str(value.name), math.prod(shape) * fact.dtype.bitwidth // 8


def _mebibytes(nbytes: int) -> str:
    return f"{nbytes / _MIB:,.0f} MiB"
