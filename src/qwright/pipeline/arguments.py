"""Arguments that several verbs read alike."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence

from qwright.report import InputError
from qwright.runtime.data import DataOptions
from qwright.shapes.fixing import LARGEST_SIZE


def names(given: str | Iterable[str]) -> list[str]:
    """An option that the command line repeats may be one string in Python."""
    return [given] if isinstance(given, str) else list(given)


def data_options(
    tokenizer: str | None,
    preprocessor: str | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    text_field: str | Iterable[str],
    state: Mapping[str, str] | None,
) -> DataOptions:
    if len(fields := names(text_field)) > 2:
        raise InputError("--text-field is given once, or twice for a pair.")
    return DataOptions(tokenizer, preprocessor, mean, std, fields, state or {})


def latency_sizes(given: Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(given, Mapping | None):
        raise InputError("latency_at takes sizes by name, as in {'sequence_length': 128}.")
    for name, size in (given or {}).items():
        is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if not (is_whole and 0 < size <= LARGEST_SIZE):
            raise InputError(
                f"--latency-at {name}={size!r:.40} is no size."
                f" Give a whole number from 1 to {LARGEST_SIZE:,}."
            )
    return {name: int(size) for name, size in (given or {}).items()}


def pattern(option: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise InputError(
            f"{option} '{text}' is not a regular expression: {error}. Escape special characters."
        ) from error
