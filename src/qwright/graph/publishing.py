"""Put a finished folder in its place: whole or not at all, and over no file of anyone else's."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from qwright.graph.digests import digest_of_file
from qwright.graph.placing import flush, publishing_in, writing
from qwright.report import InputError, listed

MANIFEST = ".qwright.json"  # the digest of each file that qwright wrote in its folder
_VERSION = 1


def output_folder(name: str | os.PathLike[str]) -> Path:
    folder = Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (Path's may raise)
    with writing(folder):
        if folder.suffix.lower() == ".onnx" or (folder.exists() and not folder.is_dir()):
            raise InputError(f"The result is a folder, and {name} names a file. Name a folder.")
        if folder.is_mount() or Path.cwd().is_relative_to(folder):
            raise InputError(f"{name} cannot be replaced in one step. Name a folder inside it.")
    return folder


def require_replaceable(folder: Path, files: Iterable[str], draft: Path) -> None:
    """Raise if one of these files is there, and is neither qwright's own nor as in the `draft`."""
    own = _own_files(folder)

    def is_in_the_way(file: str) -> bool:
        there, new = folder / file, draft / file
        if any(x.exists() and not x.is_dir() for x in there.parents):
            return True
        is_same = there.is_file() and new.is_file() and digest_of_file(there) == digest_of_file(new)
        return os.path.lexists(there) and file not in own and not is_same

    if foreign := list(filter(is_in_the_way, files)):
        raise InputError(
            f"{folder} holds {listed(foreign, 3)}, which qwright did not write there, or which"
            " changed since. Choose another folder, or remove them."
        )


def publish(draft: Path, folder: Path, *, keeps_earlier: bool = False) -> None:
    """Rename the draft to `folder`. Other people's files there stay.

    So do those of an earlier result that this one does not replace, if it `keeps_earlier`.
    """
    with writing(folder), publishing_in(folder.parent):
        written = list(_files_under(draft))
        require_replaceable(folder, written, draft)
        own = _own_files(folder)
        digests = {file: digest_of_file(draft / file) for file in written}
        for file in written:
            if not (draft / file).is_symlink():
                flush(draft / file)
        kept = {file for file in _files_under(folder) if keeps_earlier or file not in own}
        for file in kept - digests.keys():
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            _link(folder / file, draft / file)
        files = {file: own[file] for file in sorted(kept & own.keys())} | digests
        (draft / MANIFEST).write_text(json.dumps({"version": _VERSION, "files": files}, indent=2))
        _exchange(draft, folder)


def _exchange(draft: Path, folder: Path) -> None:
    """A kill between the two renames leaves the old folder whole, beside its place."""
    if not folder.exists():
        draft.rename(folder)
        return
    shutil.copymode(folder, draft)
    old = folder.with_name(f"{folder.name[:200]}.old-{uuid.uuid4().hex[:8]}")
    try:
        folder.rename(old)
        draft.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(old, ignore_errors=True)


def _link(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        target.mkdir(exist_ok=True)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):  # not every file system has hard links
        shutil.copy2(source, target, follow_symlinks=False)


def _own_files(folder: Path) -> dict[str, str | None]:
    """Return the digests of the files that are still as qwright wrote them."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        stated = dict(json.loads((folder / MANIFEST).read_bytes())["files"])
        found = (file for file in _files_under(folder) if file in stated)
        return {x: stated[x] for x in found if digest_of_file(folder / x) == stated[x]}
    return {}


def _files_under(folder: Path) -> Iterator[str]:
    """With links and empty folders, but not the manifest."""
    for path in sorted(folder.rglob("*")):
        is_leaf = path.is_symlink() or not path.is_dir() or not any(path.iterdir())
        if is_leaf and path != folder / MANIFEST:
            yield path.relative_to(folder).as_posix()
