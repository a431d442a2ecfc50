"""GPTQ: round one row at a time, and let later rows make up for it where their inputs correlate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qwright.kernels.blocks import BlockFormat
from qwright.kernels.formats import FLOAT32, UINT8, Array

_CHOLESKY_BLOCK = 128
_BATCH = 64  # rows, where no block sets it
# Of the mean input energy. Blocks have few bits, and would overfit the samples with less.
_DAMPING, _BLOCK_DAMPING = 0.01, 0.2


class _Range(NamedTuple):
    """Of some rows: each column's scale, and how many steps it reaches below and above 0."""

    scale: Array
    lowest: Array
    highest: Array


@dataclass(frozen=True)
class _Factor:
    """With a Hessian as U D U', U unit upper triangular, the product's squared error is least if
    row k first moves by the earlier errors times U[:, k]. What is left weighs D[k].
    """

    order: Array  # of the matrix's rows
    upper: Array  # U, in that order
    importance: Array  # D


@dataclass(frozen=True)
class Gptq:
    """A factored Hessian, which serves every weight that multiplies the same rows."""

    factors: Sequence[_Factor]

    @staticmethod
    def of(hessian: Sequence[Array], rows: int, form: BlockFormat | None) -> "Gptq | None":
        """Factor the diagonal blocks of a Hessian of this many rows. None if it says nothing."""
        together, damping = (form.size, _BLOCK_DAMPING) if form else (2, _DAMPING)
        mean = np.concatenate([np.diagonal(block) for block in hessian]).mean(dtype=float)
        if not 0 < mean < np.finfo(FLOAT32).max:
            return None
        factors, start = [], 0
        for block in hessian:
            order = _by_falling_energy(np.diagonal(block), together)
            backwards = block.take(order[::-1], axis=0).take(order[::-1], axis=1)
            backwards /= FLOAT32.type(mean)
            _shrink(backwards, rows, damping)
            backwards[np.diag_indices_from(backwards)] += damping
            try:
                upper = _cholesky(backwards)[::-1, ::-1]
            except np.linalg.LinAlgError:
                return None
            roots = np.diagonal(upper).copy()
            factors.append(_Factor(order + start, upper / roots, roots**2))
            start += len(block)
        return Gptq(factors)

    def round_columns(
        self, matrix: Array, scale: Array, highest: int, pair_limit: int | None
    ) -> Array:
        whole = _Range(scale, np.full_like(scale, -highest), np.full_like(scale, highest))
        return self._round(matrix, _BATCH, lambda *_: whole, pair_limit).astype(np.int8)

    def round_blocks(
        self, matrix: Array, form: BlockFormat, dtype: np.dtype
    ) -> tuple[Array, Array, Array]:
        """A block's range is searched for when its turn comes, since it has moved by then."""
        scale, zero_point = np.empty((2, -(-len(matrix) // form.size), matrix.shape[1]), FLOAT32)

        def range_of(row: int, moved: Array, importance: Array) -> _Range:
            block = row // form.size
            (scale[block],), (zero_point[block],) = form.search(moved, importance, dtype)
            return _Range(scale[block], -zero_point[block], form.highest - zero_point[block])

        values = self._round(matrix, form.size, range_of)
        values += np.repeat(zero_point, form.size, axis=0)[: len(values)]
        return values.astype(UINT8), scale, zero_point.astype(UINT8)

    def _round(
        self,
        matrix: Array,
        batch: int,
        range_of: Callable[[int, Array, Array], _Range],
        pair_limit: int | None = None,
    ) -> Array:
        """Return whole steps from 0, as floats.

        `range_of` is asked once for each batch of rows. It is given the index of one of them, their
        values once the earlier errors have moved them, and their importance.
        """
        from qwright.kernels.compiled.gptq import round_rows

        result = np.empty(matrix.shape, FLOAT32)
        for factor in self.factors:
            wanted = np.ascontiguousarray(matrix[factor.order])
            errors = np.empty_like(wanted)
            for start in range(0, len(wanted), batch):
                rows = slice(start, start + batch)
                moved = wanted[rows] + factor.upper[:start, rows].T @ errors[:start]
                scale, *ends = range_of(factor.order[start], moved, factor.importance[rows])
                values, errors[rows] = moved / scale, wanted[rows] / scale
                local = np.ascontiguousarray(factor.upper[rows, rows])
                round_rows(values, errors[rows], local, *ends, pair_limit or np.inf)
                errors[rows] *= scale
                result[factor.order[rows]] = values
        return result


def _shrink(hessian: Array, rows: int, damping: float) -> None:
    """Scale the correlations down by the share of them that is chance, as Ledoit and Wolf do.

    GPTQ would otherwise fit a few rows closely, and be worse than RTN on all others. The
    `damping` that follows does a part of this.
    """
    diagonal = np.diagonal(hessian).copy()
    own, total = float(diagonal @ diagonal), float(diagonal.sum())
    by_chance = (total**2 - own) / rows
    observed = float(np.einsum("ij,ij->i", hessian, hessian).sum(dtype=float)) - own
    real = 1 - by_chance / observed if observed > by_chance else 0
    hessian *= FLOAT32.type(min(real * (1 + damping), 1))
    np.fill_diagonal(hessian, diagonal)


def _by_falling_energy(energy: Array, together: int) -> Array:
    """Order the rows so that many are left to make up for the largest inputs.

    Each group of `together` neighbours stays together.
    """
    whole = len(energy) // together * together
    groups = energy[:whole].reshape(-1, together)
    within = np.argsort(-groups, kind="stable") + np.arange(0, whole, together)[:, np.newaxis]
    ordered = within[np.argsort(-groups.sum(axis=1), kind="stable")]
    return np.append(ordered, np.arange(whole, len(energy)))


def _cholesky(matrix: Array) -> Array:
    """Factor in place, by blocks, so that the bulk is float32 products. NumPy's uses float64."""
    for start in range(0, len(matrix), _CHOLESKY_BLOCK):
        stop = start + _CHOLESKY_BLOCK
        panel = matrix[start:, start:stop]
        panel -= matrix[start:, :start] @ matrix[start:stop, :start].T
        corner = np.linalg.cholesky(panel[:_CHOLESKY_BLOCK])
        panel[:_CHOLESKY_BLOCK] = corner
        panel[_CHOLESKY_BLOCK:] = panel[_CHOLESKY_BLOCK:] @ np.linalg.inv(corner).T
        matrix[start:stop, stop:] = 0
    return matrix
