"""Which scale belongs to which element, and how an array is cut into tiles that keep that true."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from qwright.kernels.formats import Array

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[slice, ...]


class Nest(NamedTuple):
    """A contiguous array as the compiled loops walk it. Lengths count elements.

    The array is a sequence of slabs (one per outer index), and a slab a sequence of blocks.
    A block has one parameter, or, when `row` is not zero, one for each place in its rows.
    """

    size: int
    slab: int
    block: int
    row: int
    parameters_per_slab: int  # zero when all slabs share their parameters


@dataclass(frozen=True)
class Layout:
    """An array seen as outer x channel x inner, with `block` channels to each parameter.

    `parameters` has the array's rank. Per-tensor and per-axis parameters are the cases in which
    it is 1 along all axes, or along all but `axis`.
    """

    shape: Shape
    parameters: Shape
    axis: int
    block: int

    @staticmethod
    def of(shape: Shape, axis: int | None, block_size: int = 0) -> "Layout":
        """Per tensor without an axis, blocked with a block size, and per axis otherwise."""
        if block_size < 0 or (block_size and axis is None):
            raise ValueError(f"block_size is {block_size}; it must be positive and have an axis")
        if axis is None:
            shape = shape or (1,)
            return Layout(shape, (1,) * len(shape), 0, max(shape[0], 1))
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"axis {axis} is out of range for x of shape {shape}")
        axis %= len(shape)
        block = min(block_size, shape[axis]) or 1
        parameters = list(shape) if block_size else [1] * len(shape)
        parameters[axis] = -(-shape[axis] // block)
        return Layout(shape, tuple(parameters), axis, block)

    @staticmethod
    def of_scale(shape: Shape, scale: Shape, axis: int, block_size: int) -> "Layout":
        """The layout that QuantizeLinear reads from the shape of its scale."""
        if scale in ((), (1,)) and block_size >= 0:
            return Layout.of(shape, None)
        layout = Layout.of(shape, axis, block_size)
        wanted = layout.parameters if block_size else (shape[axis],)
        if scale != wanted:
            blocks = f" in blocks of {block_size}" if block_size else ""
            raise ValueError(
                f"scale has shape {scale}, but x of shape {shape} needs {wanted}"
                f" along axis {axis}{blocks}"
            )
        return layout

    def transposed(self, order: Shape) -> "Layout":
        shape, parameters = (tuple(s[i] for i in order) for s in (self.shape, self.parameters))
        return Layout(shape, parameters, order.index(self.axis), self.block)

    def tiles(self, limit: int) -> Iterator[tuple[Index, Index]]:
        """Indices into the array and its parameters, of consecutive runs of `limit` or fewer."""
        cuts = [list(self._cut(axis, limit)) for axis in range(len(self.shape))]
        for tile in itertools.product(*cuts):
            yield tuple(cut[0] for cut in tile), tuple(cut[1] for cut in tile)

    def _cut(self, axis: int, limit: int) -> Iterator[tuple[slice, slice]]:
        # A piece holds whole blocks, or lies within one.
        length = self.shape[axis]
        block = self.block if axis == self.axis else 1
        if self.parameters[axis] == 1:
            block = length
        step = max(1, limit // math.prod(self.shape[axis + 1 :]))
        stride = max(1, step // block) * block
        for first in range(0, length, stride):
            last = min(first + stride, length)
            for start in range(first, last, min(step, stride)):
                stop = min(start + step, last)
                yield slice(start, stop), slice(first // block, -(-last // block))

    def nest(self) -> Nest:
        """The loop order that makes the innermost loop longest."""
        size = math.prod(self.shape)
        count = math.prod(self.parameters)
        if count == 1:
            return Nest(size, size, size, 0, 0)
        inner = math.prod(self.shape[self.axis + 1 :])
        slab = self.shape[self.axis] * inner
        per_slab = math.prod(self.parameters[self.axis :])
        if per_slab == slab:  # a parameter for each place in a slab: the slabs are the rows
            return Nest(size, size, size, count, 0)
        row = inner if math.prod(self.parameters[self.axis + 1 :]) > 1 else 0
        return Nest(size, slab, self.block * inner, row, per_slab if count > per_slab else 0)

    def spread(self, parameter: Array) -> Array:
        """`parameter` in a shape that NumPy broadcasts against the array."""
        if self.block == 1 or self.parameters[self.axis] == 1:
            return parameter
        return parameter.take(np.arange(self.shape[self.axis]) // self.block, self.axis)
