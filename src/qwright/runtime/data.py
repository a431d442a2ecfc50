"""The user's samples, fitted to a model's inputs."""

import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from qwright.graph.hub import HubFile
from qwright.graph.load import user_path
from qwright.graph.walk import required_inputs
from qwright.kernels.formats import Array
from qwright.report import InputError, brief, listed
from qwright.runtime.session import Feed

DataLike: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class DataOptions:
    """How text and images become arrays."""

    tokenizer: str | None = None  # a tokenizer.json, a folder with one, or a repository's name
    preprocessor: str | None = None  # a preprocessor_config.json, named in the same ways
    mean: Sequence[float] | None = None  # per channel, of pixels in 0..1; overrides the config
    std: Sequence[float] | None = None
    beside: Path | HubFile | None = None  # where to look for a config when none is named


@dataclass(frozen=True)
class Data:
    feeds: Sequence[Feed]
    notes: list[str]


def read_data(data: DataLike, model: ir.Model, options: DataOptions = DataOptions()) -> Data:  # noqa: B008
    """In an `.npz` or a dict, axis 0 holds the samples. In a list of dicts, each is a sample."""
    fitter = _Fitter(model)
    if isinstance(data, str | os.PathLike):
        feeds = fitter.split(_read_npz(user_path(data)), os.fspath(data))
    elif isinstance(data, Mapping):
        feeds = fitter.split(data, "the data")
    elif isinstance(data, Iterable):
        feeds = [fitter.fit(sample, f"sample {index}") for index, sample in enumerate(data)]
    else:
        raise InputError(f"Data is a path, a dict or a list of dicts, not {type(data).__name__}.")
    if not feeds:
        raise fitter.misfit("The data holds no samples")
    return Data(feeds, list(fitter.notes))


def describe(value: ir.Value) -> str:
    """`input_ids: int64[batch, 128]`."""
    if not isinstance(value.type, ir.TensorType):
        return f"{value.name}: {value.type}"
    dims = ["..."] if value.shape is None else value.shape
    sizes = ", ".join("?" if str(dim) == "None" else str(dim) for dim in dims)
    return f"{value.name}: {value.type.dtype.numpy().name}[{sizes}]"


def fixed_size(dim: int | ir.SymbolicDim) -> int | None:
    """Some exporters write -1 for a size that varies."""
    return dim if isinstance(dim, int) and dim >= 0 else None


def _read_npz(path: Path) -> dict[str, Array]:
    way_out = "Save the samples with numpy.savez(path, INPUT_NAME=array, ...)."
    if not path.exists():
        raise InputError(f"The data file {path} does not exist. {way_out}")
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is cut off, or is not an .npz file. {way_out}")
    try:
        with np.load(path) as archive:
            return {name: np.asarray(archive[name]) for name in archive.files}
    except Exception as error:  # zipfile, its codecs and NumPy's header parser share no other base
        raise InputError(f"Cannot read {path}: {brief(error)}. {way_out}") from error


class _Fitter:
    def __init__(self, model: ir.Model) -> None:
        self._inputs = {value.name: value for value in model.graph.inputs}
        self._required = required_inputs(model)
        self.notes: dict[str, None] = {}

    def misfit(self, fault: str) -> InputError:
        return InputError(f"{fault}. The model wants {listed(map(describe, self._required))}.")

    def split(self, stacked: Mapping[str, Any], origin: str) -> list[Feed]:
        pieces = {name: self._samples(name, a, origin) for name, a in self._named(stacked, origin)}
        counts = {name: len(samples) for name, samples in pieces.items()}
        count = max(counts.values(), default=0)
        # A single value, such as a speed or a flag, serves every sample.
        shared = {name for name, samples in pieces.items() if len(samples) == 1 == samples[0].size}
        if any(found != count for name, found in counts.items() if name not in shared):
            return [self._as_one_sample(stacked, origin, counts)]
        return [
            self.fit({n: s[0 if n in shared else i] for n, s in pieces.items()}, origin)
            for i in range(count)
        ]

    def _as_one_sample(self, given: Mapping[str, Any], origin: str, counts: dict[str, int]) -> Feed:
        """Arrays of different lengths may be one sample, unless the model ties the lengths."""
        differ = self.misfit(f"The sample counts in {origin} differ: {counts}")
        try:
            feed = self.fit(given, origin)
        except InputError:
            raise differ from None
        lengths: dict[str, int] = {}
        for name, array in feed.items():
            shape = self._inputs[name].shape
            symbol = getattr(shape[0], "value", None) if shape else None
            if symbol and lengths.setdefault(symbol, len(array)) != len(array):
                raise differ
        return feed

    def _samples(self, name: str, stacked: Any, origin: str) -> list[Array]:
        array, shape = self._array(name, stacked, origin), self._inputs[name].shape
        if array.ndim == 0:
            return [array]
        if shape is not None and array.ndim == len(shape) + 1:
            batch, samples = 1, [array[index, ...] for index in range(len(array))]
        else:
            batch = (fixed_size(shape[0]) if shape else None) or 1
            samples = [array[start : start + batch] for start in range(0, len(array), batch)]
        if samples and not _fits(samples[0], shape):
            raise self.misfit(f"'{name}' in {origin} has the shape {list(array.shape)}")
        if len(array) % batch:
            note = f"The last samples do not fill a batch of {batch}, and were left out."
            self.notes[note] = None
            samples.pop()
        return samples

    def fit(self, sample: Mapping[str, Any], origin: str) -> Feed:
        return {name: self._fit(name, given, origin) for name, given in self._named(sample, origin)}

    def _named(self, sample: Mapping[str, Any], origin: str) -> list[tuple[str, Any]]:
        if not isinstance(sample, Mapping):
            raise self.misfit(f"{origin.capitalize()} is not a dict of arrays by input name")
        missing = [f"'{value.name}'" for value in self._required if value.name not in sample]
        if missing:
            found = listed(f"'{name}'" for name in sample) or "nothing"
            raise self.misfit(f"There is no {listed(missing)} in {origin}, which holds {found}")
        for name in sample:
            if name not in self._inputs:
                self.notes[f"The data's '{name}' is no input of the model, and was ignored."] = None
        return [(name, given) for name, given in sample.items() if name in self._inputs]

    def _array(self, name: str, given: Any, origin: str) -> Array:
        try:
            return np.asarray(given)
        except ValueError as error:
            raise self.misfit(f"'{name}' in {origin} is not a rectangular array") from error

    def _fit(self, name: str, given: Any, origin: str) -> Any:
        wanted = self._inputs[name]
        if not isinstance(wanted.type, ir.TensorType):
            return given
        array = self._array(name, given, origin)
        if wanted.shape is not None and array.ndim == len(wanted.shape) - 1:
            array = array[np.newaxis]
        if not _fits(array, wanted.shape):
            raise self.misfit(f"'{name}' in {origin} has the shape {list(np.shape(given))}")
        converted = _convert(array, wanted.type.dtype)
        fault = f"'{name}' in {origin} has the type {array.dtype}"
        if converted is None:
            raise self.misfit(fault)
        if _overflowed(array, converted):
            raise self.misfit(f"{fault}, with values that {converted.dtype} cannot hold")
        return converted


def _fits(array: Array, shape: ir.Shape | None) -> bool:
    if shape is None:
        return True
    sizes = [fixed_size(dim) for dim in shape]
    return array.ndim == len(sizes) and all(
        wanted in (None, size) for wanted, size in zip(sizes, array.shape, strict=True)
    )


def _convert(array: Array, dtype: ir.DataType) -> Array | None:
    """Floats convert to floats, and integers to integers. Nothing else does."""
    if array.dtype == dtype.numpy():
        return array
    if dtype == ir.DataType.STRING:
        return array.astype(str).astype(object) if array.dtype.kind in "SU" else None
    if not (_is_float(array) if dtype.is_floating_point() else array.dtype.kind in "biu"):
        return None
    with np.errstate(over="ignore"):
        return array.astype(dtype.numpy())


def _is_float(array: Array) -> bool:
    return "float" in array.dtype.name  # ml_dtypes' floats are not of kind "f"


def _overflowed(array: Array, converted: Array) -> bool:
    if converted is array or converted.dtype == object:
        return False
    if _is_float(array):
        return bool((np.isfinite(array) & ~np.isfinite(converted)).any())
    return bool((converted != array).any())
