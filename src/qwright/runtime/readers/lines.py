"""The texts in a plain or JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path

from qwright.report import InputError, brief


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each text that is not blank, after what messages call it."""
    not_utf8 = f"{path} is not UTF-8 text"
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if "\0" in line:  # UTF-16 can pass for UTF-8
                    raise InputError(f"{not_utf8}: line {number} holds a NUL. Save it as UTF-8.")
                origin, text = f"line {number} of {path}", line.strip()
                if text and path.suffix.lower() in (".jsonl", ".ndjson"):
                    text = _text_of(text, origin)
                if text.strip():
                    yield origin, text
    except UnicodeDecodeError as error:
        raise InputError(f"{not_utf8}. Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {brief(error)}.") from error


def _text_of(line: str, origin: str) -> str:
    way_out = 'Each line is a JSON string, or an object with a "text" field.'
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {origin}: {brief(error)}. {way_out}") from error
    if isinstance(record, dict):
        strings = [field for field in record.values() if isinstance(field, str)]
        record = record.get("text", strings[0] if len(strings) == 1 else None)
    if not isinstance(record, str):
        raise InputError(f"Cannot tell what the text is in {origin}. {way_out}")
    return record
