"""`Call`: one node as a shape rule sees it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import onnx_ir as ir

from qwright.shapes.dim import Dim, Size, at_most, bounds, equal, maximum, newest, substitute
from qwright.shapes.facts import MAX_INTEGERS, Fact, Pattern, Shape, shape_text

if TYPE_CHECKING:
    from qwright.shapes.engine import Engine, Scope


class Unknown(Exception):
    """The rule needs something that is not known before the model runs."""


class Contradiction(Exception):
    """No run can get past this node."""


class Call:
    __slots__ = ("attributes", "engine", "inputs", "node", "scope")

    def __init__(
        self,
        node: ir.Node,
        inputs: list[Fact | None],
        attributes: Mapping[str, ir.Attr],
        scope: "Scope",
        engine: "Engine",
    ) -> None:
        self.node, self.inputs, self.attributes = node, inputs, attributes
        self.scope, self.engine = scope, engine

    @property
    def opset(self) -> int:
        return self.scope.opsets.get(self.node.domain, 1)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def __getitem__(self, index: int) -> Fact:
        fact = self.inputs[index] if index < len(self.inputs) else None
        if fact is None:
            raise Contradiction(f"it lacks its input {index}")
        return fact

    def attribute(self, name: str, default: Any = None) -> Any:
        found = self.attributes.get(name)
        return default if found is None else found.value

    def shape(self, index: int = 0, rank: int | None = None) -> Shape:
        """An input's shape. Where the operator fixes its `rank`, that is known in any case."""
        shape = self[index].shape
        if shape is None:
            if rank is None:
                raise Unknown
            return tuple(self.engine.fresh(self.node) for _ in range(rank))
        if rank is not None and len(shape) != rank:
            raise Contradiction(f"its input {index} must have rank {rank}")
        return cast(Shape, shape)  # the engine has put symbols in all the gaps

    def shapes(self) -> list[Shape]:
        return [self.shape(index) for index in range(len(self.inputs)) if self.has(index)]

    def items(self, index: int, attribute: str = "", default: Any = None) -> list[Any]:
        """The elements of a small input, None for those unknown. Older opsets give some as an
        `attribute`, and `default` stands for an omitted one.
        """
        if attribute in self.attributes:
            given = self.attribute(attribute)
            return list(given) if isinstance(given, Sequence) else [given]
        if not self.has(index) and default is not None:
            return list(default)
        if (values := self[index].values) is not None:
            return list(values.flat)
        match self.shape(index):
            case ():
                return [None]
            case (int(count),) if count <= MAX_INTEGERS:
                return [None] * count
        raise Unknown

    def item(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """The one element of an input, or None."""
        if attribute not in self.attributes and self.has(index) and self[index].values is None:
            return None
        return self.items(index, attribute, None if default is None else [default])[0]

    def integers(self, index: int, attribute: str = "", default: Any = None) -> list[int]:
        items = self.items(index, attribute, default)
        if not all(type(item) is int for item in items):
            raise Unknown
        return items

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            raise Contradiction(f"axis {axis} is out of range for rank {rank}")
        return axis % rank

    def same(self, first: Size, *others: Size) -> Size:
        """The plainest of several sizes that every run has equal."""
        for other in others:
            if other != first:
                if equal(first, other) is False:
                    raise Contradiction(f"{first} and {other} must be equal")
                first = min(first, other, key=lambda s: (newest(s), type(s) is Dim, len(str(s))))
        return first

    def is_nonnegative(self, size: Size) -> bool:
        return bounds(size)[0] >= 0 or size in self.scope.lengths or bool(at_most(0, size))

    def assuming(self, assumption: str, size: Size) -> Size | None:
        """`size`, if the engine may make assumptions."""
        return size if self.engine.assume(self.node, assumption) else None

    def broadcast(self, *shapes: Pattern) -> tuple[Size | None, ...]:
        result = tuple(shapes[0])
        for shape in shapes[1:]:
            if (other := tuple(shape)) != result and other:
                rank = max(len(result), len(other))
                padded = [(1,) * (rank - len(s)) + s for s in (result, other)]
                try:
                    result = tuple(map(self._broadcast, *padded))
                except Contradiction:
                    both = f"{shape_text(result)} and {shape_text(other)}"
                    raise Contradiction(f"{both} do not broadcast") from None
        return result

    def _broadcast(self, a: Size | None, b: Size | None) -> Size | None:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if a is None or b is None:
            known = b if a is None else a
            return None if known is None or _may_be_one(known) else known
        if not (_may_be_one(a) or _may_be_one(b)) or equal(a, b):
            return self.same(a, b)
        for winner, loser in ((a, b), (b, a)):
            if not _may_be_one(winner) or _is_one_whenever(loser, winner):
                return winner
        if (known := self.engine.broadcast_of(a, b)) is not None:
            return known
        first, second = sorted((a, b), key=str)
        larger = self.assuming(f"{first} and {second} are never 0 and 1", maximum(a, b))
        return self.engine.note_broadcast(
            a, b, self.engine.fresh(self.node) if larger is None else larger
        )


def _may_be_one(size: Size) -> bool:
    if isinstance(size, int):
        return size == 1
    return equal(size, 1) is not False and all((size % k) != 0 for k in (2, 3, 5))


def _is_one_whenever(size: Size, other: Size) -> bool:
    """As `min(512, n)` is whenever `n` is, so that the two broadcast to `n`."""
    atom = size.atom if isinstance(size, Dim) else None
    if atom is not None and atom.kind == "min" and other in atom.operands:
        return all(operand == other or at_most(1, operand) for operand in atom.operands)
    symbol = other.atom if isinstance(other, Dim) else None
    return (
        symbol is not None and symbol.kind == "symbol" and substitute(size, {symbol.name: 1}) == 1
    )
