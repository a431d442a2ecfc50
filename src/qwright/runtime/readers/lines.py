"""The texts in a plain or JSON Lines file."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from qwright.report import InputError, brief, listed

MAX_LINES = 250_000
MAX_LINE_CHARACTERS = 10_000_000
MAX_CHARACTERS = 250_000_000

# The last word of the name of a field that describes a text, and is not one.
_METADATA = re.compile(
    "(doc|[dgpqsu]|gu|uu)?id|idx|index|key|hash|ur[il]|path|file(name)?|image|audio"
    "|label|class|category|type|split|lang(uage)?|date|time(stamp)?"
)
_WAY_OUT = 'Each line is a JSON string, or an object with a "text" field.'


def read_lines(path: Path, note: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """Yield each text that is not blank, after what messages call it."""
    for origin, text in _lines(path):
        if text and path.suffix.lower() in (".jsonl", ".ndjson"):
            text = _text_of(text, origin, note)
        if text.strip():
            yield origin, text


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    not_utf8, total = f"{path} is not UTF-8 text", 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(
                iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1
            ):
                if "\0" in line:  # UTF-16 can pass for UTF-8
                    raise InputError(f"{not_utf8}: line {number} holds a NUL. Save it as UTF-8.")
                if len(line.rstrip("\n")) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"Line {number} of {path} is past the limit of {MAX_LINE_CHARACTERS:,}"
                        " characters. Put each text on a line of its own."
                    )
                if number > MAX_LINES or (total := total + len(line)) > MAX_CHARACTERS:
                    raise InputError(
                        f"{path} is past the limit of {MAX_LINES:,} lines or {MAX_CHARACTERS:,}"
                        " characters. Give a part of it: a few hundred texts are enough."
                    )
                yield f"line {number} of {path}", line.strip()
    except UnicodeDecodeError as error:
        raise InputError(f"{not_utf8}. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {brief(error)}.") from error


def _text_of(line: str, origin: str, note: Callable[[str], None]) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {origin}: {brief(error)}. {_WAY_OUT}") from error
    fields = ""
    if isinstance(record, dict) and record:
        fields = ", which has " + listed(repr(name[:40]) for name in record)
        if (name := _text_field(record)) not in (None, "text"):
            note(f"The texts were taken from the field {name!r}.")
        record = record.get(name)
    if not isinstance(record, str):
        raise InputError(f"Cannot tell what the text is in {origin}{fields}. {_WAY_OUT}")
    return record


def _text_field(record: dict[str, Any]) -> str | None:
    """Return `text`, or else the one field with a string that is no id, label or the like."""
    if "text" in record:
        return "text"
    names = [name for name in record if name.strip().lower() == "text"] or [
        name for name, field in record.items() if isinstance(field, str) and not _is_metadata(name)
    ]
    return names[0] if len(names) == 1 else None


def _is_metadata(name: str) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name[-100:])
    return bool(words and _METADATA.fullmatch(words[-1].lower()))
