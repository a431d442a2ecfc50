"""`Fact`: all that is known about one value before the model runs."""

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from qwright.kernels.formats import Array
from qwright.shapes.dim import Size, equal, newest

Shape: TypeAlias = tuple[Size, ...]
Pattern: TypeAlias = Sequence[Size | None]
"""A shape with None for each size that is not known. The engine gives those a fresh symbol."""

MAX_INTEGERS, MAX_FLOATS = 127, 16  # elements whose values are carried; weights are larger
LONGEST_EXPRESSION = 300  # characters. A longer one becomes a symbol, which keeps the time linear.
MOST_REVISITS = 1_000_000  # nodes of loop bodies and functions, which nesting could multiply


class Kind(enum.Enum):
    TENSOR = enum.auto()
    SEQUENCE = enum.auto()
    OPTIONAL = enum.auto()


@dataclass(slots=True)
class Fact:
    """`values` is an array of objects: each a size, a float, a `Ratio` or, if unknown, None.

    A sequence or an optional has an `element`, whose shape is a pattern that all its items fit,
    and may know its `length` or even its `items`.
    """

    dtype: ir.DataType | None = None
    shape: tuple[Size | None, ...] | None = None
    _values: Array | ir.TensorProtocol | None = None
    kind: Kind = Kind.TENSOR
    element: "Fact | None" = None
    items: "tuple[Fact, ...] | None" = None
    length: Size | None = None

    @staticmethod
    def of_tensor(tensor: ir.TensorProtocol) -> "Fact":
        dtype, shape = tensor.dtype, tuple(tensor.shape.numpy())
        return Fact(dtype, shape, tensor if carries_values(dtype, shape) else None)

    @staticmethod
    def of_items(items: Sequence["Fact"], dtype: ir.DataType | None = None) -> "Fact":
        element = items[0].without_values() if items else Fact(dtype)
        for item in items[1:]:
            element = join(element, item)
        known = tuple(items) if len(items) <= MAX_INTEGERS else None
        return Fact(kind=Kind.SEQUENCE, element=element, items=known, length=len(items))

    @property
    def values(self) -> Array | None:
        """A constant is read only if a rule asks."""
        if self._values is not None and not isinstance(self._values, np.ndarray):
            array = self._values.numpy()
            wide = np.float64 if self._values.dtype.is_floating_point() else np.int64
            self._values = (array if array.dtype.kind in "iu" else array.astype(wide)).astype(
                object
            )
        return self._values

    @property
    def may_have_values(self) -> bool:
        return self._values is not None

    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape or () if type(size) is int)
        return sizes if sizes == self.shape else None

    def static_values(self) -> Array | None:
        """The tensor itself, if every element is a plain number."""
        values = self.values
        if values is None or self.dtype is None:
            return None
        if not all(isinstance(item, int | float) for item in values.flat):
            return None
        return np.array(values.tolist(), self.dtype.numpy()).reshape(values.shape)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def without_values(self) -> "Fact":
        return replace(self, _values=None) if self.may_have_values else self

    def is_resolved(self) -> bool:
        """Whether its type is known, and its shape in terms of the inputs' symbols."""
        if self.kind is not Kind.TENSOR:
            parts = self.items if self.items is not None else [self.element or Fact()]
            return all(part.is_resolved() for part in parts)
        if self.dtype is None or self.shape is None:
            return False
        return all(size is not None and newest(size) == 0 for size in self.shape)

    def older_than(self, serial: int) -> "Fact":
        """Without the symbols made after `serial`, which mean nothing outside their loop."""

        def kept(size: Size | None) -> Size | None:
            return None if size is None or newest(size) > serial else size

        return Fact(
            self.dtype,
            None if self.shape is None else tuple(map(kept, self.shape)),
            None,
            self.kind,
            self.element and self.element.older_than(serial),
            self.items and tuple(item.older_than(serial) for item in self.items),
            kept(self.length),
        )

    def __str__(self) -> str:
        if self.kind is not Kind.TENSOR:
            return f"{self.kind.name.lower()} of {self.element or '?'}"
        return type_name(self.dtype) + ("[...]" if self.shape is None else shape_text(self.shape))


@functools.cache
def type_name(dtype: ir.DataType | None) -> str:
    return dtype.numpy().name.replace("object", "string") if dtype else "?"


def shape_text(shape: Pattern) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def carries_values(dtype: ir.DataType | None, shape: Pattern | None) -> bool:
    limit = _VALUE_LIMITS.get(dtype)
    if limit is None or shape is None:
        return False
    static = [size for size in shape if type(size) is int]
    return len(static) == len(shape) and math.prod(static) <= limit


_VALUE_LIMITS: dict[ir.DataType | None, int] = {
    **{t: MAX_INTEGERS for t in ir.DataType if t.is_integer() and t.bitwidth >= 32},
    **{t: MAX_FLOATS for t in ir.DataType if t.is_floating_point() and t.bitwidth >= 16},
    **{t: MAX_FLOATS for t in ir.DataType if t.is_integer() and t.bitwidth in (8, 16)},
    ir.DataType.BOOL: MAX_INTEGERS,
}


def join(a: Fact, b: Fact) -> Fact:
    """What holds of a value that may be either one. Values are forgotten."""

    def common(one: Size | None, other: Size | None) -> Size | None:
        return one if one is not None and other is not None and equal(one, other) else None

    if a.kind is not b.kind:  # one side is unknown, or a loop wraps its value in an optional
        return Fact()
    if a.kind is Kind.TENSOR:
        shape = None
        if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
            shape = tuple(map(common, a.shape, b.shape))
        return Fact(a.dtype or b.dtype, shape)
    element = join(a.element or Fact(), b.element or Fact())
    if a.items == () or b.items == ():  # an empty one fits any pattern
        element = (a.element if b.items == () else b.element) or element
    items = None
    if a.items is not None and b.items is not None and len(a.items) == len(b.items):
        items = tuple(map(join, a.items, b.items))
    return Fact(kind=a.kind, element=element, items=items, length=common(a.length, b.length))
