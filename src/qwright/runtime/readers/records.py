"""Which fields of a JSON object or of a table's row are the text."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from qwright.report import InputError, listed


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any = None


Texts: TypeAlias = tuple[str, ...]  # one, or a pair

_PAIRS = (
    ("premise", "hypothesis"),
    *((f"{x}1", f"{x}2") for x in ("sentence", "question", "text")),
    *((f"{x}a", f"{x}b") for x in ("sentence", "text")),
    *(
        (first, second)
        for first in ("query", "question")
        for second in ("passage", "document", "doc", "context", "sentence")
    ),
)
# The last word of the name of a field that describes a text, and is not one.
_METADATA = re.compile(
    "(doc|[dgpqsu]|gu|uu)?id|idx|index|key|hash|ur[il]|path|file(name)?|image|audio"
    "|label|class|category|type|split|lang(uage)?|date|time(stamp)?"
)
WAY_OUT = "Name the field with --text-field, twice for a pair."


def text_fields(
    names: Collection[str],
    strings: Collection[str],
    asked: Sequence[str],
    origin: str,
    note: Callable[[str], None],
) -> list[str]:
    """Return the one or two of `names` with the text. `strings` are those that hold strings."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(_plain(name), []).append(name)

    def find(*wanted: str) -> list[str]:
        found = [[name] if name in names else spellings.get(_plain(name), []) for name in wanted]
        return [one[0] for one in found] if all(len(one) == 1 for one in found) else []

    if asked:
        if missing := [name for name in asked if not find(name)]:
            raise InputError(
                f"There is no {_quoted(missing)} in {origin}{_having(names)}. {WAY_OUT}"
            )
        return find(*asked)
    candidates = [name for name in strings if not _is_metadata(name)]
    chosen = find("text", "text_pair") or find("text") or find("messages")
    if not chosen:
        choices = [found for pair in _PAIRS if (found := find(*pair))]
        choices = choices or [[name] for name in candidates]
        if len(choices) != 1:
            raise _unclear(origin, names)
        chosen = choices[0]
    others = sorted(set(candidates) - set(chosen))
    if others or chosen != ["text"]:
        source = f"the field {_quoted(chosen)}"
        if len(chosen) == 2:
            source = f"the fields {_quoted(chosen[:1])} and {_quoted(chosen[1:])}, as pairs"
        rest = f", and not from {_quoted(others)}. --text-field chooses others" if others else ""
        note(f"The texts were taken from {source}{rest}.")
    return chosen


def content_of(
    record: Any, asked: Sequence[str], origin: str, note: Callable[[str], None]
) -> Texts | Chat:
    """Return what a JSON value holds."""
    if not isinstance(record, dict):
        if (content := _content(record, None, origin)) is None:
            raise InputError(
                f"Cannot tell what the text is in {origin}. Each line is a JSON string, a list of"
                ' two, or an object with a "text" field.'
            )
        return content
    strings = [name for name, field in record.items() if isinstance(field, str)]
    names = text_fields(record, strings, asked, origin, note)
    fields = [record[name] for name in names]
    if fields[1:] == [None] and _plain(names[1]) == "textpair":  # as transformers takes it
        fields.pop()
    content = _content(fields if len(fields) == 2 else fields[0], record.get("tools"), origin)
    if content is not None:
        return content
    wrong = next(name for name in names if name not in strings)
    raise InputError(
        f"Cannot tell what the text is in {origin}{_having(record)}:"
        f" {_quoted([wrong])} is no string. {WAY_OUT}"
    )


def _content(field: Any, tools: Any, origin: str) -> Texts | Chat | None:
    match field:
        case str():
            return (field,)
        case [str(first), str(second)]:
            return first, second
        case [dict(), *_]:
            if all(isinstance(one, dict) and isinstance(one.get("role"), str) for one in field):
                return Chat(field, tools)
            raise InputError(
                f'A message in {origin} has no "role". Write each as'
                ' {"role": "user", "content": "..."}.'
            )
    return None


def _unclear(origin: str, names: Collection[str]) -> InputError:
    return InputError(f"Cannot tell what the text is in {origin}{_having(names)}. {WAY_OUT}")


def _having(names: Collection[str]) -> str:
    return f", which has {_quoted(names) or 'no fields'}"


def _quoted(names: Iterable[str]) -> str:
    return listed((repr(name[:40]) for name in names), 20)


def _plain(name: str) -> str:
    """`Sentence 1` is `sentence1`."""
    return re.sub(r"[\s_-]", "", name.casefold())


def _is_metadata(name: str) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", name[-100:])
    return bool(words and _METADATA.fullmatch(words[-1].lower()))
