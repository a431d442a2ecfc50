"""Turn a float matrix into codes, so that its product with real inputs changes least."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qwright.kernels import quantize_linear
from qwright.kernels.formats import FLOAT32, Array

_CHOLESKY_BLOCK = 128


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


def bias_codes(bias: Array, step: Array) -> Array:
    limit = np.iinfo(np.int32).max
    codes: Array = np.clip(np.rint(bias.astype(float) / step), -limit, limit).astype(np.int32)
    return codes


class Grid(NamedTuple):
    """Of some rows: each column's step, and how many steps it reaches below and above 0."""

    step: Array
    lowest: Array | int
    highest: Array | int


@dataclass(frozen=True)
class Feedback:
    """Round one row at a time, and let later rows make up for it where their inputs correlate.

    With the inputs' second moments as U D U', U unit upper triangular, the product's squared error
    is least if row k first moves by the earlier errors times U[:, k]. What is left weighs D[k].
    """

    order: Array
    factor: Array  # U, in that order
    importance: Array  # D

    @staticmethod
    def of(moments: Array, together: int, damping: float) -> "Feedback | None":
        """`together` neighbouring rows stay neighbours. `damping` is of the mean input energy."""
        energy = np.diagonal(moments)
        if not 0 < (mean := energy.mean()) < np.inf:
            return None
        order = _loudest_first(energy, together)
        backwards = moments[np.ix_(order[::-1], order[::-1])]
        backwards /= mean
        backwards[np.diag_indices_from(backwards)] += damping
        try:
            upper = _cholesky(backwards)[::-1, ::-1]
        except np.linalg.LinAlgError:
            return None
        roots = np.diagonal(upper).copy()
        upper /= roots
        return Feedback(order, upper, roots**2)

    def round(
        self,
        matrix: Array,
        batch: int,
        grid_for: Callable[[int, Array, Array], Grid],
        pair_limit: int | None = None,
    ) -> Array:
        """Whole steps from 0, as floats.

        `grid_for` is asked once for each batch of rows. It is given the index of one of them, their
        values once the earlier errors have moved them, and their importance.
        """
        wanted = matrix[self.order]
        result, errors = np.empty_like(wanted), np.empty_like(wanted)
        for start in range(0, len(wanted), batch):
            rows = slice(start, start + batch)
            moved = wanted[rows] + self.factor[:start, rows].T @ errors[:start]
            step, lowest, highest = grid_for(self.order[start], moved, self.importance[rows])
            codes, goal, missed = moved / step, wanted[rows] / step, errors[rows]
            local = np.ascontiguousarray(self.factor[rows, rows].T)
            for k, row in enumerate(codes):
                row += local[k, :k] @ missed[:k]
                np.rint(row, out=row)
                if pair_limit is not None and k % 2:
                    np.maximum(row, -pair_limit - codes[k - 1], out=row)
                    np.minimum(row, pair_limit - codes[k - 1], out=row)
                np.minimum(np.maximum(row, lowest), highest, out=row)
                np.subtract(goal[k], row, out=missed[k])
            missed *= step
            result[self.order[rows]] = codes
        return result


def _loudest_first(energy: Array, together: int) -> Array:
    """Loud inputs go first, while many rows are left to make up for them."""
    whole = len(energy) // together * together
    groups = energy[:whole].reshape(-1, together)
    within = np.argsort(-groups, kind="stable") + np.arange(0, whole, together)[:, np.newaxis]
    ordered = within[np.argsort(-groups.sum(axis=1), kind="stable")]
    return np.append(ordered, np.arange(whole, len(energy)))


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
