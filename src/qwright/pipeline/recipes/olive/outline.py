"""The nodes and inputs of an ONNX file, read from its bytes without onnx and without its weights.

Olive can name the nodes to convert, and an input's whole shape. A recipe names the nodes to keep,
and dims. Only the model can turn the one into the other.
"""

import functools
import mmap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# Field numbers in onnx.proto, each a path down from the message that its name begins with.
_MODEL_NODES = (7, 1), (25, 7)  # of the graph, and of functions
_MODEL_INPUTS, _MODEL_OUTPUTS, _MODEL_OPSETS = (7, 11), (7, 12), 8
_OPSET_DOMAIN, _OPSET_VERSION = 1, 2
_NODE_OUTPUT, _NODE_NAME, _NODE_OPERATOR = 2, 3, 4
_NODE_BODIES = (5, 6, 1), (5, 11, 1)  # the nodes of an attribute's graph, and of its graphs
_VALUE_NAME, _INPUT_DIMS = 1, (2, 1, 2, 1)
_DIM_SIZE, _DIM_NAME = 1, 2
_NOT_NAMES = ("", "?", "*", "None", "-1")  # as in `shapes.declared`, which imports onnx


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    output: str


@dataclass(frozen=True)
class Outline:
    nodes: list[Node]  # of subgraphs and functions too
    inputs: dict[str, list[int | str]]  # each dim's size, or the name by which `dim` fixes it
    outputs: list[str]
    opset: int  # of the standard operators, or 0


@dataclass(frozen=True)
class _Message:
    file: mmap.mmap
    start: int
    end: int

    @functools.cached_property
    def fields(self) -> dict[int, list[int | slice]]:
        """By field number: each integer, or the place of each string or message."""
        found: dict[int, list[int | slice]] = defaultdict(list)
        position = self.start
        while position < self.end:
            tag, position = self._varint(position)
            if (form := tag & 7) not in (_VARINT, _SIZED):
                position += _FIXED_BYTES[form]
                continue
            number, start = self._varint(position)
            position = start + number if form == _SIZED else start
            if position > self.end:
                raise ValueError("a field runs past the end of its message")
            found[tag >> 3].append(slice(start, position) if form == _SIZED else number)
        return found

    def below(self, first: int, *rest: int) -> Iterator["_Message"]:
        for place in self.fields[first]:
            if isinstance(place, slice):
                inner = _Message(self.file, place.start, place.stop)
                yield from inner.below(*rest) if rest else [inner]

    def text(self, field: int) -> str:
        found = next(self.below(field), None)
        return self.file[found.start : found.end].decode() if found else ""

    def _varint(self, position: int) -> tuple[int, int]:
        if (number := self.file[position]) < 0x80:  # as nearly all are
            return number, position + 1
        number = 0
        for index, byte in enumerate(self.file[position : position + 10]):
            number |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return number, position + index + 1
        raise ValueError("a number does not end")


def outline_of(path: Path) -> Outline | None:
    """None if that is no binary ONNX model."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            model = _Message(data, 0, len(data))
            inputs = {
                value.text(_VALUE_NAME): _dims(value) for value in model.below(*_MODEL_INPUTS)
            }
            outputs = [value.text(_VALUE_NAME) for value in model.below(*_MODEL_OUTPUTS)]
            return Outline(list(_nodes(model, _MODEL_NODES)), inputs, outputs, _opset(model))
    except (OSError, ValueError, LookupError, RecursionError):
        return None


def _nodes(owner: _Message, paths: tuple[tuple[int, ...], ...]) -> Iterator[Node]:
    for path in paths:
        for node in owner.below(*path):
            yield Node(*map(node.text, (_NODE_NAME, _NODE_OPERATOR, _NODE_OUTPUT)))
            yield from _nodes(node, _NODE_BODIES)


def _opset(model: _Message) -> int:
    standard = (x for x in model.below(_MODEL_OPSETS) if x.text(_OPSET_DOMAIN) in ("", "ai.onnx"))
    return next((n for x in standard for n in x.fields[_OPSET_VERSION] if isinstance(n, int)), 0)


def _dims(value: _Message) -> list[int | str]:
    dims: list[int | str] = []
    for axis, dim in enumerate(value.below(*_INPUT_DIMS)):
        size, name = next(iter(dim.fields[_DIM_SIZE]), None), dim.text(_DIM_NAME)
        if isinstance(size, int) and size < 2**63:  # or else it is negative
            dims.append(size)
        else:
            dims.append(f"{value.text(_VALUE_NAME)}_dim{axis}" if name in _NOT_NAMES else name)
    return dims
