"""Round to nearest (RTN), with a scale for each column or for each block."""

import numpy as np

from qwright.kernels import quantize_linear
from qwright.kernels.blocks import BlockFormat
from qwright.kernels.formats import FLOAT32, UINT8, Array


def column_scales(matrix: Array, highest: int, pair_limit: int | None) -> Array:
    """Return the finest symmetric scales that clip nothing.

    With `pair_limit`, the quantized values in rows 2k and 2k + 1 add up to no more than it. Large
    weights are rarely neighbours, so this costs far less than giving up a bit everywhere.
    """
    scale = _largest_magnitude(matrix) / highest
    if pair_limit is not None and len(matrix) > 1:
        # Rounding adds at most one half to each of the two.
        pairs = _largest_magnitude(matrix[:-1:2] + matrix[1::2])
        scale = np.maximum(scale, pairs / (pair_limit - 1))
    # Any scale suits a channel of zeros, but a tiny one makes subnormal products, which are slow.
    usable: Array = np.where(scale > 0, np.maximum(scale, np.finfo(FLOAT32).tiny), FLOAT32.type(1))
    return usable


def _largest_magnitude(rows: Array) -> Array:
    largest: Array = np.maximum(rows.max(axis=0), -rows.min(axis=0))
    return largest


def round_columns(matrix: Array, scale: Array) -> Array:
    return quantize_linear(matrix, scale, dtype=np.int8)


def round_blocks(matrix: Array, form: BlockFormat, dtype: np.dtype) -> tuple[Array, Array, Array]:
    """Return the quantized values, and each block's scale and zero point."""
    matrix = np.ascontiguousarray(matrix)
    scale, zero_point = form.search(matrix, None, dtype)
    zero_point = zero_point.astype(UINT8)
    values = quantize_linear(matrix, scale, zero_point, axis=0, block_size=form.size, threads=1)
    return np.minimum(values, form.highest, out=values), scale, zero_point


def dequantize_blocks(values: Array, scale: Array, zero_point: Array, size: int) -> Array:
    def each_row(blocks: Array) -> Array:
        return np.repeat(blocks.astype(FLOAT32), size, axis=0)[: len(values)]

    real: Array = (values - each_row(zero_point)) * each_row(scale)
    return real


def rounding_error(matrix: Array, form: BlockFormat | None) -> Array:
    """Return what rounding adds to each element, in blocks or else in int8 columns."""
    matrix = matrix.astype(FLOAT32, copy=False)
    if form is not None:
        return np.asarray(
            dequantize_blocks(*round_blocks(matrix, form, FLOAT32), form.size) - matrix
        )
    scale = column_scales(matrix, 127, None)
    return np.asarray(round_columns(matrix, scale) * scale - matrix)
