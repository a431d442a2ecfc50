"""Weights that stay on disk until they are read."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir

from qwright.graph.walk import all_graphs
from qwright.kernels.formats import Array
from qwright.report import InputError

BIG = 1024  # bytes. Smaller tensors are shapes and scales, which every tool wants inside the graph.
_COPY_CHUNK = 1 << 22


@dataclass(frozen=True)
class WeightFile:
    """A file as it was when its model was loaded. It is open only while it is being read."""

    path: Path
    size: int
    modified: int

    @staticmethod
    def at(path: Path) -> "WeightFile":
        status = path.stat()
        return WeightFile(path.resolve(), status.st_size, status.st_mtime_ns)

    def read(self, offset: int, length: int) -> Array:
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if (status.st_size, status.st_mtime_ns) == (self.size, self.modified):
                    return np.fromfile(file, np.uint8, length, offset=offset)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(
                f"Cannot read {self.path}: {error.strerror}. Check the file."
            ) from error
        raise InputError(
            f"{self.path} holds this model's weights, but has changed or gone since the model was"
            " loaded. Load the model again."
        )

    def require_unchanged(self) -> None:
        self.read(0, 0)


class StoredTensor(ir.LazyTensor):
    """A tensor in a `WeightFile`. Each read makes a new array, so nothing needs releasing."""

    def __init__(self, file: WeightFile, offset: int, like: ir.TensorProtocol) -> None:
        super().__init__(self._unpacked, like.dtype, _shape_of(like), **_labels(like))
        self.file = file
        self.offset = offset

    def _unpacked(self) -> ir.TensorProtocol:
        shape = self.shape.numpy()
        if self.dtype.bitwidth < 8:
            packed = onnx.TensorProto(data_type=self.dtype, dims=shape, raw_data=self.tobytes())
            return ir.serde.TensorProtoTensor(packed)
        raw = self.file.read(self.offset, self.nbytes)
        return ir.Tensor(raw.view(self.dtype.numpy()).reshape(shape), self.dtype)

    def tobytes(self) -> bytes:
        return self.file.read(self.offset, self.nbytes).tobytes()

    def tofile(self, file: IO[bytes]) -> None:
        for chunk in chunks(self):
            file.write(chunk.view(np.uint8).data)


def alias(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same data under a name of its own: onnx-ir renames a tensor with its value."""
    if isinstance(tensor, StoredTensor):
        return StoredTensor(tensor.file, tensor.offset, tensor)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, _shape_of(tensor), **_labels(tensor))


def deferred(
    compute: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]
) -> ir.TensorProtocol:
    """A tensor that is computed whenever it is read, so that a changed weight takes no memory."""
    tensor = ir.LazyTensor(lambda: ir.Tensor(compute(), dtype), dtype, ir.Shape(shape))
    return tensor if tensor.nbytes >= BIG else ir.Tensor(compute(), dtype)


def read_rows(tensor: ir.TensorProtocol, start: int, stop: int) -> Array:
    """A slice of axis 0, for a type of whole bytes."""
    if not isinstance(tensor, StoredTensor):
        return tensor.numpy()[start:stop]
    length, *rest = tensor.shape.numpy()
    row, count = tensor.nbytes // length, min(stop, length) - start
    raw = tensor.file.read(tensor.offset + start * row, count * row)
    return raw.view(tensor.dtype.numpy()).reshape(count, *rest)


def chunks(tensor: ir.TensorProtocol) -> Iterator[Array]:
    """All its elements, a few megabytes at a time."""
    if not isinstance(tensor, StoredTensor):
        yield tensor.numpy().ravel()
        return
    for done in range(0, tensor.nbytes, _COPY_CHUNK):
        raw = tensor.file.read(tensor.offset + done, min(_COPY_CHUNK, tensor.nbytes - done))
        yield raw.view(tensor.dtype.numpy())


def sample(tensor: ir.TensorProtocol) -> bytes:
    """The first bytes, which tell most tensors apart without reading them whole."""
    if isinstance(tensor, StoredTensor):
        return tensor.file.read(tensor.offset, min(BIG, tensor.nbytes)).tobytes()
    return tensor.tobytes()[:BIG]


def digest(tensor: ir.TensorProtocol) -> bytes:
    return hashlib.sha256(tensor.tobytes()).digest()


def placeholder(tensor: ir.TensorProtocol, location: str) -> ir.TensorProtocol:
    shape = _shape_of(tensor)
    return ir.ExternalTensor(location, None, None, tensor.dtype, shape=shape, **_labels(tensor))


def _shape_of(tensor: ir.TensorProtocol) -> ir.Shape:
    shape = tensor.shape
    return (
        shape if type(shape) is ir.Shape and shape.frozen else ir.Shape(shape.numpy(), frozen=True)
    )


def _labels(tensor: ir.TensorProtocol) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "doc_string": tensor.doc_string,
        "metadata_props": dict(tensor.metadata_props),
    }


def swap_tensors(
    model: ir.Model, swap: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> Callable[[], None]:
    """Pass every initializer and tensor attribute through `swap`. Returns what undoes that."""
    initializers: list[tuple[ir.Value, ir.TensorProtocol]] = []
    attributes: list[tuple[ir.Node, ir.Attr]] = []
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None:
                initializers.append((value, tensor))
                value.const_value = swap(tensor)
        for node in graph:
            for old in tuple(node.attributes.data.values()):
                if old.type is ir.AttributeType.TENSOR and old.value is not None:
                    new: Any = swap(old.value)
                elif old.type is ir.AttributeType.TENSORS and old.value is not None:
                    new = [swap(tensor) for tensor in old.value]
                else:
                    continue
                if new is not old.value:
                    attributes.append((node, old))
                    node.attributes.add(ir.Attr(old.name, old.type, new, doc_string=old.doc_string))

    def undo() -> None:
        for value, tensor in initializers:
            value.const_value = tensor
        for node, attribute in attributes:
            node.attributes.add(attribute)

    return undo
