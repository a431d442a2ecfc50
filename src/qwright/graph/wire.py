"""Just enough of protobuf's wire format to keep a single file's weights out of memory."""

import mmap

import onnx

from qwright.graph.skeleton import set_location
from qwright.graph.weights import BIG

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
THIS_FILE = "\0"  # the location of a weight inside the model's own file; no path holds a NUL

_ROUTES = {  # the fields of each message that lead to tensors
    "model": {GRAPH: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", INITIALIZER: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {RAW_DATA: "bytes"},
}
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_DEEPEST = 100  # protobuf's own limit, which it reports when it parses the result


def header(field: int, length: int) -> bytes:
    """What precedes `length` bytes of a message or a byte string."""
    encoded = bytearray()
    for number in (field << 3 | _SIZED, length):
        while number > 0x7F:
            encoded.append(number & 0x7F | 0x80)
            number >>= 7
        encoded.append(number)
    return bytes(encoded)


def without_weights(file: mmap.mmap) -> bytes:
    """The model in `file`, with each big tensor's bytes replaced by their place in the file."""
    try:
        return _strip(file, 0, len(file), "model", 0)
    except (IndexError, KeyError) as error:
        raise ValueError("not a protobuf message") from error


def _strip(file: mmap.mmap, position: int, end: int, kind: str, depth: int) -> bytes:
    pieces, kept_from = [], position
    while position < end:
        field_start = position
        tag, position = _varint(file, position)
        if tag & 7 == _VARINT:
            _, position = _varint(file, position)
            continue
        if tag & 7 != _SIZED:
            position += {_FIXED64: 8, _FIXED32: 4}[tag & 7]
            continue
        length, start = _varint(file, position)
        position = start + length
        if position > end:
            raise ValueError("a field runs past the end of its message")
        inner = _ROUTES[kind].get(tag >> 3)
        if inner is None or length < BIG or depth > _DEEPEST:
            continue
        pieces.append(file[kept_from:field_start])
        kept_from = position
        if inner == "bytes":
            place = onnx.TensorProto()
            set_location(place, location=THIS_FILE, offset=start, length=length)
            # Last, so that it overrides a `data_location` that is spelled out after the bytes.
            return b"".join([*pieces, file[position:end], place.SerializeToString()])
        content = _strip(file, start, position, inner, depth + 1)
        pieces += [header(tag >> 3, len(content)), content]
    return b"".join([*pieces, file[kept_from:end]])


def _varint(file: mmap.mmap, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = file[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise ValueError("a number is too long")
