"""Warnings about a result that asks too much of where it is meant to run."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from qwright.graph.operators import MICROSOFT, operator
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_graphs, values_of
from qwright.report import counted, listed
from qwright.shapes import Shapes
from qwright.targets import Target, jsep
from qwright.targets.webgpu import BrowserTarget
from qwright.verification.checking.folding import Folded

_MIB = 1 << 20
_SKIP_NORMS = {f"{MICROSOFT}.Skip{kind}LayerNormalization" for kind in ("", "Simplified")}


def size_warnings(model: ir.Model, nbytes: int, target: Target) -> Iterator[str]:
    """`nbytes` is the size on disk, with any sidecar."""
    if isinstance(target, BrowserTarget):
        yield from _import_warning(model)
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


def _import_warning(model: ir.Model) -> Iterator[str]:
    """Say which import of onnxruntime-web the model needs, unless the plain one does as well."""
    folded = Folded(Skeleton.of(model).inlined_model() if model.functions else model)
    nodes, shapes, opset = folded.nodes, folded.shapes, model.opset_imports.get("", 0)
    faults = {f"{n.op_type} with {fault}" for n in nodes for fault in jsep.faults(n, shapes)}
    if set(map(operator, nodes)) >= _SKIP_NORMS:  # JSEP caches one shader for the two
        faults.add("both kinds of SkipLayerNormalization in one model")
    slow = {node.op_type for node in nodes if jsep.leaves_to_the_cpu(node, opset, shapes)}
    advice = "For WebGPU in a browser, import 'onnxruntime-web/webgpu'. Plain 'onnxruntime-web'"
    if faults:
        yield f"{advice} fails or miscomputes on {listed(sorted(faults), 3)}."
    elif slow:
        yield f"{advice} leaves {listed(sorted(slow), 4)} to the CPU."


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
