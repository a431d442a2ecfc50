"""The user's samples, fitted to a model's inputs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import onnx_ir as ir

from qwright.graph.load import user_path
from qwright.report import InputError
from qwright.runtime.readers.arrays import open_arrays
from qwright.runtime.readers.fitting import Fitter, Sample, describe, fixed_size, sizes_of
from qwright.runtime.readers.folders import Kind, data_files, kind_of
from qwright.runtime.readers.images import read_images
from qwright.runtime.readers.options import DataOptions
from qwright.runtime.readers.protos import read_protos
from qwright.runtime.readers.sound import read_sound
from qwright.runtime.readers.spool import Spool
from qwright.runtime.readers.text import read_text
from qwright.runtime.session import Feed
from qwright.runtime.signature import Signature

if TYPE_CHECKING:
    from qwright.runtime.streaming import Stream

__all__ = ["Data", "DataLike", "DataOptions", "describe", "fixed_size", "read_data", "repeatable"]


@runtime_checkable
class DataReader(Protocol):
    """Such as ONNX Runtime's CalibrationDataReader."""

    def get_next(self) -> Mapping[str, Any] | None: ...


DataLike: TypeAlias = (
    str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | DataReader
)


@dataclass(frozen=True)
class Data:
    feeds: Sequence[Feed]  # read from a temporary file on each use
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    name: str = "the data"  # in messages
    numbers: Sequence[int] = ()  # each sample's place among the user's, if these are only some
    stream: "Stream | None" = None  # which makes each feed a whole recording
    is_own_text: bool = False  # the model wrote it

    def take(self, indices: Sequence[int]) -> "Data":
        numbers = [self.numbers[index] if self.numbers else index for index in indices]
        return replace(self, feeds=Spool(self.feeds[index] for index in indices), numbers=numbers)


def read_data(
    data: DataLike,
    model: ir.Model,
    options: DataOptions = DataOptions(),  # noqa: B008
    signature: Signature | None = None,
) -> Data:
    """Reads and checks every sample now, so that a bad one is found before any work."""
    fitter, signature = Fitter(model), signature or Signature.of(model)
    feeds = Spool(fitter.feeds(_samples(data, fitter, signature, options)))
    return Data(feeds, fitter.notes)


def repeatable(data: DataLike | None) -> DataLike | None:
    """Return the data in a form that can be read more than once."""
    if isinstance(data, DataReader):
        return Spool(_drain(data))
    return Spool(data) if isinstance(data, Iterator) else data


def _samples(
    data: DataLike, fitter: Fitter, signature: Signature, options: DataOptions
) -> Iterator[Sample]:
    if isinstance(data, str | os.PathLike):
        return _from_path(user_path(data), fitter, signature, options)
    if isinstance(data, Mapping):
        return fitter.split(data, "the data")
    if isinstance(data, DataReader):
        data = _drain(data)
    if isinstance(data, Iterable):
        return ((f"sample {index}", sample) for index, sample in enumerate(data))
    raise InputError(f"Data is a path, a dict or a list of dicts, not {type(data).__name__}.")


def _drain(reader: DataReader) -> Iterator[Mapping[str, Any]]:
    while sample := reader.get_next():
        yield sample


def _from_path(
    path: Path, fitter: Fitter, signature: Signature, options: DataOptions
) -> Iterator[Sample]:
    way_out = (
        "Give a .txt, .jsonl, .csv or .tsv file, a folder of images, recordings or arrays,"
        " or the file from numpy.savez(path, INPUT_NAME=array, ...)."
    )
    if not path.exists():
        raise InputError(f"The data {path} does not exist. {way_out}")
    kind, files = data_files(path, fitter) if path.is_dir() else (kind_of(path), [path])
    match kind:
        case Kind.ARRAYS:
            return _from_arrays(files, fitter, whole=path.is_dir() and not fitter.has_batch_axis())
        case Kind.PROTOS:
            return read_protos(files, fitter)
        case Kind.IMAGES:
            return read_images(files, fitter, signature, options)
        case Kind.SOUND:
            return read_sound(files, fitter, signature, options)
        case Kind.TEXT:
            return read_text(path, fitter, signature, options)
    raise InputError(f"Cannot tell from its name what {path} holds. {way_out}")


def _from_arrays(files: list[Path], fitter: Fitter, whole: bool) -> Iterator[Sample]:
    """With `whole`, a file of the model's own ranks is one sample."""
    for file in files:
        with open_arrays(file) as arrays:
            if not isinstance(arrays, dict):
                if len(fitter.required) != 1:
                    raise fitter.misfit(f"{file} holds one array. Use an .npz, keyed by input name")
                arrays = {str(fitter.required[0].name): arrays}
            ranks = {str(value.name): len(sizes_of(value)) for value in fitter.required}
            if whole and all(len(a.shape) == ranks[n] for n, a in arrays.items() if n in ranks):
                yield str(file), arrays
            else:
                yield from fitter.split(arrays, str(file))
