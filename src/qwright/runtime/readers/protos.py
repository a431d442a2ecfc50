"""ONNX's test data: a folder for each sample, with a file input_N.pb for each input."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from qwright.report import InputError, brief
from qwright.runtime.readers.fitting import Fitter, Sample


def read_protos(files: list[Path], fitter: Fitter) -> Iterator[Sample]:
    names = {value.name for value in fitter.required}
    for folder, group in itertools.groupby(files, lambda file: file.parent):
        sample = {}
        for file in group:
            place = int(file.stem.removeprefix("input_"))
            wanted = fitter.required[place] if place < len(fitter.required) else None
            name, content = _load(file, wanted)
            if wanted is not None and name not in names:  # it is often empty or stale
                name = str(wanted.name)
            sample[name or file.name] = content
        yield str(folder), sample


def _load(file: Path, wanted: ir.Value | None) -> tuple[str, Any]:
    try:
        if wanted is not None and isinstance(wanted.type, ir.SequenceType):
            sequence = onnx.SequenceProto.FromString(file.read_bytes())
            return sequence.name, numpy_helper.to_list(sequence)
        tensor = onnx.TensorProto.FromString(file.read_bytes())
        return tensor.name, numpy_helper.to_array(tensor, str(file.parent))
    except Exception as error:  # protobuf's, onnx's and NumPy's errors share no other base
        raise InputError(f"Cannot read {file} as an ONNX tensor: {brief(error)}.") from error
