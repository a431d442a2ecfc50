"""A model's structure as a small proto, with its weights kept apart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qwright.graph import opaque
from qwright.graph.collector import collector_paused
from qwright.graph.constants import mark_ir3_constants
from qwright.graph.walk import proto_bodies, proto_graphs, proto_tensors
from qwright.graph.weights import BIG, alias, placeholder, swap_tensors

_TYPE_ATTRIBUTES = ("to", "output_dtype", "dtype", "output_datatype")


@dataclass(frozen=True)
class Skeleton:
    """`proto` gives each big tensor as external data, whose location is an index into `weights`.

    It is cheap to keep and to copy, and onnx's own tools take it whatever the model's size.
    """

    proto: onnx.ModelProto
    weights: list[ir.TensorProtocol]

    @staticmethod
    @collector_paused()
    def of(model: ir.Model) -> "Skeleton":
        weights: list[ir.TensorProtocol] = []

        def set_apart(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            external = isinstance(tensor, ir.ExternalTensor)
            if tensor.dtype == ir.DataType.STRING or not (external or tensor.nbytes >= BIG):
                return tensor
            weights.append(tensor)
            return placeholder(tensor, str(len(weights) - 1))

        undo = swap_tensors(model, set_apart)
        try:
            proto = ir.serde.serialize_model(model)
        finally:
            undo()
        _drop_repeated_facts(proto)
        opaque.reveal(proto)
        return Skeleton(proto, weights)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine has none of our files, so the weights that the proto reads go along."""
        proto, weights = self.copy_of_proto(), list[ir.TensorProtocol]()
        for tensor, weight in self.placeholders(proto):
            set_location(tensor, location=len(weights))
            weights.append(ir.Tensor(weight.numpy(), weight.dtype))
        return Skeleton, (proto, weights)

    def copy_of_proto(self) -> onnx.ModelProto:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return proto

    @collector_paused()
    def model(self) -> ir.Model:
        """A new model, which shares nothing that can change with any other."""
        proto = self.copy_of_proto()
        opaque.hide(proto)
        model = ir.serde.deserialize_model(proto)

        def bind(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if isinstance(tensor, ir.ExternalTensor):
                return alias(self.weights[int(str(tensor.location))])
            return tensor

        if self.weights:
            swap_tensors(model, bind)
        mark_ir3_constants(model)
        return model

    def inlined_model(self) -> ir.Model:
        """A new model without local functions."""
        model = self.model()
        return InlinePass()(model).model if model.functions else model

    def stated_types(self) -> set[int]:
        """Those that an input, a constant or a node's attribute brings in."""
        nodes = (node for body in proto_bodies(self.proto) for node in body.node)
        return {
            *(value.type.tensor_type.elem_type for value in self.proto.graph.input),
            *(tensor.data_type for tensor in proto_tensors(self.proto)),
            *(a.i for node in nodes for a in node.attribute if a.name in _TYPE_ATTRIBUTES),
        }

    def placeholders(
        self, proto: onnx.ModelProto
    ) -> Iterator[tuple[onnx.TensorProto, ir.TensorProtocol]]:
        """Each placeholder in a copy of the proto, with the weight that it stands for."""
        for tensor in proto_tensors(proto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                yield tensor, self.weight_of(tensor)

    def weight_of(self, placeholder: onnx.TensorProto) -> ir.TensorProtocol:
        return self.weights[int(placeholder.external_data[0].value)]


def set_location(tensor: onnx.TensorProto, **entries: object) -> None:
    """Make `tensor` external data with these entries or, given none, plain inline data."""
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    for key, value in entries.items():
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key=key, value=str(value))


def _drop_repeated_facts(proto: onnx.ModelProto) -> None:
    """onnx-ir states each initializer's type, and a small tensor's metadata, twice."""
    for graph, _ in proto_graphs(proto):
        names = {tensor.name for tensor in graph.initializer}
        kept = [
            info
            for info in graph.value_info
            if info.name not in names or info.doc_string or info.metadata_props
        ]
        graph.ClearField("value_info")
        graph.value_info.extend(kept)
        for tensor in graph.initializer:
            del tensor.metadata_props[len({entry.key for entry in tensor.metadata_props}) :]
