"""Which of a folder's files are the data."""

import enum
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from qwright.report import InputError, brief, counted, listed
from qwright.runtime.readers.fitting import Fitter


class Kind(enum.Enum):
    """Each value matches the names of such files."""

    PROTOS = r"input_\d+\.pb"
    IMAGES = r"(?i).*\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|p[bgp]m)"
    ARRAYS = r"(?i).*\.np[yz]"
    SOUND = r"(?i).*\.(wave?|flac|mp3|og[ga]|opus)"
    TEXT = r"(?i).*\.(txt|text|jsonl|ndjson|csv|tsv)"


def kind_of(file: Path) -> Kind | None:
    return next((kind for kind in Kind if re.fullmatch(kind.value, file.name)), None)


def data_files(folder: Path, fitter: Fitter) -> tuple[Kind, list[Path]]:
    """The files of the commonest kind. Text in a folder is taken for labels or a README."""
    try:
        files = list(_walk(folder, set()))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {brief(error)}.") from error
    kinds = {file: None if file.name.startswith(".") else kind_of(file) for file in files}
    counts: Counter[Kind | None] = Counter(
        kind for kind in kinds.values() if kind not in (None, Kind.TEXT)
    )
    if not counts:
        raise InputError(
            f"There are no images, recordings, .npz, .npy or input_N.pb files in {folder}."
            " For text, name the file itself."
        )
    chosen = max(Kind, key=lambda kind: counts[kind])
    strays = [
        str(file.relative_to(folder))
        for file in files
        if kinds[file] is not chosen and not re.fullmatch(r"output_\d+\.pb", file.name)
    ]
    if strays:
        fitter.note(f"Skipped {counted(len(strays), 'stray file')} in {folder}: {listed(strays)}.")
    return chosen, [file for file in files if kinds[file] is chosen]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # links may form a loop
    for entry in sorted(folder.iterdir(), key=_natural):
        if not entry.is_dir() or entry.name.startswith("."):
            yield entry
        elif entry.resolve() not in seen:
            yield from _walk(entry, seen)


def _natural(path: Path) -> tuple[list[int | str], str]:
    """2.png comes before 10.png."""
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path.name
