"""How text and images become arrays, and where the files that say so are found."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qwright.graph.hub import PREFIX, HubFile
from qwright.graph.load import user_path
from qwright.report import InputError


@dataclass(frozen=True)
class DataOptions:
    tokenizer: str | None = None  # a tokenizer.json, a folder with one, or a repository's name
    preprocessor: str | None = None  # a preprocessor_config.json, named in the same ways
    mean: Sequence[float] | None = None  # per channel, of pixels in 0..1; overrides the config
    std: Sequence[float] | None = None
    beside: Path | HubFile | None = None  # where to look for either file when none is named


def find_named(file: str, name: str) -> Path:
    path = user_path(name)
    if path.is_dir():
        if not (path / file).is_file():
            raise InputError(f"There is no {file} in the folder {path}.")
        return path / file
    if path.exists():
        return path
    name = str(name)
    match = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@([^/]+))?/?", name.removeprefix(PREFIX))
    if match and not name.endswith(".json"):
        return HubFile(match[1], match[2], file).download()
    if name.startswith(PREFIX):
        return HubFile.named(name).download()
    raise InputError(f"{name} does not exist. Name a {file}, its folder or its repository.")


def find_beside(file: str, model: Path | HubFile | None) -> Path | None:
    """Repositories keep the model in onnx/, and these files at the top."""
    if isinstance(model, HubFile):
        for candidate in dict.fromkeys([model.sibling(file), replace(model, file=file)]):
            with contextlib.suppress(InputError):
                return candidate.download()
    elif model is not None:
        folder = model.absolute()
        for place in [folder, folder.parent] if folder.name == "onnx" else [folder]:
            if (place / file).is_file():
                return place / file
    return None


def read_config(model: Path | HubFile | None) -> dict[str, Any]:
    """Return the config.json beside a model. Any program may own that name, so none is an error."""
    if (path := find_beside("config.json", model)) is not None:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if isinstance(config := json.loads(path.read_bytes()), dict):
                return config
    return {}
