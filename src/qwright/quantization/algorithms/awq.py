"""AWQ: scale each row of a weight before it is rounded, and its input channel the other way.

The rows of a block share one step. A row that meets large inputs is made larger, so that the step
is finer for it, and a row of large weights smaller, so that it no longer sets the step.
"""

import numpy as np

from qwright.kernels.blocks import BlockFormat
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.algorithms.rtn import rounding_error

# Powers of an input's root mean square. Stronger ones help RTN, and cost more under GPTQ.
_STRENGTHS = (0, 0.15, 0.3)
_QUIETEST = 0.05  # of the median energy: new inputs may wake a channel that the samples did not
_LOWEST, _HIGHEST = 1 / 4, 8
_WORTHWHILE = 0.95  # of the error without factors


def row_energy(columns: Array) -> Array:
    """Return each row's sum of squares, with every column brought to the same length."""
    squares = np.square(columns, dtype=np.float64)
    return np.asarray(squares @ (1 / np.maximum(squares.sum(axis=0), np.finfo(float).tiny)))


def search_factors(
    input_energy: Array, weight_energy: Array, columns: Array, form: BlockFormat
) -> Array | None:
    """Return the factors with the least error in the product with some `columns` of the weight.

    None if none pay.
    """
    energies = [input_energy.astype(float), weight_energy]
    if not all(np.isfinite(x).all() and np.median(x) > 0 for x in energies):
        return None
    inputs, weights = (np.maximum(x / np.median(x), _QUIETEST) for x in energies)

    def error(factors: Array) -> float:
        rounding = rounding_error(columns * factors[:, np.newaxis], form)
        return float(np.square(rounding, dtype=float).sum(axis=1) @ (inputs / factors**2))

    candidates = (inputs ** (strength / 2) / weights**0.25 for strength in _STRENGTHS)
    tried = [(error(x), x) for x in (c.clip(_LOWEST, _HIGHEST).astype(FLOAT32) for c in candidates)]
    least, best = min(tried, key=lambda pair: pair[0])
    return best if least < _WORTHWHILE * error(np.ones_like(best)) else None
