"""Feeds kept in a temporary file, so that memory does not grow with their number."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import overload

from qwright.report import InputError, brief
from qwright.runtime.session import Feed


class Spool(Sequence[Feed]):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        # Unbuffered, so that a full disk shows at the write and not at the close.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (lives as long as self)
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._starts: list[int] = []
        for feed in feeds:
            self._starts.append(self._file.tell())
            try:
                with open(self._file.fileno(), "wb", closefd=False) as stream:
                    pickle.dump(feed, stream, protocol=5)
            except OSError as error:
                raise InputError(
                    f"Cannot keep the samples in {tempfile.gettempdir()}: {brief(error)}."
                    " Give fewer, or set TMPDIR to a folder with more room."
                ) from error

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> Feed: ...
    @overload
    def __getitem__(self, index: slice) -> list[Feed]: ...
    def __getitem__(self, index: int | slice) -> Feed | list[Feed]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        with self._lock, open(self._file.fileno(), "rb", closefd=False) as stream:
            stream.seek(self._starts[index])
            feed: Feed = pickle.load(stream)  # safe: the file has no name, and only we wrote it
        return feed
