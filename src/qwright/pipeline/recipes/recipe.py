"""A recipe's file, read, with its paths resolved and the caller's options laid over it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qwright.graph import hub
from qwright.graph.placing import output_path, sidecar_of
from qwright.pipeline.recipes.parsing import is_workflow, parse
from qwright.pipeline.recipes.schema import Document, read_document, spelled
from qwright.pipeline.recipes.windows_paths import portable
from qwright.report import InputError

if TYPE_CHECKING:
    from qwright.runtime.data import DataLike

_PATHS = ("model", "output", "data", "eval_data", "tokenizer", "preprocessor")


@dataclass(frozen=True)
class Recipe:
    path: Path
    document: Document  # whose names are now paths from here, or begin with hf://
    output: Path
    data: "DataLike | None"
    notes: list[str]
    eval_data: "DataLike | None" = None
    writes_folder: bool = False

    @property
    def is_workflow(self) -> bool:
        return is_workflow(self.path)

    @property
    def sidecar_name(self) -> str:
        return self.document.external_data.name or sidecar_of(self.output).name


@contextlib.contextmanager
def blaming(place: object) -> Iterator[None]:
    """Say where in the recipe an error comes from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def load_recipe(
    name: str | os.PathLike[str],
    output: str | os.PathLike[str] | None,
    data: "DataLike | None",
    overrides: Mapping[str, Any],
    eval_data: "DataLike | None" = None,
) -> Recipe:
    """`overrides` has new values for keys. Like `output` and `data`, they are relative to here."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"A recipe is the path of a file, not {type(name).__name__}.")
    path = Path(_located(name, Path()))
    given = parse(path)
    with blaming(path):
        notes: list[str] = []
        if is_workflow(path):
            from qwright.pipeline.recipes.olive import translate

            given, notes = translate(given, path.parent, has_data=data is not None)
        document, folder = read_document(given), path.parent
        replaced = {"output": output, "data": data, "eval_data": eval_data, **overrides}
        used = [key for key in _PATHS if replaced.get(key) is None]
        if not is_workflow(path):  # whose paths are resolved by now
            document = _with_portable_paths(document, used, folder)
        resolved = {"model": _model(document.model, folder), **overrides}
        for key in ("tokenizer", "preprocessor"):
            if named := overrides.get(key) or getattr(document, key):
                resolved[key] = _file_or_repository(
                    key, named, Path() if key in overrides else folder
                )
        document = document.model_copy(update=resolved)
        if data is None and document.data is not None:
            data = _existing("data", document.data, folder)
        if eval_data is None and document.eval_data is not None:
            eval_data = _existing("eval-data", document.eval_data, folder)
        if output is None and document.output is None:
            if is_workflow(path):
                raise InputError("The result would replace the model. Add output_dir, or give -o.")
            raise InputError("'output' is missing. Add it, or give -o.")
        if document.min_sqnr is not None and not document.verify:
            raise InputError("'min-sqnr' needs verification on. Remove it, or verify.")
        if (share := document.min_agreement) is not None:
            has_data = data is not None or eval_data is not None
            if not (0 <= share <= 1 and document.verify and has_data):
                raise InputError(
                    "'min-agreement' is a share from 0 to 1, and needs verification on, and data."
                )
        output = _located(str(document.output), folder) if output is None else output
    has_layout = any(step.get("layout") for step in document.steps)
    is_folder = has_layout or hub.names_folder(document.model)
    destination = Path(_located(output, Path())) if is_folder else output_path(output)
    return Recipe(path, document, destination, data, notes, eval_data, is_folder)


def _with_portable_paths(document: Document, keys: list[str], folder: Path) -> Document:
    paths = {}
    for key in keys:
        if (name := getattr(document, key)) is not None and not name.startswith(hub.PREFIX):
            try:
                paths[key] = portable(name, folder)
            except ValueError as error:
                raise InputError(f"'{spelled(key)}' is {name!r}, and {error}.") from error
    return document.model_copy(update=paths)


def _located(name: str | os.PathLike[str], folder: Path) -> str:
    """As text, which keeps a closing slash."""
    return os.path.join(*folder.parts, os.path.expanduser(name))  # noqa: PTH111, PTH118


def _existing(key: str, name: str, folder: Path) -> str:
    if not os.path.exists(path := _located(name, folder)):  # noqa: PTH110 (Path's may raise)
        raise InputError(
            f"'{key}' names {path}, which does not exist. A recipe's paths are relative to it."
        )
    return path


def _model(name: str, folder: Path) -> str:
    return name if name.startswith(hub.PREFIX) else _existing("model", name, folder)


def _file_or_repository(key: str, named: str | os.PathLike[str], folder: Path) -> str:
    name = os.fspath(named)
    if name.startswith(hub.PREFIX):
        return name
    if hub.HubFile.meant_by(name, "config.json") and not os.path.exists(_located(name, folder)):  # noqa: PTH110
        return hub.PREFIX + name
    return _existing(key, name, folder)
