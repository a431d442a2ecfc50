"""The bytes of a model file and its sidecar, produced one weight at a time."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from qwright.graph import wire
from qwright.graph.skeleton import Skeleton, set_location
from qwright.graph.weights import BIG, StoredTensor

SINGLE_FILE_LIMIT = 2**31 - 2**24  # protobuf's 2 GB, less room for what runtimes add
_PAGE, _CACHE_LINE = 4096, 64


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


def encode(skeleton: Skeleton, sidecar: str, *, external: bool) -> tuple[Content, Content | None]:
    """The model file, and its sidecar if `external` or the model's size calls for one."""
    size = skeleton.proto.ByteSize() + sum(weight.nbytes for weight in skeleton.weights)
    if skeleton.weights and (external or size > SINGLE_FILE_LIMIT):
        return _with_sidecar(skeleton, sidecar)
    return _single_file(skeleton), None


def _with_sidecar(skeleton: Skeleton, name: str) -> tuple[Content, Content | None]:
    proto, sidecar = skeleton.copy_of_proto(), Content()
    for tensor, weight in skeleton.placeholders(proto):
        if weight.nbytes < BIG:
            _inline(tensor, weight)
            continue
        # A runtime can map an aligned weight instead of copying it.
        sidecar.add(bytes(-sidecar.size % (_PAGE if weight.nbytes >= 1 << 20 else _CACHE_LINE)))
        set_location(tensor, location=name, offset=sidecar.size, length=weight.nbytes)
        sidecar.add(weight)
    return Content().add(proto.SerializeToString()), sidecar if sidecar.size else None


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
