"""All-or-nothing saving: write a draft near the destination, check it, then rename it there."""

from collections.abc import Sequence
from pathlib import Path

from qwright.graph.boundary import Boundary
from qwright.graph.encode import SidecarLayout, encode
from qwright.graph.load import Source
from qwright.graph.parse import is_text
from qwright.graph.placing import check_replaceable, place, sidecar_of, writing
from qwright.graph.skeleton import Skeleton
from qwright.report import InputError


class Draft:
    """A model's files in a scratch folder, under the names that they will have."""

    def __init__(
        self,
        skeleton: Skeleton,
        path: Path,
        *,
        external: bool,
        boundaries: Sequence[Boundary] = (),
        layout: SidecarLayout | None = None,
    ) -> None:
        self.path = path
        self.boundaries = boundaries  # where its interface differs from the original's
        self.skeleton = skeleton
        layout = layout or SidecarLayout(sidecar_of(path).name)
        model, sidecars = encode(skeleton, layout, external=external)
        self.sidecars = [path.with_name(name) for name in sidecars]
        self._files = {path: model} | dict(zip(self.sidecars, sidecars.values(), strict=True))
        self.size = sum(content.size for content in self._files.values())

    def written(self) -> Path:
        """The draft's model file, which is written the first time that it is asked for."""
        if not self.path.exists():
            for path, content in self._files.items():
                content.write(path)
        return self.path

    def discard(self) -> None:
        for path in self._files:
            path.unlink(missing_ok=True)

    def commit(self, destination: Path) -> None:
        with writing(destination):
            place(self.written(), self.sidecars, destination)


def check_destination(destination: Path, source: Source, sidecars: Sequence[str] = ()) -> None:
    """`sidecars` are their names, where that is not the usual one."""
    if is_text(destination):
        raise InputError(
            f"Cannot write {destination}: ONNX's text printer loses data. Name the output *.onnx."
        )
    names = sidecars or [sidecar_of(destination).name]
    check_replaceable(destination, names, source.file, source.sidecars)
