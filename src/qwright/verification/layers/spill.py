"""Tensors that wait on disk until they are needed."""

import os
import pickle
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any


class Spill(Mapping[Any, Any]):
    def __init__(self, scratch: Path) -> None:
        handle, name = tempfile.mkstemp(dir=scratch)
        os.close(handle)
        self._path, self._offsets = Path(name), dict[Hashable, int]()
        self.nbytes = 0

    def __setitem__(self, key: Hashable, value: object) -> None:
        with self._path.open("ab") as file:
            self._offsets[key] = self.nbytes
            pickle.dump(value, file, protocol=5)  # which writes arrays without a copy
            self.nbytes = file.tell()

    def __getitem__(self, key: Hashable) -> Any:
        offset = self._offsets[key]
        with self._path.open("rb") as file:
            file.seek(offset)
            return pickle.load(file)

    def __contains__(self, key: object) -> bool:
        return key in self._offsets

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def discard(self) -> None:
        self._path.unlink()
