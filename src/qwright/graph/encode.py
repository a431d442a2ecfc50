"""The bytes of a model file and its sidecar, produced one weight at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from qwright.graph import wire
from qwright.graph.skeleton import Skeleton, set_location
from qwright.graph.walk import proto_bodies, proto_graphs, proto_tensors
from qwright.graph.weights import BIG, StoredTensor
from qwright.report import InputError

SINGLE_FILE_LIMIT = 2**31 - 2**24  # protobuf's 2 GB, less room for what runtimes add
_PAGE, _CACHE_LINE = 4096, 64
_DATA_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")
_KEPT_WHEN_SMALL = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.STRING)
_SHAPED_BY_FLOATS = {"OneHot", "Range", "Resize", "Upsample"}


@dataclass(frozen=True)
class SidecarLayout:
    """Which tensors leave the model's file, and where to."""

    name: str
    threshold: int = BIG  # bytes
    attributes: bool = True  # or else only initializers
    one_file: bool = True  # or else NAME.0, NAME.1, ... with a tensor each


@dataclass
class Content:
    """A file's bytes, of which the weights are not yet read."""

    pieces: list[bytes | ir.TensorProtocol] = field(default_factory=list)
    size: int = 0

    def add(self, *pieces: bytes | ir.TensorProtocol) -> "Content":
        self.pieces += pieces
        self.size += sum(len(p) if isinstance(p, bytes) else p.nbytes for p in pieces)
        return self

    def write(self, path: Path) -> None:
        with path.open("xb") as file:
            for piece in self.pieces:
                if isinstance(piece, StoredTensor):
                    piece.tofile(file)
                else:
                    file.write(piece if isinstance(piece, bytes) else piece.tobytes())


def encode(
    skeleton: Skeleton, layout: SidecarLayout, *, external: bool
) -> tuple[Content, dict[str, Content]]:
    """The model file, and its sidecars by name if `external` or the model's size calls for any."""
    size = skeleton.proto.ByteSize() + sum(weight.nbytes for weight in skeleton.weights)
    if external or (skeleton.weights and size > SINGLE_FILE_LIMIT):
        return _with_sidecars(skeleton, layout)
    return _single_file(skeleton), {}


def _with_sidecars(skeleton: Skeleton, layout: SidecarLayout) -> tuple[Content, dict[str, Content]]:
    proto = skeleton.copy_of_proto()
    leaving = list(_take_out(skeleton, proto, layout))
    staying = list(skeleton.placeholders(proto))
    if sum(weight.nbytes for _, weight in staying) > SINGLE_FILE_LIMIT:
        raise InputError(
            "The tensors left in the model's own file would pass protobuf's 2 GB. Under"
            " [external-data], lower size-threshold or let attributes out."
        )
    for tensor, weight in staying:
        _inline(tensor, weight)
    sidecars: dict[str, Content] = {}
    for number, (tensor, weight) in enumerate(leaving):
        name = layout.name if layout.one_file else f"{layout.name}.{number}"
        sidecar = sidecars.setdefault(name, Content())
        # A runtime can map an aligned weight instead of copying it.
        sidecar.add(bytes(-sidecar.size % (_PAGE if weight.nbytes >= 1 << 20 else _CACHE_LINE)))
        set_location(tensor, location=name, offset=sidecar.size, length=weight.nbytes)
        sidecar.add(weight)
    return Content().add(proto.SerializeToString()), sidecars


def _take_out(
    skeleton: Skeleton, proto: onnx.ModelProto, layout: SidecarLayout
) -> Iterator[tuple[onnx.TensorProto, ir.TensorProtocol]]:
    """Each tensor that is bound for a sidecar, now emptied, with its data."""
    initializers = [tensor for graph, _ in proto_graphs(proto) for tensor in graph.initializer]
    found = [
        (tensor, skeleton.weight_of(tensor))
        for tensor in (proto_tensors(proto) if layout.attributes else initializers)
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    ]
    if layout.threshold < BIG:
        small = _free_to_leave(initializers, proto)
        found += [(tensor, ir.Tensor(onnx.numpy_helper.to_array(tensor))) for tensor in small]
    for tensor, weight in found:
        if weight.nbytes >= max(layout.threshold, 1):
            set_location(tensor)
            for name in _DATA_FIELDS:
                tensor.ClearField(name)
            yield tensor, weight


def _free_to_leave(
    initializers: list[onnx.TensorProto], proto: onnx.ModelProto
) -> list[onnx.TensorProto]:
    """Of the inline ones. ONNX Runtime refuses a model whose shapes depend on external data."""
    readers = _SHAPED_BY_FLOATS | {function.name for function in proto.functions}
    nodes = (node for body in proto_bodies(proto) for node in body.node)
    shaping = {name for node in nodes if node.op_type in readers for name in node.input}
    return [
        tensor
        for tensor in initializers
        if tensor.data_location != onnx.TensorProto.EXTERNAL
        and tensor.data_type not in _KEPT_WHEN_SMALL
        and tensor.name not in shaping
    ]


def _single_file(skeleton: Skeleton) -> Content:
    """Protobuf reads fields in any order, so the main graph's initializers simply go last."""
    proto, initializers = skeleton.copy_of_proto(), Content()
    for tensor in proto.graph.initializer:
        data = Content()
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            weight = skeleton.weight_of(tensor)
            set_location(tensor)
            data.add(wire.header(wire.RAW_DATA, weight.nbytes), weight)
        fields = tensor.SerializeToString()
        initializers.add(wire.header(wire.INITIALIZER, len(fields) + data.size), fields)
        initializers.add(*data.pieces)
    proto.graph.ClearField("initializer")
    for tensor, weight in skeleton.placeholders(proto):
        _inline(tensor, weight)
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    graph_header = wire.header(wire.GRAPH, len(graph) + initializers.size)
    return Content().add(proto.SerializeToString(), graph_header, graph, *initializers.pieces)


def _inline(tensor: onnx.TensorProto, weight: ir.TensorProtocol) -> None:
    set_location(tensor)
    tensor.raw_data = weight.tobytes()
