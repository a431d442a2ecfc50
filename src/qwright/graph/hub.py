"""Models named hf://OWNER/REPO[@REVISION]/FILE, and the cache that they are fetched into."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from qwright.report import InputError, brief, progress

PREFIX = "hf://"
_SHARED_STORE = "blobs/.huggingface-shared-blobs"  # marks a cache whose repositories share files


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    file: str
    kind: str = "model"  # or "dataset" or "space"

    @staticmethod
    def meant_by(name: str, default: str) -> "HubFile | None":
        """Read a tokenizer's name, which may lack `hf://` and even an owner. None for a path."""
        if match := re.fullmatch(r"(\w[\w.-]*)(?:@([^/]+))?/?", name.removeprefix(PREFIX)):
            return None if name.endswith(".json") else HubFile(match[1], match[2], default)
        is_bare = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?/?(?<!\.json)", name)
        is_named = is_bare or name.startswith(PREFIX)
        return HubFile.named(PREFIX + name.removeprefix(PREFIX), default) if is_named else None

    @staticmethod
    def named(name: str, default: str = "") -> "HubFile":
        """`default` is the file that is meant if the name ends at the repository."""
        from huggingface_hub import parse_hf_uri

        way_out = "Write it as hf://OWNER/REPO/PATH/model.onnx."
        try:
            uri = parse_hf_uri(name)
        except ValueError as error:
            raise InputError(f"{brief(error, 200)}. {way_out}") from error
        if uri.type == "bucket" or not (file := uri.path_in_repo or default):
            raise InputError(f"{name} names no file of a repository. {way_out}")
        return HubFile(uri.id, uri.revision, file, uri.type)

    def sibling(self, location: str) -> "HubFile":
        file = posixpath.normpath(posixpath.join(posixpath.dirname(self.file), location))
        return replace(self, file=file)

    def download(self) -> Path:
        """The file's path in the Hugging Face cache."""
        import huggingface_hub

        progress(f"Fetching {self.file}")
        with _fetching(f"{self.file} from {self.repository}"):
            return Path(
                huggingface_hub.hf_hub_download(
                    self.repository, self.file, revision=self.revision, repo_type=self.kind
                )
            )


def in_one_cache(model: Path, sidecar: Path) -> bool:
    """Return whether both are links to blobs of one cache with Xet storage.

    There a file ends in its repository's `blobs/`, or in any folder of the cache's own `blobs/`.
    """
    real = model.resolve(), sidecar.resolve()
    return any(
        (cache / _SHARED_STORE).is_file()
        and all(x.parents[2:3] == (cache,) and "blobs" in x.parts[-3:-1] for x in real)
        for cache in real[0].parents[2:3]
    )


def names_folder(model: object) -> bool:
    """Return whether a model is given as a folder, here or on the hub."""
    if not isinstance(model, str | os.PathLike):
        return False
    if (name := os.fspath(model)).startswith(PREFIX):
        return name.endswith("/") or "." not in posixpath.basename(HubFile.named(name, "/").file)
    return os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 (Path's may raise)


def download_folder(name: str, unwanted: Sequence[str]) -> Path:
    """Return a repository's folder in the cache, fetched without the `unwanted` patterns."""
    import huggingface_hub

    remote = HubFile.named(name, "/")
    folder = remote.file.strip("/")
    progress(f"Fetching {remote.repository}")
    with _fetching(remote.repository):
        snapshot = huggingface_hub.snapshot_download(
            remote.repository,
            repo_type=remote.kind,
            revision=remote.revision,
            allow_patterns=f"{folder}/*" if folder else None,
            ignore_patterns=list(unwanted),
        )
    return Path(snapshot, folder)


@contextlib.contextmanager
def _fetching(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's and its HTTP client's errors share no other base
        raise InputError(
            f"Cannot fetch {what}: {brief(error, 200)}."
            " Check the name and the connection; a private model needs `hf auth login`."
        ) from error
