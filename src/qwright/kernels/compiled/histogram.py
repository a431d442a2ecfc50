"""Count each channel's values on a log scale."""

import numpy as np
from numba import types

from qwright.kernels.compiled.loops import compiled

_SIGNATURE = types.void(
    types.Array(types.float32, 3, "C", readonly=True),
    types.int32,
    types.int32,
    types.float32[:, :, ::1],
)


def _count(values, shift, first_bin, counts):  # type: ignore[no-untyped-def]
    """`values` is [outer, channel, inner], and `counts` is [channel, sign, bin].

    A magnitude's bin is its bits without the last `shift`, less `first_bin`.
    """
    bits, last = values.view(np.int32), counts.shape[2] - 1
    for outer in range(values.shape[0]):
        for channel in range(values.shape[1]):
            for inner in range(values.shape[2]):
                word = bits[outer, channel, inner]
                place = min(max(((word & 0x7FFFFFFF) >> shift) - first_bin, 0), last)
                counts[channel, np.uint32(word) >> 31, np.uint32(place)] += 1


count = compiled(_count, _SIGNATURE)
