"""Where shape rules and value rules are registered, by operator name."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

from qwright.graph.operators import MICROSOFT
from qwright.shapes.call import Call
from qwright.shapes.dim import Size
from qwright.shapes.facts import Fact

Output: TypeAlias = tuple[Size | None, ...] | Fact | None
Outputs: TypeAlias = Output | list[Output]
"""A tuple is one output's shape, and None an unknown one. Several outputs come in a list."""

TypeSource: TypeAlias = int | ir.DataType | Callable[[Call], ir.DataType | None]
"""An output has the type of the input with this index, this type, or the one that this finds."""

Body = TypeVar("Body", bound=Callable[..., Any])


@dataclass(frozen=True)
class ShapeRule:
    infer: Callable[[Call], Outputs]
    types: Sequence[TypeSource] | None  # the last serves all further outputs


SHAPE_RULES: dict[tuple[str, str], ShapeRule] = {}
VALUE_RULES: dict[tuple[str, str], Callable[[Call, Fact], Any]] = {}


def infers(
    operators: str | Iterable[str],
    types: TypeSource | Sequence[TypeSource] | None = None,
    *,
    domain: str = "",
) -> Callable[[Body], Body]:
    """Register a rule for the operators named, split at spaces.

    Without `types`, a standard operator's come from its schema.
    """
    sources = types if types is None or isinstance(types, Sequence) else [types]

    def register(body: Body) -> Body:
        for name in _names(operators):
            SHAPE_RULES[domain, name] = ShapeRule(body, sources)
        return body

    return register


def infers_contrib(
    operators: str, types: TypeSource | Sequence[TypeSource] = 0
) -> Callable[[Body], Body]:
    return infers(operators, types, domain=MICROSOFT)


def computes(operators: str | Iterable[str]) -> Callable[[Body], Body]:
    """Register what gives the values of a small first output, whose shape is known by then."""

    def register(body: Body) -> Body:
        VALUE_RULES.update({("", name): body for name in _names(operators)})
        return body

    return register


def type_attribute(name: str, default: TypeSource = ir.DataType.FLOAT) -> TypeSource:
    def find(call: Call) -> ir.DataType | None:
        stated = call.attribute(name)
        return ir.DataType(stated) if stated else resolve_type(default, call)

    return find


def type_of_optional(index: int, default: TypeSource) -> TypeSource:
    return lambda call: call[index].dtype if call.has(index) else resolve_type(default, call)


def resolve_type(source: TypeSource, call: Call) -> ir.DataType | None:
    if isinstance(source, ir.DataType):
        return source
    if isinstance(source, int):
        fact = call.inputs[source] if source < len(call.inputs) else None
        return None if fact is None else fact.dtype
    return source(call)


def _names(operators: str | Iterable[str]) -> Iterable[str]:
    return operators.split() if isinstance(operators, str) else operators
