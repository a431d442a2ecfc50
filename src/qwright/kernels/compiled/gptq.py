"""GPTQ's inner loop: round a few rows in turn, each moved by the errors of those before it."""

import numpy as np
from numba import types

from qwright.kernels.compiled.loops import compiled

_MATRIX, _VECTOR = types.float32[:, ::1], types.float32[::1]
_SIGNATURE = types.void(_MATRIX, _MATRIX, _MATRIX, _VECTOR, _VECTOR, types.float32)


def _round_rows(values, errors, factor, lowest, highest, pair_limit):  # type: ignore[no-untyped-def]
    """All is in steps. `errors` comes as the wanted values, and leaves as what is missing of them.

    The rounded rows 2k and 2k + 1 add up to no more than `pair_limit`.
    """
    for k in range(len(values)):
        row, missing = values[k], errors[k]
        for earlier in range(k):
            share, error = factor[earlier, k], errors[earlier]
            for n in range(len(row)):
                row[n] += share * error[n]
        if k % 2:
            other = values[k - 1]
            for n in range(len(row)):
                row[n] = min(max(row[n], -pair_limit - other[n]), pair_limit - other[n])
        for n in range(len(row)):
            row[n] = min(max(np.rint(row[n]), lowest[n]), highest[n])
            missing[n] -= row[n]


round_rows = compiled(_round_rows, _SIGNATURE)
