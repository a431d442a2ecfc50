"""Changes of interface: one after another, and in the cache."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from qwright.graph.boundary import Boundary, CastBoundary
from qwright.graph.qdq import QuantBoundary
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams


@dataclass(frozen=True)
class Crossing(Boundary):
    """All that the steps did to one input or output."""

    links: tuple[Boundary, ...]  # in the steps' order

    @property
    def dtype(self) -> ir.DataType:
        return self.links[-1].dtype

    def convert(self, array: Array) -> Array:
        links = self.links if self.is_input else reversed(self.links)
        return functools.reduce(lambda values, link: link.convert(values), links, array)


def crossings(boundaries: Iterable[Boundary]) -> list[Crossing]:
    links = defaultdict(list)
    for boundary in boundaries:
        links[boundary.name, boundary.is_input].append(boundary)
    return [Crossing(*edge, tuple(found)) for edge, found in links.items()]


def dump_boundary(edge: Boundary) -> dict[str, Any]:
    fields = {"name": edge.name, "is_input": edge.is_input}
    if isinstance(edge, CastBoundary):
        return {**fields, "cast": [edge.before, edge.after]}
    assert isinstance(edge, QuantBoundary)
    params = edge.params
    tensors = map(numpy_helper.from_array, (params.scale, params.zero_point))
    return {
        **fields,
        "tensors": [tensor.SerializeToString().hex() for tensor in tensors],
        "layout": [params.axis, params.block_size],
        "arithmetic": ir.DataType.from_numpy(edge.arithmetic),
    }


def load_boundary(fields: dict[str, Any]) -> Boundary:
    name, is_input = fields["name"], fields["is_input"]
    if "cast" in fields:
        return CastBoundary(name, is_input, *map(ir.DataType, fields["cast"]))
    tensors = (onnx.TensorProto.FromString(bytes.fromhex(text)) for text in fields["tensors"])
    scale, zero_point = map(numpy_helper.to_array, tensors)
    params = QuantParams(scale, zero_point, *fields["layout"])
    return QuantBoundary(name, is_input, params, ir.DataType(fields["arithmetic"]).numpy())
