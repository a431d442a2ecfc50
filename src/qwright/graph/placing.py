"""Where a model's files may go, and moving them there: all of them, or none.

Importing this does not import onnx, so that a cached result is delivered without that wait.
"""

import contextlib
import errno
import filecmp
import functools
import logging
import os
import platform
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from qwright.graph.locking import locked
from qwright.report import InputError

_PREFIX, _SUFFIX = ".qwright-", ".draft"
_PUBLISHING = ".qwright-lock"
_announce_draft = logging.getLogger("qwright.drafts").info  # for the command's supervisor


def output_path(name: str | os.PathLike[str]) -> Path:
    if os.fspath(name).endswith(("/", os.sep)):
        raise _not_a_file(name)
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on a file named ~draft.onnx)


def sidecar_of(path: Path) -> Path:
    """A model holds this name as UTF-8, which a file's own name need not be."""
    name = path.name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return path.with_name(name.replace("\\x", "%") + ".data")


def check_replaceable(
    destination: Path, sidecars: Sequence[str], original: Path | None, weights: Collection[Path]
) -> None:
    """The files may be written, and none is the `original` model's, unless they replace it."""
    itself = original is None or _entry(destination) == _entry(original)
    beside = [destination.with_name(name) for name in sidecars]
    for path in (destination, *beside):
        with writing(path):
            if path.exists() and not path.is_file():
                raise _not_a_file(path)
        if path.resolve() in weights and (path == destination or not itself):
            raise InputError(f"{path} holds the input model's weights. Choose another output name.")
    for path in beside:
        if path == destination or (original and path.resolve() == original.resolve()):
            raise InputError(f"The weights would overwrite the model {path}. Choose another name.")


def place(model: Path, sidecars: Sequence[Path], destination: Path) -> None:
    """Whenever this stops, `destination` is the old model or the new one, and loads.

    Writers to one folder take turns, so that none's model is left with another's sidecar.
    """
    with writing(destination):
        for draft in (model, *sidecars):
            flush(draft)
        with publishing_in(destination.parent):
            _rename(model, sidecars, destination)


def publishing_in(folder: Path) -> contextlib.AbstractContextManager[object]:
    folder.mkdir(parents=True, exist_ok=True)
    return locked(folder / _PUBLISHING)


def _rename(model: Path, sidecars: Sequence[Path], destination: Path) -> None:
    renames = [(draft, destination.with_name(draft.name)) for draft in sidecars]
    bridge = []
    if destination.exists() and any(final.exists() for _, final in renames):
        is_one_change = len(sidecars) == 1 and filecmp.cmp(model, destination, shallow=False)
        bridge = [] if is_one_change else _bridge(model, sidecars, destination)
    renames = [*bridge, *renames, (model, destination)]
    for draft, _ in bridge:
        flush(draft)
    for draft, final in renames:
        if final.is_file() and not final.is_symlink():
            shutil.copymode(final, draft)
    for draft, final in renames:
        draft.replace(final)
    for _, copy in bridge[:-1]:
        copy.unlink()


def _bridge(model: Path, sidecars: Sequence[Path], destination: Path) -> list[tuple[Path, Path]]:
    """Two files cannot be replaced at once. So the new model first moves in with a copy of its
    weights under another name, which frees the old sidecar's name.

    A hard link would be cheaper, but onnx refuses to load a sidecar that has one.
    """
    names = {sidecar.name: f"{uuid.uuid4().hex}.data" for sidecar in sidecars}
    copies = [shutil.copyfile(path, path.with_name(names[path.name])) for path in sidecars]
    stand_in = model.with_name(f"{uuid.uuid4().hex}.onnx")
    stand_in.write_bytes(_relocated(model, names))
    return [*((copy, destination.with_name(copy.name)) for copy in copies), (stand_in, destination)]


def rename_sidecar(model: Path, name: str) -> None:
    """Give a draft's sidecar, if it has one, another name than the usual."""
    if (usual := sidecar_of(model)).exists() and usual.name != name:
        model.write_bytes(_relocated(model, {usual.name: name}))
        usual.replace(model.with_name(name))


def _relocated(model: Path, names: Mapping[str, str]) -> bytes:
    import onnx

    from qwright.graph.walk import proto_tensors

    proto = onnx.ModelProto.FromString(model.read_bytes())
    for entry in (entry for tensor in proto_tensors(proto) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = names[entry.value]
    return proto.SerializeToString()


@contextlib.contextmanager
def scratch_folder(destination: Path | None) -> Iterator[Path]:
    """A folder on the destination's file system, so that a rename cannot fail for lack of room.

    Making it is also the proof that the destination can be written.
    """
    if destination and not destination.name:
        raise _not_a_file(destination)
    where = destination or Path(tempfile.gettempdir())
    with writing(where):
        near = destination and next(p for p in where.absolute().parents if os.path.lexists(p))
        folder = tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, near)
    with folder as name, locked(_owner(Path(name))):
        _announce_draft("%s", name)
        ready = _owner(Path(name)).with_suffix(".ready")
        try:
            ready.touch()
            _remove_abandoned(Path(name).parent)
            yield Path(name)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise _cannot_write(where, error) from error
            raise
        finally:
            ready.unlink(missing_ok=True)  # or another run could start to remove it too


def _owner(draft: Path) -> Path:
    """The lock that a draft's run holds. Another machine may not see it, so it names this one."""
    return draft / f"{platform.node()}.lock"


def _remove_abandoned(folder: Path) -> None:
    """Remove the drafts of runs that were killed."""
    for draft in folder.glob(f"{_PREFIX}*{_SUFFIX}"):
        is_ready = functools.partial(os.path.exists, _owner(draft).with_suffix(".ready"))
        if is_ready():
            with locked(_owner(draft), wait=False) as is_abandoned:
                if is_abandoned and is_ready():
                    shutil.rmtree(draft, ignore_errors=True)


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


def flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
