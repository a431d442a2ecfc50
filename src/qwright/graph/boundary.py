"""Where a result's interface differs from its original's, and how values get across."""

import abc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.dtypes import PLAIN_FLOATS, cast, holds_all_of, limits, tensor_dtype
from qwright.kernels.formats import Array


@dataclass(frozen=True)
class Boundary(abc.ABC):
    """An input or output that kept its name and changed its type."""

    name: str
    is_input: bool

    @property
    @abc.abstractmethod
    def dtype(self) -> ir.DataType:
        """The type that the result declares."""

    @abc.abstractmethod
    def convert(self, array: Array) -> Array:
        """The original's input as the result takes it, or the result's output as it was."""


@dataclass(frozen=True)
class CastBoundary(Boundary):
    """The same numbers in another type."""

    before: ir.DataType
    after: ir.DataType

    @property
    def dtype(self) -> ir.DataType:
        return self.after

    def convert(self, array: Array) -> Array:
        return self._taken(np.asarray(array)) if self.is_input else self._given(array)

    def _taken(self, array: Array) -> Array:
        both = {self.before, self.after}
        if not both <= PLAIN_FLOATS and any(dtype.is_floating_point() for dtype in both):
            # Out of range, generated inputs would turn into NaN, or into anything at all.
            array = np.asarray(np.clip(array.astype(np.float64), *limits(self.after)))
        return cast(array, self.after)

    def _given(self, array: Array) -> Array:
        """Floats are rounded back, because ONNX Runtime may skip a rounding before a Cast.

        Widened integers that would not survive the way back stay as they are, and so differ.
        """
        back = cast(array, self.before)
        must_survive = holds_all_of(self.after, self.before) and not self.before.is_floating_point()
        return array if must_survive and (cast(back, self.after) != array).any() else back


def retyped_boundaries(before: ir.Model, after: ir.Model) -> list[Boundary]:
    """The tensors that both models take, or both give, under one name but in different types.

    Types do not tell codes from numbers: where a Q or DQ has left, use its `QuantBoundary`.
    """
    found: list[Boundary] = []
    for is_input, old, new in (
        (True, before.graph.inputs, after.graph.inputs),
        (False, before.graph.outputs, after.graph.outputs),
    ):
        were, are = ({str(v.name): tensor_dtype(v) for v in values} for values in (old, new))
        found += [
            CastBoundary(name, is_input, was, now)
            for name, was in were.items()
            if was and (now := are.get(name)) and now != was
        ]
    return found


def across(
    values: Mapping[str, Any], boundaries: Iterable[Boundary], *, inputs: bool
) -> dict[str, Any]:
    """A feed as the result takes it, or the result's outputs as the original gives them.

    A feed may leave out an input that has a default.
    """
    edges = [edge for edge in boundaries if edge.is_input == inputs and edge.name in values]
    return {**values, **{edge.name: edge.convert(values[edge.name]) for edge in edges}}
