"""From a recipe's file to its keys: TOML, or an Olive workflow's JSON or YAML."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from qwright.report import InputError, brief

LARGEST = 1 << 22  # bytes. Anything bigger is likely the model, given by mistake.
_WORKFLOW_LANGUAGES = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}
_WAY_OUT = "Give a recipe's .toml file, or an Olive workflow's .json or .yaml."
BACKSLASH_ADVICE = "A backslash in double quotes begins an escape, so write paths with /."
# For a file that does not parse: what its faulty line holds, and the way out.
_ADVICE = {
    "^```": "Remove the Markdown fence around it.",
    "\r.": "Save it with LF or CRLF at the ends of its lines.",
    "[\u2018\u2019\u201c\u201d]": "Replace its curly quotes with straight ones.",
    "[\xa0\u200b]": "Replace its non-breaking or zero-width spaces with plain ones.",
    r'"[^"]*\\': BACKSLASH_ADVICE,
}
_ADVICE_FOR = {
    "JSON": {r"(^|\s)(//|/\*|#)": "JSON has no comments, so remove it."},
    "YAML": {"\t": "Replace its tabs with spaces."},
    "TOML": {
        r"^\s*(\{|\w+:)": "A workflow's name has to end in .json, .yaml or .yml.",
        r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    },
}


def is_workflow(path: Path) -> bool:
    return path.suffix.lower() in _WORKFLOW_LANGUAGES


def parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {_WAY_OUT}") from error
    if len(content) > LARGEST or path.suffix.lower() in (".onnx", ".onnxtxt"):
        raise InputError(f"{path} is no recipe. {_WAY_OUT}")
    language = _WORKFLOW_LANGUAGES.get(path.suffix.lower(), "TOML")
    try:
        parsed = _load(content, language)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        fault = brief(error)
        advice = _advice(content, fault, language)
        raise InputError(f"{path} is not valid {language}: {fault}. {advice}") from error
    if not isinstance(parsed, dict):
        kind = "YAML mapping" if language == "YAML" else "JSON object"
        raise InputError(f"{path} holds no {kind}. {_WAY_OUT}")
    return parsed


def _load(content: bytes, language: str) -> Any:
    """json and yaml know the byte order marks, and TOML is UTF-8."""
    if language == "YAML":
        from qwright.pipeline.recipes.yaml_loading import load_yaml

        return load_yaml(content, LARGEST)
    return json.loads(content) if language == "JSON" else tomllib.loads(content.decode("utf-8-sig"))


def _advice(content: bytes, fault: str, language: str) -> str:
    """Name the likely cause, which a parser's own message seldom does."""
    if b"\0" in content:
        return "Save it as UTF-8, and mend it if this stays."
    if not content.strip():
        return "The file is empty."
    if language == "JSON" and re.search(rb",\s*[]}]", content):
        return "JSON allows no comma before a closing bracket."
    place = re.search(r"line (\d+)", fault)
    lines = content.decode("utf-8-sig", "replace").split("\n")
    line = "".join(lines[int(place[1]) - 1 : int(place[1])])[:1000] if place else ""
    causes = (_ADVICE | _ADVICE_FOR[language]).items()
    return next((advice for cause, advice in causes if re.search(cause, line)), "Mend it.")
