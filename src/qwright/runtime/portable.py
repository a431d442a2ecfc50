"""A model that loads when it is first run, here or on the machine that it is pickled to."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeAlias

from onnx import helper

from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.runtime.taps import Taps

Taken: TypeAlias = dict[str, list[Array]]  # each value that each tensor took, if it had elements


class Portable:
    """An input without a type gets that of the first feed. Threads may share one."""

    def __init__(
        self, skeleton: Skeleton, scratch: Path | None, taps: Collection[str] = ()
    ) -> None:
        self._skeleton, self._scratch, self._taps = skeleton, scratch, taps
        self._inputs = [value.name for value in skeleton.proto.graph.input]
        self._lock = threading.Lock()
        self._loaded: tuple[Taps, Callable[[], object]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Portable, (self._skeleton, None, self._taps)

    def run(self, feed: Feed) -> tuple[Feed, Taken]:
        """The outputs and the taps. The feed may hold more than the model reads."""
        with self._lock:
            session, _ = self._loaded = self._loaded or self._load(feed)
        return session.run({name: feed[name] for name in self._inputs if name in feed})

    def close(self) -> None:
        if self._loaded is not None:
            remove_files, self._loaded = self._loaded[1], None
            remove_files()

    def _load(self, feed: Feed) -> tuple[Taps, Callable[[], object]]:
        proto = self._skeleton.copy_of_proto()
        for value in proto.graph.input:
            if not value.HasField("type"):
                dtype = helper.np_dtype_to_tensor_dtype(feed[value.name].dtype)
                value.type.CopyFrom(helper.make_tensor_type_proto(dtype, None))
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        remove_files = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Taps(Skeleton(proto, self._skeleton.weights), self._taps, folder), remove_files
