"""Turn a float matrix into int8 codes, with a scale for each column."""

import numpy as np

from qwright.kernels import quantize_linear
from qwright.kernels.formats import FLOAT32, Array

_DAMPING = 0.01  # of the mean input energy, added to each input's
_BLOCK, _CHOLESKY_BLOCK = 64, 128


def column_scales(matrix: Array, highest: int, pair_limit: int | None) -> Array:
    """The finest that clip nothing.

    With `pair_limit`, the codes in rows 2k and 2k + 1 add up to no more than it. Large weights are
    rarely neighbours, so this costs far less than giving up a bit everywhere.
    """
    scale = _largest_magnitude(matrix) / highest
    if pair_limit is not None and len(matrix) > 1:
        # Rounding adds at most one half to each of the two.
        scale = np.maximum(
            scale, _largest_magnitude(matrix[:-1:2] + matrix[1::2]) / (pair_limit - 1)
        )
    # Any scale suits a channel of zeros, but a tiny one makes subnormal products, which are slow.
    usable: Array = np.where(scale > 0, np.maximum(scale, np.finfo(FLOAT32).tiny), FLOAT32.type(1))
    return usable


def _largest_magnitude(rows: Array) -> Array:
    largest: Array = np.maximum(rows.max(axis=0), -rows.min(axis=0))
    return largest


def round_to_nearest(matrix: Array, scale: Array) -> Array:
    return quantize_linear(matrix, scale, dtype=np.int8)


def round_with_feedback(
    matrix: Array, scale: Array, moments: Array, highest: int, pair_limit: int | None
) -> Array:
    """Round one row at a time, and let later rows make up for it where their inputs correlate.

    `moments` is the inputs' matrix H of second moments. With H = U D U', U unit upper triangular,
    the product's squared error is least if row k first moves by the earlier errors times U[:, k].
    """
    order = _loudest_pairs_first(np.diagonal(moments))
    feedback = _unit_upper_factor(moments[np.ix_(order, order)])
    if feedback is None:
        return round_to_nearest(matrix, scale)
    wanted = matrix[order] / scale
    codes, errors = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, len(wanted), _BLOCK):
        block = slice(start, start + _BLOCK)
        moved = wanted[block] + feedback[:start, block].T @ errors[:start]
        local = np.ascontiguousarray(feedback[block, block].T)
        for index, row in enumerate(moved):
            k = start + index
            row += local[index, :index] @ errors[start:k]
            np.rint(row, out=row)
            if pair_limit is not None and k % 2:
                row = np.minimum(
                    np.maximum(row, -pair_limit - codes[k - 1]), pair_limit - codes[k - 1]
                )
            np.minimum(np.maximum(row, -highest), highest, out=codes[k])
            np.subtract(wanted[k], codes[k], out=errors[k])
    result = np.empty(matrix.shape, np.int8)
    result[order] = codes
    return result


def _loudest_pairs_first(energy: Array) -> Array:
    """Loud inputs go first, while many rows are left to make up for them. Pairs stay together."""
    paired = len(energy) // 2 * 2
    pairs = np.argsort(-(energy[:paired:2] + energy[1:paired:2]), kind="stable")
    return np.append(np.column_stack([2 * pairs, 2 * pairs + 1]), np.arange(paired, len(energy)))


def _unit_upper_factor(moments: Array) -> Array | None:
    mean = np.diagonal(moments).mean()
    if not 0 < mean < np.inf:
        return None
    moments /= mean
    moments[np.diag_indices_from(moments)] += _DAMPING
    try:
        upper = _cholesky(np.ascontiguousarray(moments[::-1, ::-1]))[::-1, ::-1]
    except np.linalg.LinAlgError:
        return None
    factor: Array = upper / np.diagonal(upper)
    return factor


def _cholesky(matrix: Array) -> Array:
    """In place, by blocks, so that the bulk is float32 products. NumPy's works in float64."""
    for start in range(0, len(matrix), _CHOLESKY_BLOCK):
        stop = start + _CHOLESKY_BLOCK
        panel = matrix[start:, start:stop]
        panel -= matrix[start:, :start] @ matrix[start:stop, :start].T
        corner = np.linalg.cholesky(panel[:_CHOLESKY_BLOCK])
        panel[:_CHOLESKY_BLOCK] = corner
        panel[_CHOLESKY_BLOCK:] = panel[_CHOLESKY_BLOCK:] @ np.linalg.inv(corner).T
        matrix[start:stop, stop:] = 0
    return matrix
