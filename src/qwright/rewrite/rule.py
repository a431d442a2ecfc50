"""`Rule`: a small function on a root operator, with the promise that its edit keeps."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.targets import Target

ANY_NODE = "*"
INITIALIZER = "<initializer>"  # as a root: the rule is given each initializer in place of a node


@dataclass(frozen=True)
class Declined:
    """The pattern is there, but the rule cannot prove its conditions."""

    reason: str
    opset: int = 0  # the one that would let the rule fire
    is_offer: bool = False  # the reason names a rule to allow, and so is a note of the report


def needs_opset(op_type: str, since: int) -> Declined:
    return Declined(f"{op_type} needs --opset {since} or later", since)


Outcome: TypeAlias = Declined | None
"""A rule returns None both when it has edited and when its pattern is not there."""

Body = TypeVar("Body", bound=Callable[[Any, Editor], Outcome])


@dataclass(frozen=True)
class Rule:
    name: str
    roots: tuple[str, ...]
    fidelity: Fidelity
    summary: str
    apply: Callable[[Any, Editor], Outcome]
    on_request: bool  # it loses accuracy, or changes the format or interface: it waits for --allow
    changes_interface: bool = False
    is_needed_by: Callable[[Target], bool] | None = None  # there it does not wait for --allow
    waits: bool = False  # until no other rule fires, nor one that waits and comes before it
    builds_on: tuple[str, ...] = ()  # the rules that are allowed with it


REGISTRY: dict[str, Rule] = {}


def runs_only_units(target: Target) -> bool:
    """As `needed_by`: a node there must have a DQ before each input and a Q after each output."""
    return target.quantizes_every_tensor


def rule(
    roots: str | Iterable[str],
    fidelity: Fidelity,
    *,
    on_request: bool = False,
    changes_interface: bool = False,
    needed_by: Callable[[Target], bool] | None = None,
    waits: bool = False,
    builds_on: tuple[str, ...] = (),
) -> Callable[[Body], Body]:
    """Register a function as a rule. Its name and its docstring's first line are what users see."""

    def register(body: Body) -> Body:
        name = body.__name__.replace("_", "-")
        REGISTRY[name] = Rule(
            name,
            (roots,) if isinstance(roots, str) else tuple(sorted(roots)),
            fidelity,
            (inspect.getdoc(body) or "").partition("\n")[0],
            body,
            on_request or changes_interface or fidelity is Fidelity.LOSSY,
            changes_interface,
            needed_by,
            waits,
            builds_on,
        )
        return body

    return register
