"""Sound or arrays that lack a model's state become recordings, cut into the chunks it takes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.load import user_path
from qwright.kernels.formats import Array
from qwright.report import listed
from qwright.runtime.data import Data
from qwright.runtime.readers.arrays import open_arrays
from qwright.runtime.readers.fitting import Fitter, Sample, sizes_of
from qwright.runtime.readers.folders import Kind, data_files, kind_of
from qwright.runtime.readers.options import DataOptions
from qwright.runtime.readers.recordings import UnreadableSound
from qwright.runtime.readers.sound import is_rate, load_extractor
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed
from qwright.runtime.signature import OutputRole, Signature
from qwright.runtime.streaming import Stream, is_state

_SAMPLES_AT_16_KHZ, _FRAMES = 512, 16  # in a chunk whose length the model leaves open


def read_recordings(
    data: object, model: ir.Model, options: DataOptions, signature: Signature
) -> Data | None:
    """Return None unless the data lacks inputs that the model's own outputs can feed."""
    fitter = Fitter(model)
    if len(fitter.required) < 2 or signature.outputs_in(OutputRole.TOKEN_LOGITS):
        return None
    if (found := Recordings.of(data, fitter, options)) is None:
        return None
    missing = [name for name in signature.inputs if name not in found.names]
    if len(missing) == len(fitter.required):
        return None
    if (stream := Stream.of(model, missing, options.states)) is None:
        return None
    fitter.required = [value for value in fitter.required if value.name not in stream.states]
    if not (feeds := Spool(found.feeds(fitter))):
        raise fitter.misfit("The data holds no recording as long as one chunk")
    pairs = listed(f"'{output}' feeding '{state}'" for state, output in stream.states.items())
    fitter.note(f"Each recording was run in chunks from a state of zeros, with {pairs}.")
    return Data(feeds, fitter.notes, stream=stream)


@dataclass(frozen=True)
class Recordings:
    """What the data holds, before it is known whether the model streams."""

    names: set[str]  # of the inputs that it gives
    items: Iterable[Sample]
    may_be_stacked: bool = False  # its one item may hold several recordings along axis 0

    @staticmethod
    def of(data: object, fitter: Fitter, options: DataOptions) -> "Recordings | None":
        """None for text, images and the like. The data must be repeatable."""
        if isinstance(data, str | os.PathLike):
            return _in_files(user_path(data), fitter, options)
        if isinstance(data, Mapping):
            return Recordings(set(data), [("the data", data)], may_be_stacked=True)
        if not (isinstance(data, Iterable) and isinstance(first := next(iter(data), 0), Mapping)):
            return None
        return Recordings(set(first), ((f"recording {n}", each) for n, each in enumerate(data)))

    def feeds(self, fitter: Fitter) -> Iterator[Feed]:
        """Yield each recording with its steps along a new axis 0. `fitter` knows of no state."""
        inputs = {str(value.name): value for value in fitter.required}
        for origin, item in self.items:
            arrays = {name: np.asarray(x) for name, x in item.items() if name in inputs}
            for each in _unstacked(arrays, inputs) if self.may_be_stacked else [arrays]:
                chunks = {name: _chunks(x, inputs[name], fitter) for name, x in each.items()}
                counts = {len(own) for own in chunks.values() if own is not None}
                if len(counts) > 1:
                    raise fitter.misfit(f"The arrays in {origin} differ in their number of steps")
                steps = (
                    (origin, {x: each[x] if own is None else own[n] for x, own in chunks.items()})
                    for n in range(max(counts, default=1))
                )
                if counts == {0}:
                    fitter.note("Recordings shorter than one chunk were left out.")
                    continue
                fitted = list(fitter.feeds(steps))
                yield {name: np.stack([feed[name] for feed in fitted]) for name in inputs}


def _in_files(path: Path, fitter: Fitter, options: DataOptions) -> Recordings | None:
    if not path.exists():
        return None
    kind, files = data_files(path, fitter) if path.is_dir() else (kind_of(path), [path])
    rates = [str(value.name) for value in fitter.required if is_rate(value)]
    others = [str(x.name) for x in fitter.required if x.name not in rates]
    content = ([name for name in others if not is_state(name)] or others or [""])[0]

    def sounds() -> Iterator[Sample]:
        extractor = load_extractor(options, fitter.note)
        for file in files:
            try:
                given = {content: extractor.read(file)[np.newaxis]}
            except UnreadableSound as error:
                fitter.note(f"A recording was left out. {error}")
                continue
            yield str(file), given | dict.fromkeys(rates, np.int64(extractor.rate))

    def arrays() -> Iterator[Sample]:
        for file in files:
            with open_arrays(file) as found:
                yield str(file), found if isinstance(found, dict) else {content: found}

    if kind is Kind.SOUND:
        return Recordings({content, *rates}, sounds())
    if kind is not Kind.ARRAYS:
        return None
    with open_arrays(files[0]) as first:
        names = set(first) if isinstance(first, dict) else {content}
    return Recordings(names, arrays(), may_be_stacked=not path.is_dir())


def _unstacked(arrays: Mapping[str, Array], inputs: Mapping[str, ir.Value]) -> Iterator[Feed]:
    """Axis 0 holds recordings, unless each of its rows is just one chunk."""
    name, main = max(arrays.items(), key=lambda pair: pair[1].size)
    sizes, row = sizes_of(inputs[name]), main.shape[1:]
    row = (1,) * (len(sizes) - len(row)) + row
    is_chunk = len(row) == len(sizes) and all(
        found == size or (size is None and found <= (1, 4 * _SAMPLES_AT_16_KHZ)[axis > 0])
        for axis, (size, found) in enumerate(zip(sizes, row, strict=True))
    )
    if is_chunk or main.ndim < len(sizes):
        yield arrays
        return
    for index in range(len(main)):
        yield {name: x if x.size <= 1 else x[index] for name, x in arrays.items()}


def _chunks(array: Array, value: ir.Value, fitter: Fitter) -> Array | None:
    """Return the array's chunks along axis 0, or None for one value that serves every step."""
    sizes = sizes_of(value)
    if array.size <= 1 or array.ndim > len(sizes):
        return None if array.size <= 1 else array
    array = array.reshape((1,) * (len(sizes) - array.ndim) + array.shape)
    longer = [axis for axis, size in enumerate(sizes) if size and array.shape[axis] > size]
    if len(sizes) > 1 and len(array) > 1 and longer in ([], [0]):
        return array[:, np.newaxis]  # a row for each step
    open_axes = [axis for axis, size in enumerate(sizes) if size is None and array.shape[axis] > 1]
    if not (axes := longer or open_axes):
        return array[np.newaxis][
            : int(all(n >= (size or 0) for n, size in zip(array.shape, sizes, strict=True)))
        ]
    axis = axes[-1]
    if (length := sizes[axis]) is None:
        length = _SAMPLES_AT_16_KHZ if array.size == array.shape[axis] else _FRAMES
        fitter.note(
            f"'{value.name}' was fed in chunks of {length}. For others, give arrays of chunks."
        )
    count = array.shape[axis] // length
    whole = array.take(range(count * length), axis)
    return np.moveaxis(
        whole.reshape(*array.shape[:axis], count, length, *array.shape[axis + 1 :]), axis, 0
    )
