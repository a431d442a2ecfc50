"""What the user has to know of a workflow: notes for the report, and reasons not to run it."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from qwright.report import InputError

_Subjects = dict[tuple[str, str], list[str]]  # by place and reason, so that each is said once


@dataclass(frozen=True)
class Findings:
    """A reason is a clause, without a capital or a full stop."""

    place: str = "the workflow"
    _noted: _Subjects = field(default_factory=lambda: defaultdict(list))
    _refused: _Subjects = field(default_factory=lambda: defaultdict(list))

    def at(self, place: str) -> "Findings":
        """The same findings, to be added to from another part of the workflow."""
        return replace(self, place=place)

    def note(self, subject: str, reason: str) -> None:
        self._noted[self.place, reason].append(subject)

    def refuse(self, subject: str, reason: str) -> None:
        self._refused[self.place, reason].append(subject)

    def conclude(self) -> list[str]:
        """The notes. Raises all refusals at once, so that one edit can mend the file."""
        if self._refused:
            raise InputError(" ".join([*_sentences(self._refused), "See docs/olive.md."]))
        return list(_sentences(self._noted))


def _sentences(found: _Subjects) -> Iterator[str]:
    for (place, reason), subjects in found.items():
        yield f"In {place}, {', '.join(dict.fromkeys(subjects))}: {reason}."


def shown(value: object, limit: int = 60) -> str:
    """As the workflow spells it."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def setting(name: str, value: object) -> str:
    """Without a table's contents, which may be long, or hold a token."""
    return name if isinstance(value, dict | list) else f"{name}={shown(value)}"


def nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    return f" (did you mean {close[0]}?)" if close else ""
