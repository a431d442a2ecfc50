"""Arguments that several verbs read alike."""

import re
from collections.abc import Iterable, Mapping, Sequence

from qwright.report import InputError
from qwright.runtime.data import DataOptions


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


def pattern(option: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise InputError(
            f"{option} '{text}' is not a regular expression: {error}. Escape special characters."
        ) from error
