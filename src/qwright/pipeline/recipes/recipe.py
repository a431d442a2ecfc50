"""A recipe's file, read, with its paths resolved and the caller's options laid over it."""

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qwright.graph import hub
from qwright.graph.placing import output_path, sidecar_of
from qwright.pipeline.recipes.schema import Document, read_document
from qwright.report import InputError, brief

if TYPE_CHECKING:
    from qwright.runtime.data import DataLike

_LARGEST = 1 << 22  # bytes. Anything bigger is likely the model, given by mistake.
_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[^/]+)?(?<!\.json)")


@dataclass(frozen=True)
class Recipe:
    path: Path
    document: Document  # whose names are now paths from here, or begin with hf://
    output: Path
    data: "DataLike | None"
    notes: list[str]
    eval_data: "DataLike | None" = None

    @property
    def is_workflow(self) -> bool:
        return _is_workflow(self.path)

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
    given = _parse(path)
    with blaming(path):
        notes: list[str] = []
        if _is_workflow(path):
            from qwright.pipeline.recipes.olive import translate

            given, notes = translate(given, path.parent, has_data=data is not None)
        document, folder = read_document(given), path.parent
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
            if _is_workflow(path):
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
    return Recipe(path, document, output_path(output), data, notes, eval_data)


def _is_workflow(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _parse(path: Path) -> dict[str, Any]:
    way_out = "Give a recipe's .toml file, or an Olive workflow's .json."
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {way_out}") from error
    if len(content) > _LARGEST or path.suffix.lower() in (".onnx", ".onnxtxt"):
        raise InputError(f"{path} is no recipe. {way_out}")
    try:
        # json knows the byte order marks, and TOML is UTF-8.
        is_json = _is_workflow(path)
        parsed = json.loads(content) if is_json else tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        language = "JSON" if _is_workflow(path) else "TOML"
        raise InputError(f"{path} is not valid {language}: {brief(error)}. Mend it.") from error
    if not isinstance(parsed, dict):
        raise InputError(f"{path} holds no JSON object. {way_out}")
    return parsed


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
    if _REPOSITORY.fullmatch(name) and not os.path.exists(_located(name, folder)):  # noqa: PTH110
        return hub.PREFIX + name
    return _existing(key, name, folder)
