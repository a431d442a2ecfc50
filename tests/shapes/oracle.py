"""Hold inferred shapes against the tensors of real runs."""

import numpy as np
import onnx

import qwright
from qwright.shapes.dim_text import read_expression
from tests import support


def shapes_of(model, **options):
    """Each tensor's inferred type and shape as text, such as `float32[batch, 2*n]`."""
    model = support.parse(model, **options) if isinstance(model, str) else model
    found = qwright.infer_shapes(model).report.shapes
    return {
        t.name: t.type + ("[...]" if t.shape is None else f"[{', '.join(map(str, t.shape))}]")
        for t in found.tensors
    }


def input_sizes(model, feed):
    return {
        dim.dim_param: size
        for value in model.graph.input
        if isinstance(feed.get(value.name), np.ndarray)
        for dim, size in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=False)
        if dim.dim_param
    }


def contradiction(info, array, sizes):
    """How a real tensor differs from what was inferred. A new symbol takes its size on sight."""
    dtype = "string" if array.dtype.kind in "OUS" else array.dtype.name
    if info.type not in ("?", dtype):
        return f"{info} is {dtype}"
    if info.shape is None:
        return None
    if len(info.shape) != array.ndim:
        return f"{info} has the shape {array.shape}"
    for dim, size in zip(info.shape, array.shape, strict=True):
        wanted = read_expression(dim, sizes) if isinstance(dim, str) else dim
        if wanted is None and dim is not None:
            wanted = sizes.setdefault(dim, size)
        if wanted not in (None, size):
            return f"{info} has the shape {array.shape} where {sizes}"
    return None


def with_all_outputs(model):
    tapped = onnx.ModelProto()
    tapped.CopyFrom(model)
    del tapped.graph.output[:], tapped.graph.value_info[:]
    names = [name for node in model.graph.node for name in node.output if name]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return tapped


def assert_holds(model, feeds, *, resolved=True):
    """Every tensor of the main graph is as inferred, on each feed."""
    tapped = with_all_outputs(model)
    found = qwright.infer_shapes(tapped).report.shapes
    assert not resolved or found.resolved == len(found.tensors), found
    for feed in feeds:
        sizes, tensors = input_sizes(model, feed), support.run(tapped, feed)
        for info in found.outputs:
            if isinstance(tensors[info.name], np.ndarray):
                info.type = info.type.removeprefix("optional of ")
                assert contradiction(info, tensors[info.name], sizes) is None
    return found
