"""What a verb that makes a model gives back."""

import os
from pathlib import Path

import onnx_ir as ir

from qwright.graph.load import Source, open_model
from qwright.graph.save import Draft, check_destination, output_path, scratch_folder, sidecar_of
from qwright.graph.skeleton import Skeleton
from qwright.graph.weights import StoredTensor, WeightFile
from qwright.report import Report


class Result:
    """A new model and the report on it. Weights that did not change are still in their file."""

    def __init__(self, model: ir.Model | None, report: Report, source: Source | Path) -> None:
        self.report = report
        self._model = model
        self._origin = WeightFile.at(source) if isinstance(source, Path) else source

    @property
    def _source(self) -> Source:
        if isinstance(self._origin, WeightFile):
            self._origin.require_unchanged()
            self._origin = open_model(self._origin.path)
        return self._origin

    @property
    def model(self) -> ir.Model:
        if self._model is None:
            self._model = self._source.load()
        return self._model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, and `PATH.data` if it needs a sidecar: all of it, or nothing."""
        destination = output_path(path)
        with scratch_folder(destination) as scratch:
            check_destination(destination, self._source)
            skeleton, external = Skeleton.of(self.model), bool(self._source.sidecars)
            read_from = {w.file.path for w in skeleton.weights if isinstance(w, StoredTensor)}
            replaced = {destination.resolve(), sidecar_of(destination).resolve()}
            Draft(skeleton, scratch / destination.name, external=external).commit(destination)
        if read_from & replaced:
            self._model, self._origin = None, WeightFile.at(destination)
