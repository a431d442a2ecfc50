"""Somewhere to put new weights as they are made."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from qwright.graph.weights import BIG, StoredTensor, WeightFile
from qwright.kernels.formats import Array


@dataclass(frozen=True)
class WeightStore:
    folder: Path | None  # None keeps them in memory, for a model that outlives the scratch folder

    def keep(self, array: Array) -> ir.TensorProtocol:
        tensor = ir.Tensor(array)
        if self.folder is None or tensor.nbytes < BIG:
            return tensor
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            tensor.tofile(file)
        return StoredTensor(WeightFile.at(Path(file.name)), 0, tensor)
