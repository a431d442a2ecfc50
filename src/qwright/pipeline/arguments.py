"""Arguments that several verbs read alike."""

import re
from collections.abc import Iterable

from qwright.report import InputError


def names(given: str | Iterable[str]) -> list[str]:
    """An option that the command line repeats may be one string in Python."""
    return [given] if isinstance(given, str) else list(given)


def pattern(option: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise InputError(
            f"{option} '{text}' is not a regular expression: {error}. Escape special characters."
        ) from error
