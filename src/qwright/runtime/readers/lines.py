"""The texts in a plain, JSON Lines, CSV or TSV file."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from qwright.report import InputError, brief
from qwright.runtime.readers.records import Chat, Texts, content_of
from qwright.runtime.readers.tables import read_table

MAX_LINES = 250_000
MAX_LINE_CHARACTERS = 10_000_000
MAX_CHARACTERS = 250_000_000
_MOST_NOTES = 8  # each line of a file may have other fields


def read_lines(
    path: Path, note: Callable[[str], None], fields: Sequence[str] = ()
) -> Iterator[tuple[str, Texts | Chat]]:
    """Yield each text, pair or chat that is not blank, after what messages call it."""
    if len(fields) > 2:
        raise InputError(f"--text-field is given {len(fields)} times. Give one, or two for a pair.")
    notes: set[str] = set()

    def note_some(text: str) -> None:
        if len(notes) < _MOST_NOTES:
            notes.add(text)
            note(text)

    for origin, content in _contents(path, fields, note_some):
        if isinstance(content, Chat) or any(text.strip() for text in content):
            yield origin, content


def _contents(
    path: Path, fields: Sequence[str], note: Callable[[str], None]
) -> Iterator[tuple[str, Texts | Chat]]:
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        for origin, name, texts in read_table(path, list(_lines(path)), fields, note):
            is_chat = name == "messages" and len(texts) == 1 and texts[0].startswith("[")
            yield (
                origin,
                content_of(_json(texts[0], origin), (), origin, note) if is_chat else texts,
            )
        return
    is_json = suffix in (".jsonl", ".ndjson")
    if fields and not is_json:
        note(f"{path} has no fields, so --text-field was ignored for it.")
    for number, line in enumerate(_lines(path), 1):
        if text := line.strip():
            origin = f"line {number} of {path}"
            yield (
                origin,
                content_of(_json(text, origin), fields, origin, note) if is_json else (text,),
            )


def _lines(path: Path) -> Iterator[str]:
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
                yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{not_utf8}. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {brief(error)}.") from error


def _json(text: str, origin: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"Cannot read {origin}: {brief(error)}. Write one JSON value on each line."
        ) from error
