"""The texts in a CSV or TSV file, whose first row names the columns."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from qwright.report import InputError, brief
from qwright.runtime.readers.records import WAY_OUT, Texts, text_fields

MAX_CELLS = 20_000_000

_DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"  # a lone column's commas are not quoted where the delimiter is a semicolon
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?%?|true|false|nan|", re.IGNORECASE)


def read_table(
    path: Path, lines: list[str], asked: Sequence[str], note: Callable[[str], None]
) -> Iterator[tuple[str, str, Texts]]:
    """Yield what messages call each row, the name of its text's column, and its texts."""
    previous = csv.field_size_limit(2**31 - 1)  # the file's own limits apply
    try:
        rows = _rows(path, lines)
    finally:
        csv.field_size_limit(previous)
    if not rows:
        return
    (_, header), *rows = rows
    header = [name.strip() for name in header]
    worded: set[int] = set()
    for number, row in rows:
        if any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"Line {number} of {path} has {len(row)} cells, and the first row has"
                f" {len(header)}. Start with the columns' names, and put texts in double quotes."
            )
        worded |= {i for i, cell in enumerate(row) if not _NUMBER.fullmatch(cell.strip()[:100])}
    strings = [name for index, name in enumerate(header) if index in worded]
    names = text_fields(header, strings, asked, f"the first row of {path}", note)
    if twice := [name for name in names if header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0][:40]!r}. Rename one.")
    if not asked and len(names) == 1 and not re.fullmatch(r"[\w.-]{1,40}", names[0]):
        raise InputError(
            f"{path} starts with {names[0][:40]!r}, which may be a text or a title. Its first row"
            f" must name the columns. {WAY_OUT}"
        )
    columns = [header.index(name) for name in names]
    for number, row in rows:
        texts = tuple(row[column].strip() if column < len(row) else "" for column in columns)
        yield f"line {number} of {path}", names[0], texts


def _rows(path: Path, lines: list[str]) -> list[tuple[int, list[str]]]:
    """Return the rows that are not blank, each after the number of its first line."""
    start = next((index for index, line in enumerate(lines) if line.strip()), None)
    if start is None:
        return []
    if stated := re.fullmatch(r'"?sep=([^"\n])"?\n', lines[start]):  # Excel's own hint
        delimiter, start = stated[1], start + 1
    else:
        names = re.sub(r'"[^"]*"', "", lines[start])
        is_tsv = path.suffix.lower() == ".tsv" and "\t" in names
        delimiter = "\t" if is_tsv else max(_NO_DELIMITER + _DELIMITERS, key=names.count)
    if sum(line.count(delimiter) + 1 for line in lines) > MAX_CELLS:
        raise InputError(f"{path} is past the limit of {MAX_CELLS:,} cells. Give a part of it.")
    try:
        return _parse(path, lines, start, delimiter, csv.QUOTE_MINIMAL)
    except InputError:
        if path.suffix.lower() != ".tsv":
            raise
        # Spreadsheets quote a TSV's cells. In data sets such as GLUE a quote is only a character.
        return _parse(path, lines, start, delimiter, csv.QUOTE_NONE)


def _parse(
    path: Path, lines: list[str], start: int, delimiter: str, quoting: Literal[0, 3]
) -> list[tuple[int, list[str]]]:
    reader = csv.reader(
        lines[start:], delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    rows, number = [], start + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append((number, row))
            number = start + reader.line_num + 1
    except csv.Error as error:
        cause = brief(error).replace("' '", "a delimiter")
        raise InputError(
            f"Cannot read line {number} of {path}: {cause}."
            ' Close each quote, and write a quote inside a text as "".'
        ) from error
    return rows
