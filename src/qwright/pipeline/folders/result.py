"""What a verb gives back for a folder."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qwright.graph.placing import scratch_folder, writing
from qwright.graph.publishing import MANIFEST, output_folder, publish
from qwright.pipeline.result import Result
from qwright.report import InputError, Report, listed

if TYPE_CHECKING:
    import onnx_ir as ir


class FolderResult(Result):
    """Without an output, its files wait in a temporary `home`."""

    def __init__(
        self,
        report: Report,
        folder: Path,
        graphs: Sequence[str],
        home: "tempfile.TemporaryDirectory[str] | None" = None,
    ) -> None:
        super().__init__(None, report, folder / graphs[0])
        self._folder, self._graphs = folder, graphs
        if home is not None:
            weakref.finalize(self, home.cleanup)

    @property
    def model(self) -> "ir.Model":
        if len(self._graphs) > 1:
            raise InputError(
                f"The result is {listed(self._graphs)}. Save it, and load one of them."
            )
        return super().model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder: all of it, or nothing."""
        destination = output_folder(path)
        with scratch_folder(destination) as scratch, writing(destination):
            others = shutil.ignore_patterns(MANIFEST, scratch.name)
            shutil.copytree(self._folder, scratch / "folder", symlinks=True, ignore=others)
            publish(scratch / "folder", destination)
