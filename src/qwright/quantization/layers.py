"""A layer: one weight of one node, seen as a matrix that multiplies rows."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, attribute, operand, producer, required
from qwright.graph.walk import first_output
from qwright.graph.weights import read_rows
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.rows import Rows
from qwright.targets import Kernel

if TYPE_CHECKING:
    from qwright.quantization.operators.spec import OpSpec

SEEN_THROUGH = ("Identity", "Transpose", "Cast")  # between a stored weight and its layer
ALL = slice(None)
_SLAB = 1 << 21  # elements


@dataclass(frozen=True)
class Weight:
    """What an `OpSpec` says of one weight. Axes are those of the tensor as the node reads it."""

    slot: int  # among the node's inputs
    inner_axes: tuple[int, ...]  # which share a scale, in the order of the matrix's rows
    kernels: tuple[Kernel, ...] = ()  # that the spec can emit. Float arithmetic needs none.
    rows: Rows | None = None  # what it multiplies. GPTQ needs this.
    rows_slot: int | None = 0  # the input that holds the rows, or None for the first output
    gain: float = 1  # on the product
    gives_output: bool = False  # the node's output is the product, but for a bias


@dataclass(frozen=True, eq=False)
class WeightMatrix:
    """A stored tensor as a float32 matrix with a column for each output channel."""

    tensor: ir.TensorProtocol
    inner_axes: tuple[int, ...]
    column_axes: tuple[int, ...]
    dtype: ir.DataType  # in which the layer reads it

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker on another machine has none of our files."""
        tensor = ir.Tensor(self.tensor.numpy(), self.tensor.dtype)
        return WeightMatrix, (tensor, self.inner_axes, self.column_axes, self.dtype)

    @property
    def axes(self) -> tuple[int, ...]:
        return self.inner_axes + self.column_axes

    @property
    def kept_axes(self) -> tuple[int, ...]:
        """The order in which its int8 values are kept: that which most kernels read."""
        return self.axes if len(self.axes) == 2 else tuple(sorted(self.axes))

    def sizes(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        shape = self.tensor.shape.numpy()
        return tuple(shape[axis] for axis in axes)

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.sizes(self.inner_axes)), math.prod(self.sizes(self.column_axes))

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Array:
        """Return a part of the matrix. Of one of `slabs`, no more than that is read."""
        if len(self.axes) > 2:
            whole = self.tensor.numpy().transpose(self.axes).reshape(self.shape)
            return whole[rows, columns].astype(FLOAT32, copy=False)
        first, second = (columns, rows) if self.axes[0] else (rows, columns)
        start, stop, _ = first.indices(self.tensor.shape.numpy()[0])
        stored = read_rows(self.tensor, start, stop)[:, second].astype(FLOAT32, copy=False)
        return stored.transpose(self.axes)

    def slabs(self, multiple: int) -> list[tuple[slice, slice]]:
        """Return rows and columns that cut it as it is stored, at multiples of this."""
        if len(self.axes) > 2:
            return [(ALL, ALL)]
        length, width = self.tensor.shape.numpy()
        step = max(1, _SLAB // width // multiple) * multiple
        cuts = (slice(start, start + step) for start in range(0, length, step))
        return [(ALL, cut) if self.axes[0] else (cut, ALL) for cut in cuts]

    def by_columns(self) -> Iterator[tuple[slice, Array]]:
        """Yield a few columns at a time. Only a matrix stored by columns is never read whole."""
        whole = None if self.axes == (1, 0) else self.read()
        for some in self.column_slices():
            yield some, self.read(ALL, some) if whole is None else whole[:, some]

    def column_slices(self) -> list[slice]:
        rows, columns = self.shape
        step = max(1, 2 * _SLAB // rows)
        return [slice(start, start + step) for start in range(0, columns, step)]

    def times(self, rows: Array) -> Array:
        """Return the product of rows with the matrix, which is read a slab at a time."""
        product = np.zeros((*rows.shape[:-1], self.shape[1]), FLOAT32)
        for inner, columns in self.slabs(1):
            product[..., columns] += rows[..., inner] @ self.read(inner, columns)
        return product

    def arranged(self, matrix: Array, axes: tuple[int, ...]) -> Array:
        """Return an array like the matrix with the stored tensor's axes, in this order."""
        order = [self.axes.index(axis) for axis in axes]
        return np.ascontiguousarray(matrix.reshape(self.sizes(self.axes)).transpose(order))


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    weight: Weight
    spec: "OpSpec" = field(compare=False)
    stored: ir.Value = field(compare=False)  # behind any Identity, Transpose and Cast
    order: tuple[int, ...] = field(compare=False)  # the stored axes, as the node sees them
    matrix: WeightMatrix = field(compare=False)
    number: int = field(compare=False)  # among the model's layers, whose names may repeat

    @property
    def weight_key(self) -> Hashable:
        """Layers with equal keys can read the same quantized values."""
        return self.stored, self.matrix.axes, len(self.matrix.inner_axes), self.matrix.dtype

    @property
    def name(self) -> str:
        return first_output(self.node)

    @property
    def input(self) -> ir.Value:
        """The tensor that holds the rows."""
        slot = self.weight.rows_slot
        return self.node.outputs[0] if slot is None else required(self.node, slot)

    @property
    def bias(self) -> ir.Value | None:
        slot = self.spec.bias_slot
        return None if slot is None else operand(self.node, slot)

    @property
    def size(self) -> int:
        return int(self.matrix.tensor.size)

    @property
    def inner_size(self) -> int:
        """How many products make one output."""
        return self.matrix.shape[0]

    @property
    def window(self) -> tuple[int, ...]:
        """The shape of a convolution's kernel. A product has none."""
        rows = self.weight.rows
        return rows.window.shape if rows and rows.window else ()

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.matrix.sizes(self.order[:2]) == (self.groups, 1)

    @property
    def is_quantized(self) -> bool:
        return producer(self.stored, DQ) is not None

    def by_input_channel(self) -> Array:
        """Return the weight as [input channel, place in the window, output of its group]."""
        matrix, places = self.matrix.read(), math.prod(self.window)
        split = matrix.reshape(places, -1, self.groups, matrix.shape[1] // self.groups)
        return split.transpose(2, 1, 0, 3).reshape(-1, places, split.shape[-1])
