"""A path in a recipe that may have been written on Windows."""

import os
import re
from pathlib import Path

from qwright.pipeline.recipes.parsing import BACKSLASH_ADVICE

_ESCAPED = re.compile("[\x00-\x1f\x85\u2028\u2029]")  # what "out\new" or "a\tiny" is read as
_ON_A_DRIVE = re.compile(r"[A-Za-z]:[\\/]|\\\\")


def portable(name: str, *folders: Path) -> str:
    """Return `name` with slashes for backslashes, unless one of the folders has it as it is.

    Raises `ValueError`, with a clause that gives the cause, if it can be no path here.
    """
    if any(os.path.lexists(folder / name) for folder in folders):
        return name
    if found := _ESCAPED.search(name):
        advice = BACKSLASH_ADVICE.rstrip(".")
        raise ValueError(f"this holds the control character {found[0]!r}. {advice}")
    if os.name != "nt" and _ON_A_DRIVE.match(name):
        raise ValueError("this is on a Windows drive or share, so give a path on this machine")
    return name.replace("\\", "/")
