"""Turn a float weight into integers."""

import numpy as np

from qwright.kernels.formats import FLOAT32, Array
from qwright.kernels.params import QuantParams

_HIGHEST = 127


def symmetric_int8(weight: Array, axis: int, pair_limit: int | None) -> QuantParams:
    """A scale for each index along `axis` of a matrix, the finest that clips nothing.

    With `pair_limit`, the codes at 2k and 2k + 1 along the other axis add up to no more than it.
    Large weights are rarely neighbours, so this costs far less than giving up a bit everywhere.
    """
    rows = weight if axis == 1 else weight.T
    scale = _largest_magnitude(rows) / _HIGHEST
    if pair_limit is not None and len(rows) > 1:
        pairs = np.add(rows[:-1:2], rows[1::2], dtype=FLOAT32)
        # Rounding adds at most one half to each of the two.
        scale = np.maximum(scale, _largest_magnitude(pairs) / (pair_limit - 1))
    # Any scale suits a channel of zeros, but a tiny one makes subnormal products, which are slow.
    scale = np.where(scale > 0, np.maximum(scale, np.finfo(FLOAT32).tiny), FLOAT32.type(1))
    return QuantParams(scale, np.zeros(scale.shape, np.int8), axis)


def _largest_magnitude(rows: Array) -> Array:
    largest: Array = np.maximum(rows.max(axis=0), -rows.min(axis=0))
    return largest.astype(FLOAT32)
