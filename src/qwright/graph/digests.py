"""Short names for content. XXH3 keeps up with the disk, so files are always read, never trusted."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import xxhash


def digest_of(*parts: object) -> str:
    """Of anything that JSON can hold; other objects count as their `repr`."""
    return digest_of_bytes(json.dumps(parts, sort_keys=True, default=repr).encode())


def digest_of_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class Digests:
    """Reads each file once in a run, unless it changes meanwhile."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, int, int, int], str] = {}

    def file(self, path: Path) -> str | None:
        """None if it cannot be read, which is for whoever needs the file to report."""
        try:
            status = path.stat()
            state = (path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if state not in self._known and path.is_file():
                self._known[state] = digest_of_file(path)
        except OSError:
            return None
        return self._known.get(state)

    def tree(self, path: Path) -> str:
        """Of a file or a folder. Names count, since they give the samples' kind and order."""
        return digest_of(
            {str(file.relative_to(path.parent)): self.file(file) for file in _walk(path)}
        )


def _walk(path: Path) -> Iterator[Path]:
    """Like the reader of data, it follows links and leaves hidden files out."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        yield path
    seen = set()
    for folder, folders, files in os.walk(path, followlinks=True):
        seen.add(Path(folder).resolve())
        folders[:] = sorted(
            f for f in folders if f[0] != "." and Path(folder, f).resolve() not in seen
        )
        yield from (Path(folder, name) for name in files if name[0] != ".")
