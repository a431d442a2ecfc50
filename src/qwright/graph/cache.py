"""Files and a record under a key, in a folder that any number of runs may share.

There are no locks. An entry appears by one rename, and a reader checks its own copy of the
files against their digests, so a damaged or half-removed entry is only a miss.
"""

import contextlib
import functools
import json
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs

import qwright
from qwright.graph.digests import Digests, digest_of, digest_of_bytes, digest_of_file
from qwright.report import InputError, byte_size

DEFAULT_LIMIT_GB = 10
_MANIFEST = "manifest"  # a line with the digest of the key and the rest, which is JSON
_KEY = re.compile(r"[0-9a-f]{32}")
_UNFINISHED = ".unfinished-"
_ABANDONED_AFTER = 24 * 3600  # seconds
_LIBRARIES = (
    "jinja2",
    "numpy",
    "onnx",
    "onnx-ir",
    "onnxruntime",
    "pillow",
    "soundfile",
    "soxr",
    "tokenizers",
)


def key_of(*parts: object) -> str:
    return digest_of(_software(), *parts)


@functools.cache
def _software() -> str:
    """qwright's source counts too: a checkout changes without a new version number."""
    source = [digest_of_file(path) for path in sorted(Path(qwright.__file__).parent.rglob("*.py"))]
    versions = [found.version for name in _LIBRARIES for found in metadata.distributions(name=name)]
    return digest_of(qwright.__version__, source, versions)


@dataclass(frozen=True)
class Entry:
    record: Any  # of JSON's types
    files: Sequence[Path] = ()


@dataclass
class Cache:
    folder: Path
    limit: int  # bytes
    warnings: list[str] = field(default_factory=list)  # a run never fails for its cache
    digests: Digests = field(default_factory=Digests)

    @staticmethod
    def of_user() -> "Cache":
        home = os.environ.get("QWRIGHT_CACHE") or platformdirs.user_cache_dir("qwright", False)
        folder = Path(os.path.expanduser(home), "recipes")  # noqa: PTH111 (Path's may raise)
        return Cache(folder, _limit(os.environ.get("QWRIGHT_CACHE_GB") or str(DEFAULT_LIMIT_GB)))

    def fetch(self, key: str, scratch: Path) -> Entry | None:
        """The files are copies in `scratch`, which no other run can evict."""
        if (manifest := self._manifest(key)) is None:
            return None
        (record, digests), home = manifest, self.folder / key
        into = Path(tempfile.mkdtemp(dir=scratch))
        with contextlib.suppress(OSError):
            files = [shutil.copyfile(home / str(n), into / str(n)) for n in range(len(digests))]
            if list(map(self.digests.file, files)) == digests:
                return Entry(record, files)
        shutil.rmtree(into)
        return None

    def memo(self, key: str, compute: Callable[[], Any]) -> Any:
        """For a record without files."""
        if (manifest := self._manifest(key)) is not None:
            return manifest[0]
        self.store(key, Entry(record := compute()))
        return record

    def _manifest(self, key: str) -> tuple[Any, list[str]] | None:
        try:
            stated, _, text = (self.folder / key / _MANIFEST).read_bytes().partition(b"\n")
        except OSError:
            return None
        if stated != _seal(key, text):
            return None
        with contextlib.suppress(OSError):  # a cache that is read-only still serves
            os.utime(self.folder / key)
        record, digests = json.loads(text)
        return record, digests

    def store(self, key: str, entry: Entry) -> None:
        try:
            text = json.dumps([entry.record, list(map(self.digests.file, entry.files))]).encode()
            manifest = _seal(key, text) + b"\n" + text
            size = len(manifest) + sum(file.stat().st_size for file in entry.files)
            if size > self.limit:
                self._warn(f"its limit is {byte_size(self.limit)}. Raise QWRIGHT_CACHE_GB")
                return
            self.folder.mkdir(parents=True, exist_ok=True)
            self._shrink_to(self.limit - size)
            self._publish(key, manifest, entry.files)
            self._shrink_to(self.limit)  # other runs may have added theirs meanwhile
        except OSError as error:
            self._warn(f"{error.strerror or error}. Set QWRIGHT_CACHE to another folder")

    def _publish(self, key: str, manifest: bytes, files: Sequence[Path]) -> None:
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=self.folder) as work:
            new = Path(work, "new")
            new.mkdir()
            (new / _MANIFEST).write_bytes(manifest)
            for number, file in enumerate(files):
                shutil.copyfile(file, new / str(number))
            with contextlib.suppress(FileNotFoundError):  # one that is there was found damaged
                (self.folder / key).rename(Path(work, "old"))
            with contextlib.suppress(OSError):  # another run has just published the same
                new.rename(self.folder / key)

    def _shrink_to(self, limit: int) -> None:
        """Keep the entries that were used last. Whatever else is in the folder is not ours."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                used = path.stat().st_mtime
                if _KEY.fullmatch(path.name):
                    entries.append((used, sum(f.stat().st_size for f in path.iterdir()), path))
                elif path.name.startswith(_UNFINISHED) and time.time() - used > _ABANDONED_AFTER:
                    shutil.rmtree(path, ignore_errors=True)
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            if (total := total + size) > limit:
                shutil.rmtree(path, ignore_errors=True)

    def _warn(self, cause: str) -> None:
        self.warnings = [f"Not all was kept in the cache {self.folder}: {cause}."]


def _seal(key: str, text: bytes) -> bytes:
    return digest_of_bytes(key.encode() + text).encode()


def _limit(gigabytes: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= (size := float(gigabytes) * 1e9) < math.inf:
            return int(size)
    raise InputError(f"QWRIGHT_CACHE_GB is '{gigabytes}'. Set it to a number of gigabytes.")
