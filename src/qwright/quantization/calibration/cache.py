"""Arrays that were costly to compute: on disk for this run, and in the cache for later ones."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from qwright.graph.cache import Cache, Entry, key_of
from qwright.graph.digests import digest_of, digest_of_bytes
from qwright.graph.skeleton import Skeleton
from qwright.graph.weights import BIG, StoredTensor, WeightFile, chunks
from qwright.kernels.formats import Array
from qwright.runtime.session import Feed

VERSION = 1  # of the entries. Those of another version are never read, and age out.

Tensors: TypeAlias = dict[str, list[ir.TensorProtocol]]


def fingerprint(*things: object) -> str:
    """Return a short name for arrays and plain data."""
    return digest_of([_content(thing) for thing in things])


def _content(thing: object) -> object:
    if isinstance(thing, np.ndarray) and thing.dtype != object:
        return str(thing.dtype), thing.shape, digest_of_bytes(thing.tobytes())
    if isinstance(thing, np.ndarray):
        return digest_of_bytes(pickle.dumps(thing.tolist()))
    if isinstance(thing, dict):
        return [(repr(key), _content(value)) for key, value in thing.items()]
    return list(map(_content, thing)) if isinstance(thing, list | tuple) else thing


class ArrayFile:
    """Takes each array to disk as it comes."""

    def __init__(self, scratch: Path) -> None:
        self.path = Path(tempfile.mkdtemp(dir=scratch), "arrays")
        self.path.touch()
        self.index: list[tuple[str, int, tuple[int, ...], int]] = []

    def append(self, name: str, array: Array) -> None:
        with self.path.open("ab") as file:
            self.index.append((name, ir.DataType.from_numpy(array.dtype), array.shape, file.tell()))
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class StatisticsCache:
    """Until `of` names a model and its samples, it keeps arrays for this run only."""

    scratch: Path
    shared: Cache | None = None
    outlives_scratch: bool = False  # the result stays in memory, so its weights must too
    subject: str | None = None

    def of(self, model: ir.Model, feeds: Sequence[Feed]) -> "StatisticsCache":
        if self.shared is None:
            return self
        skeleton = Skeleton.of(model)
        weights = [digest_of_bytes(c.tobytes()) for w in skeleton.weights for c in chunks(w)]
        graph = digest_of_bytes(skeleton.proto.SerializeToString())
        return replace(self, subject=digest_of(graph, weights, list(map(fingerprint, feeds))))

    def tensors(
        self,
        key: object,
        compute: Callable[[], Iterable[tuple[str, Array]]],
        *,
        lasting: bool = False,
    ) -> Tensors:
        """Return the arrays under each name, computed unless the cache has them.

        Those that are `lasting` may become a part of the result.
        """
        if (found := self.fetch(key)) is None:
            file = ArrayFile(self.scratch)
            for name, array in compute():
                file.append(name, array)
            found = self.keep(key, file)
        if lasting and self.outlives_scratch:
            return {name: [ir.Tensor(t.numpy()) for t in own] for name, own in found.items()}
        return found

    def fetch(self, key: object) -> Tensors | None:
        if self.shared is None or self.subject is None:
            return None
        entry = self.shared.fetch(self._key(key), self.scratch)
        return None if entry is None else _opened(entry)

    def keep(self, key: object, file: ArrayFile) -> Tensors:
        entry = Entry(file.index, [file.path])
        if self.shared is not None and self.subject is not None:
            self.shared.store(self._key(key), entry)
        return _opened(entry)

    def _key(self, key: object) -> str:
        return key_of("statistics", VERSION, self.subject, key)


def _opened(entry: Entry) -> Tensors:
    file, found = WeightFile.at(entry.files[0]), defaultdict[str, list[ir.TensorProtocol]](list)
    for name, dtype, shape, offset in entry.record:
        like = ir.ExternalTensor("", 0, 0, ir.DataType(dtype), shape=ir.Shape(shape), name="")
        tensor = StoredTensor(file, offset, like)
        found[name].append(tensor if tensor.nbytes >= BIG else ir.Tensor(tensor.numpy()))
    return dict(found)
