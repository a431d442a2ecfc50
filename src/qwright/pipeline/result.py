"""What a verb that makes a model gives back.

onnx is imported only once the model is asked for, which a cached recipe's command never does.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qwright.graph.overwriting import require_spared
from qwright.graph.placing import output_path, scratch_folder, sidecar_of
from qwright.report import Report

if TYPE_CHECKING:
    import onnx_ir as ir

    from qwright.graph.boundary import Boundary
    from qwright.graph.load import Source


class Result:
    """A new model and the report on it. Weights that did not change are still in their file."""

    def __init__(
        self,
        model: "ir.Model | None",
        report: Report,
        source: "Source | Path",
        boundaries: "Sequence[Boundary]" = (),
        inputs: Sequence[Path] = (),
    ) -> None:
        self.report = report
        self._model, self._inputs = model, inputs
        self._origin = _as_it_is(source) if isinstance(source, Path) else source
        self._boundaries = boundaries  # for a recipe, which verifies across all its steps

    @property
    def _source(self) -> "Source":
        from qwright.graph.load import open_model
        from qwright.graph.weights import WeightFile

        if isinstance(self._origin, tuple):
            file = WeightFile(*self._origin)
            file.require_unchanged()
            self._origin = open_model(file.path)
        return self._origin

    @property
    def model(self) -> "ir.Model":
        if self._model is None:
            self._model = self._source.load()
        return self._model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, and `PATH.data` if it needs a sidecar: all of it, or nothing."""
        from qwright.graph.save import Draft, check_destination
        from qwright.graph.skeleton import Skeleton
        from qwright.graph.weights import StoredTensor

        destination = output_path(path)
        require_spared(self._inputs, destination, sidecar_of(destination))
        with scratch_folder(destination) as scratch:
            check_destination(destination, self._source)
            skeleton, external = Skeleton.of(self.model), bool(self._source.sidecars)
            read_from = {w.file.path for w in skeleton.weights if isinstance(w, StoredTensor)}
            replaced = {destination.resolve(), sidecar_of(destination).resolve()}
            Draft(skeleton, scratch / destination.name, external=external).commit(destination)
        if read_from & replaced:
            self._model, self._origin = None, _as_it_is(destination)


def _as_it_is(path: Path) -> tuple[Path, int, int]:
    """The fields of a `WeightFile`."""
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns
