"""An option of Olive's, what qwright does about it, and the reading of a JSON object by such."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pydantic

from qwright.pipeline.recipes.olive.findings import Findings, nearest, setting, shown
from qwright.report import brief

Json = dict[str, Any]


@dataclass(frozen=True)
class Becomes:
    """The value goes to a key of the recipe: as it is, or through `values`, which lists all."""

    key: str
    values: Mapping[Any, Any] | None = None
    notes: Mapping[Any, str] = field(default_factory=dict)  # for values that are only approached


@dataclass(frozen=True)
class OwnWay:
    """qwright does as `how` says. That gets a note, unless the value is `same`, or not set."""

    how: str
    same: Sequence[object] = ()


@dataclass(frozen=True)
class Refused:
    """Any value but those `honoured` stops the workflow."""

    why: str
    honoured: Sequence[object] = ()


@dataclass(frozen=True)
class Read:
    """Code acts on it, as `how` tells the manual, unless it is none of the `choices`."""

    how: str
    choices: Sequence[object] | None = None


@dataclass(frozen=True)
class Holds:
    """A table of further options. One that is also set outside it loses, unless this `wins`."""

    options: Sequence["Option"]
    wins: bool = False


@dataclass(frozen=True)
class Option:
    name: str
    kind: Any  # a type, to which the value is converted as leniently as Olive does
    default: Any
    treatment: Becomes | OwnWay | Refused | Read | Holds
    aliases: Sequence[str] = ()  # in other releases


@dataclass
class Reading:
    values: Json = field(default_factory=dict)  # of every option, given or not
    given: set[str] = field(default_factory=set)
    keys: Json = field(default_factory=dict)  # for the recipe


def unread(names: str, treatment: OwnWay) -> list[Option]:
    """Options whose values qwright never looks at."""
    return [Option(name, Any, None, treatment) for name in names.split()]


def flattened(given: Json, nest: str = "config") -> Json:
    """Older workflows keep an object's keys under `nest`. Where both have a key, those win."""
    if not isinstance(inner := given.get(nest) or {}, dict):
        return given  # and `nest` is refused, as a key that nothing reads
    return {key: value for key, value in given.items() if key != nest} | inner


def read(given: Json, options: Sequence[Option], findings: Findings) -> Reading:
    found, reading = _gather(given, options, findings), Reading()
    inner = [o for outer in options if isinstance(t := outer.treatment, Holds) for o in t.options]
    outer_names = {option.name for option in options}
    for option in (*options, *(o for o in inner if o.name not in outer_names)):
        name, value = found.get(option.name, (option.name, option.default))
        reading.values[option.name] = value
        if option.name in found:
            reading.given.add(option.name)
        if value is not None and not _treat(option, name, value, reading.keys, findings):
            reading.values[option.name] = option.default  # so that the rest can still be judged
    return reading


def _gather(
    given: Json, options: Sequence[Option], findings: Findings, path: str = ""
) -> dict[str, tuple[str, Any]]:
    """Each option that is set: the name it was given by, and its value."""
    known = {name: option for option in options for name in (option.name, *option.aliases)}
    found: dict[str, tuple[str, Any]] = {}
    for key, value in given.items():
        name = path + key
        if (option := known.get(key)) is None:
            findings.refuse(name, f"qwright knows no such option{nearest(key, known)}")
        elif _is_searched(value):
            findings.refuse(name, "qwright does not search, so give one value")
        elif value != "DEFAULT_VALUE":
            try:
                found[option.name] = name, _adapter(option.kind).validate_python(value)
            except pydantic.ValidationError as error:
                if value is not None:
                    fault = brief(ValueError(error.errors()[0]["msg"]))
                    findings.refuse(setting(name, value), fault.replace("Input", "this", 1))
    for option in options:
        if isinstance(holds := option.treatment, Holds) and option.name in found:
            name, table = found[option.name]
            inner = _gather(table, holds.options, findings, f"{name}.")
            for both in inner.keys() & found.keys():
                loser, winner = (found, inner) if holds.wins else (inner, found)
                findings.note(loser[both][0], f"{winner[both][0]} overrides it")
            found = found | inner if holds.wins else inner | found
    return found


def _is_searched(value: object) -> bool:
    is_range = isinstance(value, dict) and value.get("olive_parameter_type") == "SearchParameter"
    return is_range or value == "SEARCHABLE_VALUES"


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def _treat(option: Option, name: str, value: Any, keys: Json, findings: Findings) -> bool:
    """Returns whether the value is one that qwright can act on."""
    subject, is_set = setting(name, value), value not in ([], {})
    match option.treatment:
        case Becomes(_, choices) | Read(_, choices) if choices and value not in choices:
            findings.refuse(subject, f"qwright has only {', '.join(map(shown, choices))}")
            return False
        case Becomes(key, values, notes):
            keys[key] = value if values is None else values[value]
            if value in notes:
                findings.note(subject, notes[value])
        case OwnWay(how, same) if is_set and value not in same:
            findings.note(subject, how)
        case Refused(why, honoured) if is_set and value not in honoured:
            findings.refuse(subject, why)
            return False
    return True
