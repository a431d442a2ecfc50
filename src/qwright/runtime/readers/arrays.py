"""NumPy's .npy and .npz files, read a few rows at a time."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from qwright.kernels.formats import Array
from qwright.report import InputError, brief

_WAY_OUT = "Save the samples with numpy.savez(path, INPUT_NAME=array, ...)."


class StoredArray:
    """A memory map would not do: it cannot see into a compressed file, and its pages add up."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path = stream, path
        first_version = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        self.shape, self._by_columns, self._dtype = header(stream)
        self._start = stream.tell()
        self._whole: Array | None = None

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        if self._whole is None:
            self._whole = self._read(0, self.shape)
        return self._whole

    def __getitem__(self, rows: slice) -> Array:
        if self._by_columns:  # each row is spread over the whole file
            return self.__array__()[rows].copy()
        start, stop, _ = rows.indices(len(self))
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _read(self, skip: int, shape: tuple[int, ...]) -> Array:
        with _reading(self._path):
            if self._dtype.hasobject:
                raise ValueError("it holds pickled objects, which are not safe to load")
            self._stream.seek(self._start + skip * self._dtype.itemsize)
            content = self._stream.read(size := math.prod(shape) * self._dtype.itemsize)
            if len(content) < size:
                raise ValueError("it is cut off")
            flat = np.frombuffer(bytearray(content), self._dtype)
            return flat.reshape(shape, order="F" if self._by_columns else "C")


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray] | StoredArray]:
    with contextlib.ExitStack() as stack:
        found: dict[str, StoredArray] | StoredArray
        with _reading(path):
            if path.suffix.lower() == ".npy":
                found = StoredArray(stack.enter_context(path.open("rb")), path)
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                found = {
                    name[:-4]: StoredArray(stack.enter_context(archive.open(name)), path)
                    for name in archive.namelist()
                    if name.endswith(".npy")
                }
        yield found


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, its codecs and NumPy's header parser share no other base
        raise InputError(f"Cannot read {path}: {brief(error)}. {_WAY_OUT}") from error
