"""`Rule`: a small function on a root operator, with the promise that its edit keeps."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from qwright.report import Fidelity
from qwright.rewrite.editor import Editor

ANY_NODE = "*"
INITIALIZER = "<initializer>"  # as a root: the rule is given each initializer in place of a node


@dataclass(frozen=True)
class Declined:
    """The pattern is there, but the rule cannot prove its conditions."""

    reason: str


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


REGISTRY: dict[str, Rule] = {}


def rule(
    roots: str | Iterable[str],
    fidelity: Fidelity,
    *,
    on_request: bool = False,
    changes_interface: bool = False,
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
        )
        return body

    return register
