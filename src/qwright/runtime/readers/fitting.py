"""Arrays by input name become feeds of the types, shapes and batch size that a model wants."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from qwright.graph.walk import required_inputs
from qwright.kernels.formats import Array
from qwright.report import InputError, counted, listed
from qwright.runtime.readers.arrays import StoredArray
from qwright.runtime.session import Feed

Sample: TypeAlias = tuple[str, Mapping[str, Any]]  # what messages call it, and its arrays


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


def sizes_of(value: ir.Value) -> list[int | None]:
    return [fixed_size(dim) for dim in value.shape or ()]


class Fitter:
    def __init__(self, model: ir.Model) -> None:
        self._inputs = {value.name: value for value in model.graph.inputs}
        self.required = required_inputs(model)
        self._batch = next((sizes[0] for v in self.required if (sizes := sizes_of(v))), None) or 1
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def misfit(self, fault: str) -> InputError:
        return InputError(f"{fault}. The model wants {listed(map(describe, self.required))}.")

    def feeds(self, samples: Iterable[Sample]) -> Iterator[Feed]:
        """Single samples wait here until they fill a fixed batch."""
        rows: list[Sample] = []
        count = 0
        for origin, sample in samples:
            feed = self._fit_all(sample, origin)
            if not all(_fits(np.shape(a), self._inputs[n].shape) for n, a in self._tensors(feed)):
                # A reader may fill the same buffer again.
                rows.append((origin, feed | {n: a.copy() for n, a in self._tensors(feed)}))
                if len(rows) < self._batch:
                    continue
                feed, rows = self._join(rows), []
            count += 1
            yield feed
        if rows and not count:
            found = f"{counted(len(rows), 'sample')} in {rows[-1][0]}"
            raise self.misfit(f"The data ends after {found}, short of a batch of {self._batch}")
        if not count:
            raise self.misfit("The data holds no samples")
        if rows:
            self.note(f"The last samples do not fill a batch of {self._batch}, and were left out.")

    def has_batch_axis(self) -> bool:
        """False where axis 0 is plainly a length, as in float[samples] or float[frames, 80]."""
        shape = next((value.shape for value in self.required if value.shape), None)
        name = str(shape[0]).lower() if shape else ""
        if "batch" in name:
            return True
        return shape is not None and len(shape) > 1 and not re.search("seq|len|time|frame", name)

    def split(self, stacked: Mapping[str, Any], origin: str) -> Iterator[Sample]:
        """Axis 0 holds the samples."""
        arrays = {name: self._array(name, a, origin) for name, a in self._named(stacked, origin)}
        # A single value, such as a speed or a flag, or one empty cache, serves every sample.
        shared = {
            name: np.asarray(array).reshape(array.shape[self._has_extra_axis(name, array) :])
            for name, array in arrays.items()
            if math.prod(array.shape) <= 1 and array.shape[:1] in ((), (1,))
        }
        cut = {name: array for name, array in arrays.items() if name not in shared}
        steps = {name: self._step(name, array, origin) for name, array in cut.items()}
        counts = {name: len(cut[name]) / step if step else 1 for name, step in steps.items()}
        if len(set(counts.values())) > 1 or any(count % 1 for count in counts.values()):
            counts = {name: len(cut[name]) if step else 1 for name, step in steps.items()}
            steps = {name: min(step, 1) for name, step in steps.items()}  # `feeds` joins the rows
        if len(set(counts.values())) > 1:
            yield origin, self._as_one_sample(arrays, origin, counts)
            return
        for index in range(int(max(counts.values(), default=1))):
            sample = arrays | shared
            for name, step in steps.items():
                piece = cut[name][index * step : (index + 1) * step] if step else cut[name][:]
                sample[name] = piece[0, ...] if self._has_extra_axis(name, piece) else piece
            yield origin, sample

    def _has_extra_axis(self, name: str, array: Array | StoredArray) -> bool:
        shape = self._inputs[name].shape
        return shape is not None and len(array.shape) == len(shape) + 1

    def _step(self, name: str, array: Array | StoredArray, origin: str) -> int:
        """How many rows make a sample, or 0 if the array is one sample with no batch axis."""
        shape = self._inputs[name].shape
        if shape is None:
            return 1
        if self._has_extra_axis(name, array):
            step, piece = 1, array.shape[1:]
        elif len(array.shape) == len(shape):
            step = fixed_size(shape[0]) or 1
            piece = (step, *array.shape[1:])
        else:
            step, piece = 0, (1, *array.shape)
        if not self._fits_or_is_row(piece, shape):
            raise self.misfit(f"'{name}' in {origin} has the shape {list(array.shape)}")
        return step

    def _fits_or_is_row(self, found: tuple[int, ...], shape: ir.Shape | None) -> bool:
        return _fits(found, shape) or (
            found[:1] == (1,) and _fits((self._batch, *found[1:]), shape)
        )

    def _tensors(self, feed: Feed) -> list[tuple[str, Array]]:
        return [(n, a) for n, a in feed.items() if isinstance(self._inputs[n].type, ir.TensorType)]

    def _join(self, rows: list[Sample]) -> dict[str, Any]:
        feed = dict(rows[0][1])
        for name, first in self._tensors(feed):
            has_rows = first.shape[:1] == (1,) and sizes_of(self._inputs[name])[:1] != [1]
            for origin, row in rows[1:]:
                other = row.get(name, ())
                if np.shape(other) != first.shape or not (has_rows or np.array_equal(other, first)):
                    raise self.misfit(
                        f"'{name}' in {origin}, of the shape {list(np.shape(other))}, differs from"
                        f" that in {rows[0][0]}, so the two cannot share a batch of {self._batch}"
                    )
            if has_rows:
                feed[name] = np.concatenate([row[name] for _, row in rows])
        return feed

    def _as_one_sample(
        self, given: Mapping[str, Any], origin: str, counts: Mapping[str, float]
    ) -> Feed:
        """Arrays of different lengths may be one sample, unless the model ties the lengths."""
        differ = self.misfit(f"The sample counts in {origin} differ: {counts}")
        try:
            feed = self._fit_all(given, origin)
        except InputError:
            raise differ from None
        lengths: dict[str, int] = {}
        for name, array in feed.items():
            shape = self._inputs[name].shape
            symbol = getattr(shape[0], "value", None) if shape else None
            if not _fits(np.shape(array), shape) or (
                symbol and lengths.setdefault(symbol, len(array)) != len(array)
            ):
                raise differ
        return feed

    def _fit_all(self, sample: Mapping[str, Any], origin: str) -> dict[str, Any]:
        return {name: self._fit(name, given, origin) for name, given in self._named(sample, origin)}

    def _named(self, sample: Mapping[str, Any], origin: str) -> list[tuple[str, Any]]:
        if not isinstance(sample, Mapping):
            raise self.misfit(f"{origin.capitalize()} is not a dict of arrays by input name")
        missing = [f"'{value.name}'" for value in self.required if value.name not in sample]
        if missing:
            found = listed(f"'{name}'" for name in sample) or "nothing"
            raise self.misfit(f"There is no {listed(missing)} in {origin}, which holds {found}")
        for name in sample:
            if name not in self._inputs:
                self.note(f"The data's '{name}' is no input of the model, and was ignored.")
        return [(name, given) for name, given in sample.items() if name in self._inputs]

    def _array(self, name: str, given: Any, origin: str) -> Array | StoredArray:
        try:
            return given if isinstance(given, StoredArray) else np.asarray(given)
        except ValueError as error:
            raise self.misfit(f"'{name}' in {origin} is not a rectangular array") from error

    def _fit(self, name: str, given: Any, origin: str) -> Any:
        wanted = self._inputs[name]
        if not isinstance(wanted.type, ir.TensorType):
            return given
        array = np.asarray(self._array(name, given, origin))
        found = array.shape
        if wanted.shape is not None and array.ndim == len(wanted.shape) - 1:
            array = array[np.newaxis]
        if not self._fits_or_is_row(array.shape, wanted.shape):
            raise self.misfit(f"'{name}' in {origin} has the shape {list(found)}")
        converted = _convert(array, wanted.type.dtype)
        fault = f"'{name}' in {origin} has the type {array.dtype}"
        if converted is None:
            raise self.misfit(fault)
        if _overflowed(array, converted):
            raise self.misfit(f"{fault}, with values that {converted.dtype} cannot hold")
        return converted


def _fits(found: tuple[int, ...], shape: ir.Shape | None) -> bool:
    if shape is None:
        return True
    sizes = [fixed_size(dim) for dim in shape]
    return len(found) == len(sizes) and all(
        wanted in (None, size) for wanted, size in zip(sizes, found, strict=True)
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
