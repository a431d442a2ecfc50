"""Round a weight in blocks, a slab at a time, and pack it as MatMulNBits reads it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qwright.graph.store import WeightStore
from qwright.kernels import pack, quantize_linear, unpack
from qwright.kernels.blocks import BlockFormat
from qwright.kernels.execute import on_threads, thread_count
from qwright.kernels.formats import FLOAT32, UINT8, Array
from qwright.quantization.layers import Layer
from qwright.quantization.rounding import Feedback, Grid

_SLAB = 1 << 21  # elements


@dataclass(frozen=True)
class Centre:
    """`shift` is taken from a product's input, and comes back exactly as `product`."""

    shift: Array
    product: Array

    @staticmethod
    def of(layer: Layer, shift: Array) -> "Centre":
        return Centre(shift, np.concatenate([shift @ part for _, part in _column_slabs(layer)]))


@dataclass(frozen=True)
class BlockedWeight:
    """Each tensor has a row for each column of `Layer.matrix`."""

    format: BlockFormat
    inner_size: int
    codes: ir.TensorProtocol  # [columns, blocks, bytes of a block]
    scales: ir.TensorProtocol  # [columns, blocks]
    zero_points: ir.TensorProtocol  # [columns, bytes], packed as the codes are
    centre: Centre | None = None

    def kept_in(self, store: WeightStore) -> "BlockedWeight":
        tensors = self.codes, self.scales, self.zero_points
        codes, scales, zero_points = (store.keep(tensor.numpy()) for tensor in tensors)
        return replace(self, codes=codes, scales=scales, zero_points=zero_points)

    def unpacked_codes(self) -> Array:
        return _unpacked(self.codes.numpy(), self.format.bits)[:, : self.inner_size]

    def unpacked_zero_points(self) -> Array:
        blocks = self.scales.shape.numpy()[1]
        return _unpacked(self.zero_points.numpy(), self.format.bits)[:, :blocks]

    def error_in(self, layer: Layer, rows: Array) -> Array:
        """What rounding adds to the product of `rows` and the layer's matrix."""
        codes, zero_points = self.unpacked_codes(), self.unpacked_zero_points()
        scales, errors = self.scales.numpy(), []
        rows = rows - self.centre.shift if self.centre else rows
        for columns, matrix in _column_slabs(layer):
            found = _real(codes[columns].T, scales[columns].T, zero_points[columns].T, self.format)
            errors.append(rows @ (found - matrix))
        return np.concatenate(errors, axis=-1)


def round_blocks(
    layer: Layer, form: BlockFormat, feedback: Feedback | None = None
) -> BlockedWeight:
    assert layer.weight is not None
    rows, dtype = layer.inner_size, layer.weight.dtype.numpy()
    columns, blocks = layer.size // rows, -(-rows // form.size)
    codes = np.empty((columns, blocks, form.size * form.bits // 8), UINT8)
    scales, zero_points = np.empty((columns, blocks), dtype), np.empty((columns, blocks), UINT8)

    def put(place: tuple[slice, slice], found: Array, scale: Array, zero_point: Array) -> None:
        codes[place] = _packed(found.T, form.bits, form.size).reshape(codes[place].shape)
        scales[place], zero_points[place] = scale.T, zero_point.T

    def to_nearest(start: int) -> None:
        slab = layer.slab(start, start + step)
        if layer.channel_axis == 0:
            place = slice(start, start + step), slice(None)
        else:
            place = slice(None), slice(start // form.size, (start + step) // form.size)
        put(place, *_nearest(slab, form, dtype))

    if feedback is None:
        length, width = layer.weight.shape.numpy()
        step = max(1, _SLAB // width // form.size) * form.size
        starts = range(0, length, step)
        on_threads(to_nearest, starts, min(len(starts), thread_count(None, layer.size)))
    else:
        for some, matrix in _column_slabs(layer):
            put((some, slice(None)), *_with_feedback(matrix, form, dtype, feedback))
    packed = _packed(zero_points, form.bits, 8 // form.bits)
    return BlockedWeight(form, rows, ir.Tensor(codes), ir.Tensor(scales), ir.Tensor(packed))


def nearest_values(matrix: Array, form: BlockFormat) -> Array:
    return _real(*_nearest(matrix.astype(FLOAT32), form, FLOAT32), form)


def _nearest(matrix: Array, form: BlockFormat, dtype: np.dtype) -> tuple[Array, Array, Array]:
    matrix = np.ascontiguousarray(matrix)
    scale, zero_point = form.search(matrix, None, dtype)
    zero_point = zero_point.astype(UINT8)
    codes = quantize_linear(matrix, scale, zero_point, axis=0, block_size=form.size, threads=1)
    return np.minimum(codes, form.highest, out=codes), scale, zero_point


def _with_feedback(
    matrix: Array, form: BlockFormat, dtype: np.dtype, feedback: Feedback
) -> tuple[Array, Array, Array]:
    """A block's grid is searched for when its turn comes, since feedback has moved it by then."""
    scale, zero_point = np.empty((2, -(-len(matrix) // form.size), matrix.shape[1]), FLOAT32)

    def grid_for(row: int, moved: Array, importance: Array) -> Grid:
        block = row // form.size
        (scale[block],), (zero_point[block],) = form.search(moved, importance, dtype)
        return Grid(scale[block], -zero_point[block], form.highest - zero_point[block])

    codes = feedback.round(matrix, form.size, grid_for)
    codes += np.repeat(zero_point, form.size, axis=0)[: len(codes)]
    return codes.astype(UINT8), scale, zero_point.astype(UINT8)


def _column_slabs(layer: Layer) -> Iterator[tuple[slice, Array]]:
    """A weight that is stored by rows can only be read whole."""
    step = max(1, 2 * _SLAB // layer.inner_size)
    whole = layer.matrix() if layer.channel_axis == 1 else None
    for start in range(0, layer.size // layer.inner_size, step):
        columns = slice(start, start + step)
        yield columns, layer.slab(start, start + step) if whole is None else whole[:, columns]


def _real(codes: Array, scale: Array, zero_point: Array, form: BlockFormat) -> Array:
    def each_row(blocks: Array) -> Array:
        return np.repeat(blocks.astype(FLOAT32), form.size, axis=0)[: len(codes)]

    real: Array = (codes - each_row(zero_point)) * each_row(scale)
    return real


def _packed(rows: Array, bits: int, multiple: int) -> Array:
    """Each row is first padded to a multiple of this many codes."""
    if padding := -rows.shape[1] % multiple:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    rows = np.ascontiguousarray(rows)
    return rows if bits == 8 else pack(rows.view(f"uint{bits}"), threads=1).reshape(len(rows), -1)


def _unpacked(rows: Array, bits: int) -> Array:
    if bits == 8:
        return rows.reshape(len(rows), -1)
    shape = len(rows), rows.size * 8 // bits // len(rows)
    return unpack(rows, f"uint{bits}", shape).view(UINT8)
