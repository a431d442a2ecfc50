"""`Bundle`: a model as people hold it, a folder of graphs with their tokenizer and configs."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from qwright.graph import hub
from qwright.graph.load import ModelLike, Source, open_model, user_path
from qwright.graph.overwriting import SETTINGS
from qwright.graph.publishing import MANIFEST
from qwright.report import InputError, counted, listed

MAX_FILES, MAX_GRAPHS = 10_000, 64
# What transformers.js, optimum and sentence-transformers append to a graph that they converted.
_VARIANTS = "quantized int8 uint8 fp16 bnb4 q[1248] q[124]f16 O[1-4] optimized qint8_* quint8_*"
# A repository's weights for other libraries. Those of a module, as in 2_Dense/, are still needed.
_NOT_FETCHED = (
    "model*.safetensors* *_model*.bin* *.h5 *.msgpack *.ot *.gguf *.tflite openvino/* coreml/*"
)


@dataclass(frozen=True)
class Bundle:
    """Files are named by their path within the folder."""

    name: str  # as it was typed
    root: Path
    graphs: Mapping[str, Source]
    others: Sequence[str]  # neither graphs nor their weights
    notes: Sequence[str] = ()

    @staticmethod
    def open(model: ModelLike) -> "Bundle":
        """A single file is a bundle of one, with the configs that lie beside it."""
        if not isinstance(model, str | os.PathLike):
            raise InputError("A model in memory has no folder. Save it, and give its path.")
        name = os.fspath(model)
        if not hub.names_folder(name):
            return _around_file(name)
        variants = [f"*_{variant}.onnx*" for variant in _VARIANTS.split()]
        unwanted = [*_NOT_FETCHED.split(), *variants] if name.startswith(hub.PREFIX) else []
        root = hub.download_folder(name, unwanted) if unwanted else user_path(name)
        files = [x for x in _files_in(root) if not any(fnmatch(x, each) for each in unwanted)]
        found = [file for file in files if file.lower().endswith(".onnx")]
        skipped = [file for file in found if plain_name(file) in set(found) - {file}]
        chosen = [file for file in found if file not in skipped]
        if not 0 < len(chosen) <= MAX_GRAPHS:
            raise InputError(
                f"{name} holds {counted(len(chosen), 'ONNX graph')}, and a model has 1 to"
                f" {MAX_GRAPHS}. Give one model's folder, as `optimum-cli export onnx` writes it."
            )
        graphs = {file: open_model(root / file) for file in chosen}
        weights = {path for source in graphs.values() for path in source.sidecars}
        others = [
            file
            for file in files
            if not (file in found or file.startswith(tuple(skipped)))
            and (root / file).resolve() not in weights
        ]
        notes = [f"Left out, as converted already: {listed(skipped)}."] * bool(skipped)
        return Bundle(name, root, graphs, others, notes)

    @property
    def nbytes(self) -> int:
        """Of the graphs and their weights."""
        files = {x for source in self.graphs.values() for x in (source.file, *source.sidecars)}
        return sum(file.stat().st_size for file in files if file)

    def dims_of(self, file: str, dim: Mapping[str, int] | None) -> dict[str, int]:
        """Return the sizes for one graph. A dim that none has goes to all, to be refused there."""
        has = {
            name: {
                each.dim_param
                for value in source.skeleton.proto.graph.input
                for each in value.type.tensor_type.shape.dim
            }
            for name, source in self.graphs.items()
        }
        known = set[str]().union(*has.values())
        return {x: size for x, size in (dim or {}).items() if x in has[file] or x not in known}

    def holds(self, file: str) -> bool:
        """Return whether a file's content is the folder's own, and not behind a link out of it."""
        path = self.root / file
        models = [source.file for source in self.graphs.values() if source.file]
        homes = {self.root.resolve(), *(model.resolve().parent for model in models)}
        is_near = any(path.resolve().is_relative_to(home) for home in homes)
        return path.is_file() and (is_near or any(hub.in_one_cache(x, path) for x in models))


def plain_name(file: str) -> str:
    """Return the name of the graph that this one was converted from, or else its own."""
    endings = _VARIANTS.replace(" ", "|").replace("*", r"\w+")
    return re.sub(rf"_({endings})(?=\.onnx$)", "", file)


def stem_of(file: str) -> str:
    """Return what a graph is called in any layout, such as `encoder_model`."""
    path = PurePosixPath(plain_name(file)).with_suffix("")
    return "/".join(part for part in path.parts if part != "onnx") or path.name


def _around_file(name: str) -> Bundle:
    source = open_model(name)
    if name.startswith(hub.PREFIX) or source.file is None:
        raise InputError(f"{name} is one graph. Give its folder, or its whole repository.")
    folder = source.file.parent
    root = folder.parent if folder.name == "onnx" else folder
    others = [file for file in SETTINGS if (root / file).is_file()]
    return Bundle(name, root, {source.file.relative_to(root).as_posix(): source}, others)


def _files_in(root: Path) -> list[str]:
    def walk(folder: Path) -> Iterator[Path]:
        for entry in sorted(folder.iterdir()):
            if entry.is_symlink() or entry.is_file():
                yield from [entry] * (entry.name != MANIFEST)
            # Hidden folders hold a tool's own state, and one with a manifest an earlier result.
            elif entry.is_dir() and not (entry.name.startswith(".") or (entry / MANIFEST).exists()):
                yield from walk(entry)

    files = []
    try:
        for path in walk(root):
            files.append(path.relative_to(root).as_posix())
            if len(files) > MAX_FILES:
                raise InputError(f"{root} holds over {MAX_FILES:,} files. Give one model's folder.")
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error
    return [file for file in files if not PurePosixPath(file).name.startswith("._")]  # macOS's
