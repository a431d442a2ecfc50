"""Try many grids on each block of a matrix, with the columns side by side in vector lanes."""

import numpy as np
from numba import types

from qwright.kernels.compiled.loops import compiled

_LANES = 64
_GIVEN = [types.Array(types.float32, rank, "C", readonly=True) for rank in (2, 1, 2)]
_SIGNATURE = types.void(
    *_GIVEN, types.int64, types.float32, types.boolean, types.float32[:, :, ::1]
)


def _search(matrix, importance, trials, block, highest, symmetric, found):  # type: ignore[no-untyped-def]
    """Each trial is a stretch of the block's range, and a side. `found` takes scales and zeros."""
    zero, half, middle = np.float32(0), np.float32(0.5), (highest + np.float32(1)) / np.float32(2)
    tile = np.zeros((block, _LANES), np.float32)
    low, high, span, best = [np.empty(_LANES, np.float32) for _ in range(4)]
    inverse, offset, cross, energy = [np.empty(_LANES, np.float32) for _ in range(4)]
    for index in range(found.shape[1]):
        top, rows = index * block, min(block, len(matrix) - index * block)
        for left in range(0, matrix.shape[1], _LANES):
            lanes = min(_LANES, matrix.shape[1] - left)
            scales, zeros = found[0, index, left:], found[1, index, left:]
            low[:], high[:], best[:] = 0, 0, 0
            for k in range(rows):
                row = matrix[top + k, left:]
                for n in range(lanes):
                    tile[k, n] = row[n]
                    low[n], high[n] = min(low[n], row[n]), max(high[n], row[n])
            for n in range(lanes):
                span[n] = max(high[n], -low[n], np.float32(1e-37))
                low[n], high[n] = low[n] / span[n], high[n] / span[n]
                scales[n], zeros[n] = 0, middle
            for k in range(rows):  # in units of the largest magnitude, no square overflows
                for n in range(lanes):
                    tile[k, n] /= span[n]
            for trial in range(len(trials)):
                stretch, side = trials[trial, 0], trials[trial, 1]
                for n in range(lanes):
                    if not symmetric:
                        inverse[n] = highest * stretch / max(high[n] - low[n], np.float32(1e-6))
                        centred = half * (highest - (low[n] + high[n]) * inverse[n])
                        offset[n] = min(max(np.floor(centred) + side, zero), highest)
                    else:  # there is one more code below zero, which a negative scale puts above
                        down, up = (high[n], -low[n]) if side else (-low[n], high[n])
                        step = max(down / middle, up / (highest - middle), np.float32(1e-6))
                        inverse[n], offset[n] = (-stretch if side else stretch) / step, middle
                    cross[n], energy[n] = 0, 1e-30
                for k in range(rows):
                    weight = importance[top + k]
                    for n in range(lanes):
                        code = np.rint(tile[k, n] * inverse[n])
                        code = min(max(code, -offset[n]), highest - offset[n])
                        cross[n] += weight * code * tile[k, n]
                        energy[n] += weight * code * code
                for n in range(lanes):  # the least-squares scale for these codes, and what it gains
                    scale = cross[n] / energy[n]
                    is_better = scale * cross[n] > best[n]
                    best[n] = scale * cross[n] if is_better else best[n]
                    scales[n] = scale * span[n] if is_better else scales[n]
                    zeros[n] = offset[n] if is_better else zeros[n]


search = compiled(_search, _SIGNATURE, error_model="numpy", fastmath={"nnan", "ninf", "nsz"})
