"""How text and images become arrays, and where the files that say so are found."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qwright.graph.hub import HubFile
from qwright.graph.load import user_path
from qwright.report import InputError, brief


@dataclass(frozen=True)
class DataOptions:
    tokenizer: str | None = None  # a tokenizer.json, a folder with one, or a repository's name
    preprocessor: str | None = None  # its config, named in the same ways
    mean: Sequence[float] | None = None  # per channel, of pixels in 0..1; overrides the config
    std: Sequence[float] | None = None
    text_fields: Sequence[str] = ()  # the JSON field or the column with the text; two for a pair
    states: Mapping[str, str] = field(default_factory=dict)  # the output that feeds each input
    beside: Path | HubFile | None = None  # where to look for either file when none is named


def find_named(file: str, name: str) -> Path:
    """Return the file that `name` is, or `file` in the folder or repository that it is."""
    found = _locate(file, name)
    if isinstance(found, HubFile):
        return found.download()
    if not found.exists():
        raise InputError(f"There is no {file} in the folder {found.parent}.")
    return found


def home_of(name: str) -> Path | HubFile:
    """Return where `find_beside` finds the files that go with a named tokenizer or preprocessor."""
    found = _locate("config.json", name)
    return found if isinstance(found, HubFile) else found.parent


def _locate(file: str, name: str) -> Path | HubFile:
    path = user_path(name)
    if path.exists():
        return path / file if path.is_dir() else path
    if (remote := HubFile.meant_by(str(name), file)) is not None:
        return remote
    raise InputError(f"{name} does not exist. Name a {file}, its folder or its repository.")


def find_beside(file: str, model: Path | HubFile | None) -> Path | None:
    """Repositories keep the model in onnx/, and these files at the top."""
    if isinstance(model, HubFile):
        for candidate in dict.fromkeys([model.sibling(file), replace(model, file=file)]):
            with contextlib.suppress(InputError):
                if (path := candidate.download()).is_file():
                    return path
    elif model is not None:
        folder = model.absolute()
        for place in [folder, folder.parent] if folder.name == "onnx" else [folder]:
            if (place / file).is_file():
                return place / file
    return None


def read_config(model: Path | HubFile | None) -> dict[str, Any]:
    """Return the config.json beside a model. Any program may own that name, so none is an error."""
    if (path := find_beside("config.json", model)) is not None:
        with contextlib.suppress(InputError):
            return read_json(path, "a config")
    return {}


def read_json(path: Path, what: str) -> dict[str, Any]:
    """Return the object in a JSON file, which messages call `what`."""
    try:
        content = json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path} as {what}: {brief(error)}.") from error
    if not isinstance(content, dict):
        raise InputError(f"Cannot read {path} as {what}: it holds no JSON object.")
    return content
