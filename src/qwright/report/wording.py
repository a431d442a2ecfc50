"""Small pieces that messages share."""

import difflib
from collections.abc import Collection, Iterable

from qwright.report.errors import InputError

UNSETTLED = "cannot settle whether"  # in the note on samples that are too few


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def listed(items: Iterable[str], limit: int = 8) -> str:
    names = list(items)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def brief(error: BaseException, limit: int = 300) -> str:
    """A dependency's message as part of one line."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def unknown_name(kind: str, name: str, known: Collection[str], way_out: str = "") -> InputError:
    nearest = difflib.get_close_matches(name, known, n=1)
    suggestion = f" Did you mean '{nearest[0]}'?" if nearest else ""
    way_out = way_out or f"Choose from: {listed(known, limit=20)}."
    return InputError(f"There is no {kind} named '{name}'.{suggestion} {way_out}")


def missing_extra(extra: str, user: str) -> InputError:
    return InputError(
        f'{user} needs the {extra} extra. In qwright\'s folder, run: pip install ".[{extra}]"'
    )
