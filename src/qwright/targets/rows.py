"""The language of the tables: a `Row` for each operator, and a `Limit` for each thing it dislikes.

    Limit("the pads are computed", when(constant(1).among(False)), mend=OPTIMIZE)

Types go by NumPy's names. A limit only describes, and the checker looks each trait up in a model.
"""

import enum
import math
from collections.abc import Container
from dataclasses import dataclass

# Commands that mend a model. The checker fills in the target.
OPTIMIZE = "qwright optimize --target {target}"
REQUANTIZE = "qwright quantize --target {target}, on the float model"

OUTPUT = -1  # in place of an input's index: the first output


class Effect(enum.StrEnum):
    """What comes of breaking a limit."""

    FALLS_BACK = "falls-back"
    FAILS = "fails"  # the model does not load
    WRONG = "wrong"
    RISKY = "risky"  # wrong on some inputs or machines
    SLOW = "slow"


class Aspect(enum.Enum):
    ATTRIBUTE = enum.auto()
    AXES_FROM_END = enum.auto()
    CODES = enum.auto()
    CONSTANT = enum.auto()
    GRANULARITY = enum.auto()
    GIVEN = enum.auto()
    OUTPUTS = enum.auto()
    PATTERN = enum.auto()
    RANK = enum.auto()
    SHARED = enum.auto()
    SYMMETRIC = enum.auto()
    TYPE = enum.auto()
    VALUES = enum.auto()


@dataclass(frozen=True)
class _Between:
    low: float
    high: float

    def __contains__(self, value: object) -> bool:
        return isinstance(value, int | float) and self.low < value < self.high


@dataclass(frozen=True)
class Trait:
    """Something to read off a node. A list has several values, and an omitted input has none."""

    aspect: Aspect
    of: int | str  # an input's index or an attribute's name
    default: object = None

    def among(self, *values: object) -> "Condition":
        return Condition(self, values, True)

    def outside(self, *values: object) -> "Condition":
        return Condition(self, values, False)

    def below(self, bound: int) -> "Condition":
        return Condition(self, _Between(-math.inf, bound), True)

    def above(self, bound: int) -> "Condition":
        return Condition(self, _Between(bound, math.inf), True)


@dataclass(frozen=True)
class Condition:
    """It holds if any of the trait's values is in `values` or, if not `inside`, out of them."""

    trait: Trait
    values: Container[object]
    inside: bool


def attribute(name: str, default: object = None) -> Trait:
    return Trait(Aspect.ATTRIBUTE, name, default)


def axis_from_end(name: str, default: int) -> Trait:
    """An attribute that names an axis of the first input, with -1 for the last."""
    return Trait(Aspect.AXES_FROM_END, name, default)


def codes(index: int) -> Trait:
    """The type that the input is dequantized from, or "none"."""
    return Trait(Aspect.CODES, index)


def constant(index: int) -> Trait:
    """Whether the input is known once the runtime has folded constants."""
    return Trait(Aspect.CONSTANT, index)


def dtype(index: int) -> Trait:
    return Trait(Aspect.TYPE, index)


def granularity(index: int) -> Trait:
    """Of its scales: "tensor", "axis" or "block". A weight's axis is "channel" or "summed"."""
    return Trait(Aspect.GRANULARITY, index)


def given(index: int) -> Trait:
    return Trait(Aspect.GIVEN, index)


def outputs() -> Trait:
    """How many of them the node names."""
    return Trait(Aspect.OUTPUTS, 0)


def matches(pattern: str) -> Trait:
    """Whether the node and its neighbours form one of the checker's `PATTERNS`, such as "unit"."""
    return Trait(Aspect.PATTERN, pattern)


def rank(index: int) -> Trait:
    return Trait(Aspect.RANK, index)


def shared(index: int) -> Trait:
    """Whether several operators read these codes."""
    return Trait(Aspect.SHARED, index)


def symmetric(index: int) -> Trait:
    """Whether a quantized input's zero points all lie in the middle of its codes."""
    return Trait(Aspect.SYMMETRIC, index)


def values(index: int) -> Trait:
    """The elements of a small constant input."""
    return Trait(Aspect.VALUES, index)


def when(*conditions: Condition) -> tuple[Condition, ...]:
    return conditions


@dataclass(frozen=True)
class Limit:
    """A node breaks it if all of its conditions hold."""

    reason: str
    conditions: tuple[Condition, ...]
    effect: Effect = Effect.FALLS_BACK
    mend: str | None = None


@dataclass(frozen=True)
class Row:
    types: frozenset[str]  # of plain tensors
    codes: frozenset[str] = frozenset()  # of a node unit's activations
    limits: tuple[Limit, ...] = ()
    typed_by: int = 0  # the input that `types` speaks of
    refusal: Effect = Effect.FALLS_BACK  # what comes of any other type or codes


def rows(
    operators: str,
    types: str,
    *limits: Limit,
    codes: str = "",
    typed_by: int = 0,
    refusal: Effect = Effect.FALLS_BACK,
) -> dict[str, Row]:
    """The same row for several operators. Each text is a list of names, set apart by spaces."""
    row = Row(frozenset(types.split()), frozenset(codes.split()), limits, typed_by, refusal)
    return dict.fromkeys(operators.split(), row)
