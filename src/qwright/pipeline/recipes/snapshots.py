"""A step's model as files for the cache: its graph, and only those weights that the step made.

Every other weight is a place in a file of the step's input, so a step that edits only the graph
costs the cache next to nothing, and reads no weight.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from qwright.graph.digests import Digests, digest_of, digest_of_bytes
from qwright.graph.encode import Content
from qwright.graph.skeleton import Skeleton, set_location
from qwright.graph.walk import proto_tensors
from qwright.graph.weights import StoredTensor, WeightFile

Place: TypeAlias = tuple[int, int]  # the number of a file, and an offset in it


def digest_of_model(skeleton: Skeleton, digests: Digests) -> str:
    """For a model as loaded or thawed, whose weights are all in files."""
    contents = {file: digests.file(file.path) for file in _files_of(skeleton)}
    for file in contents:
        file.require_unchanged()
    numbers = {file: number for number, file in enumerate(contents)}
    places = [(numbers[w.file], w.offset) for w in skeleton.weights if isinstance(w, StoredTensor)]
    graph = digest_of_bytes(skeleton.proto.SerializeToString())
    return digest_of(graph, list(contents.values()), places)


def freeze(model: Skeleton, before: Skeleton, scratch: Path) -> tuple[list[Place], list[Path]]:
    """Where each weight lies, and the files that `thaw` needs beside those of `before`."""
    folder, inherited = Path(tempfile.mkdtemp(dir=scratch)), _files_of(before)
    stored = list(dict.fromkeys([*inherited, *_files_of(model)]))
    numbers = {file: number for number, file in enumerate(stored)}
    places, computed = [], Content()
    for _, weight in model.placeholders(model.proto):
        if isinstance(weight, StoredTensor):
            places.append((numbers[weight.file], weight.offset))
        else:
            places.append((len(stored), computed.size))
            computed.add(weight)
    (folder / "graph").write_bytes(model.proto.SerializeToString())
    computed.write(folder / "weights")
    made = [file.path for file in stored[len(inherited) :]]
    return places, [folder / "graph", *made, folder / "weights"]


def thaw(places: Sequence[Place], files: Sequence[Path], before: Skeleton) -> Skeleton:
    graph, *made = files
    proto = onnx.ModelProto.FromString(graph.read_bytes())
    stored = [*_files_of(before), *map(WeightFile.at, made)]
    external = [t for t in proto_tensors(proto) if t.data_location == onnx.TensorProto.EXTERNAL]
    weights: list[ir.TensorProtocol] = []
    for tensor, (number, offset) in zip(external, places, strict=True):
        set_location(tensor, location=len(weights))
        weights.append(StoredTensor(stored[number], offset, ir.serde.TensorProtoTensor(tensor)))
    return Skeleton(proto, weights)


def _files_of(skeleton: Skeleton) -> list[WeightFile]:
    return list(dict.fromkeys(w.file for w in skeleton.weights if isinstance(w, StoredTensor)))
