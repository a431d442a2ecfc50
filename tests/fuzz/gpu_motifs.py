"""Motifs of what a GPU leaves to the CPU: int64 and IsNaN."""

import numpy as np

from tests.fuzz.builder import BOOL, F32, I64, motif

RULES = ("cast-int64-early", "narrow-int64", "narrow-indices", "spell-out-is-nan")


def _widened(g, x):
    """int64 values that a Cast makes of flags, or of int32."""
    flags = g.op("Greater", x, 0.0, dtype=BOOL)
    return g.cast(g.one_of(lambda: flags, lambda: g.cast(flags, np.int32))(), I64)


@motif(steps=True, bounds=("cast-int64-early",))
def moved_mask(g):
    mask = g.cast(g.pick(dtype=F32), I64)
    moved = g.with_axes("Unsqueeze", mask, [0], (1, *mask.shape))
    return [g.cast(g.cast(moved, g.one_of(F32, np.int32)), F32)]


@motif(steps=True, bounds=("narrow-int64",))
def counted_flags(g):
    counts = _widened(g, g.pick(dtype=F32))
    if g.chance(0.5):
        counts = g.op("CumSum", counts, g.integers(0), shape=counts.shape)
    for _ in range(g.one_of(1, 2)):
        counts = g.op(g.one_of("Add", "Sub", "Mul"), counts, g.usually(3, 2**31 - 1, -(2**20)))
    return [g.cast(counts, np.float64)]


@motif(steps=True, bounds=("narrow-indices",))
def flags_as_indices(g):
    indices = _widened(g, g.pick(dtype=F32))
    return [g.op("Gather", g.normal((2,), F32), indices, shape=indices.shape)]


@motif(steps=True, bounds=("spell-out-is-nan",))
def nan_to_zero(g):
    root = g.op("Sqrt", g.pick(dtype=F32))
    flags = g.op("IsNaN", root, dtype=BOOL)
    g.made.remove(root)  # an output must be finite
    return [g.op("Where", flags, g.constant(0, F32), root, dtype=F32)]
