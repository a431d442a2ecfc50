"""All-or-nothing saving: write a draft near the destination, check it, then rename it there."""

import contextlib
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from qwright.graph.encode import encode
from qwright.graph.load import Source, user_path
from qwright.graph.parse import is_text
from qwright.graph.qdq import Boundary
from qwright.graph.skeleton import Skeleton
from qwright.report import InputError


def output_path(name: str | os.PathLike[str]) -> Path:
    if os.fspath(name).endswith(("/", os.sep)):
        raise _not_a_file(name)
    return user_path(name)


def sidecar_of(path: Path) -> Path:
    return path.with_name(path.name + ".data")


class Draft:
    """A model's files in a scratch folder, under the names that they will have."""

    def __init__(
        self, skeleton: Skeleton, path: Path, *, external: bool, boundaries: Sequence[Boundary] = ()
    ) -> None:
        self.path = path
        self.boundaries = boundaries  # where its interface differs from the original's
        self.skeleton = skeleton
        model, sidecar = encode(skeleton, sidecar_of(path).name, external=external)
        self._files = {path: model} | ({sidecar_of(path): sidecar} if sidecar else {})
        self.size = sum(content.size for content in self._files.values())

    def written(self) -> Path:
        """The draft's model file, which is written the first time that it is asked for."""
        if not self.path.exists():
            for path, content in self._files.items():
                content.write(path)
        return self.path

    def discard(self) -> None:
        for path in self._files:
            path.unlink(missing_ok=True)

    def commit(self, destination: Path) -> None:
        """Whenever this stops, `destination` is the old model or the new one, and loads."""
        with writing(destination):
            renames = [(self.written(), destination)]
            if sidecar_of(self.path) in self._files:
                renames.insert(0, (sidecar_of(self.path), sidecar_of(destination)))
            bridge = []
            if len(renames) == 2 and all(new.exists() for _, new in renames):
                bridge = self._bridge(destination)
            for draft, final in bridge + renames:
                _flush(draft)
                if final.is_file() and not final.is_symlink():
                    shutil.copymode(final, draft)
            destination.parent.mkdir(parents=True, exist_ok=True)
            for draft, final in bridge + renames:
                draft.replace(final)
            if bridge:
                bridge[0][1].unlink()

    def _bridge(self, destination: Path) -> list[tuple[Path, Path]]:
        """Two files cannot be replaced at once. So the new model first moves in with a copy of its
        weights under another name, which frees the old sidecar's name.

        A hard link would be cheaper, but onnx refuses to load a sidecar that has one.
        """
        name = f"{uuid.uuid4().hex}.data"
        weights, model = self.path.with_name(name), self.path.with_name(f"{name}.onnx")
        shutil.copyfile(sidecar_of(self.path), weights)
        encode(self.skeleton, name, external=True)[0].write(model)
        return [(weights, destination.with_name(name)), (model, destination)]


def check_destination(destination: Path, source: Source) -> None:
    if is_text(destination):
        raise InputError(
            f"Cannot write {destination}: ONNX's text printer loses data. Name the output *.onnx."
        )
    # Only the model that owns a sidecar may replace it.
    itself = source.file is None or _entry(destination) == _entry(source.file)
    for path in (destination, sidecar_of(destination)):
        with writing(path):
            if path.exists() and not path.is_file():
                raise _not_a_file(path)
        if path.resolve() in source.sidecars and (path == destination or not itself):
            raise InputError(f"{path} holds the input model's weights. Choose another output name.")


@contextlib.contextmanager
def scratch_folder(destination: Path | None) -> Iterator[Path]:
    """A folder on the destination's file system, so that a rename cannot fail for lack of room.

    Making it is also the proof that the destination can be written.
    """
    if destination and not destination.name:
        raise _not_a_file(destination)
    place = destination or Path(tempfile.gettempdir())
    with writing(place):
        near = destination and next(p for p in place.absolute().parents if os.path.lexists(p))
        folder = tempfile.TemporaryDirectory(".draft", ".qwright-", near)
    with folder as name:
        try:
            yield Path(name)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise _cannot_write(place, error) from error
            raise


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write to {path}: {error.strerror or error}."
        " Choose a folder that you can write to and that has room."
    )


def _not_a_file(path: object) -> InputError:
    return InputError(f"{path} is a folder or a device. Name a file, such as model.onnx.")


def _entry(path: Path) -> Path:
    """The folder entry that a rename would replace: a link itself, not what it points to."""
    return path.parent.resolve() / path.name


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
