"""Choose a scale and a zero point for each block of a matrix."""

from dataclasses import dataclass, replace

import numpy as np

from qwright.kernels.formats import FLOAT32, Array

# How far past the codes' range a block's own may reach. Fewer bits gain more from clipping.
_STRETCHES = {2: np.linspace(0.9, 1.9, 8), 4: np.linspace(0.94, 1.17, 6), 8: np.array([1, 0.995])}


@dataclass(frozen=True)
class BlockFormat:
    """Codes are unsigned. A block is `size` rows of one column."""

    bits: int
    size: int
    symmetric: bool  # the zero point is the middle code, and is not stored
    negative_scales: bool = False  # a symmetric block may turn over, to use its one spare code
    float16_scales: bool = False  # whatever type they are stored in, float16 holds them exactly

    @property
    def highest(self) -> int:
        return (1 << self.bits) - 1

    def wider(self) -> "BlockFormat":
        """At 8 bits a zero point gains next to nothing."""
        if self.bits == 8:
            return self
        return replace(self, bits=2 * self.bits, symmetric=self.symmetric or self.bits == 4)

    def nbytes(self, rows: int, columns: int, scale_bytes: int) -> int:
        codes = (self.size + (not self.symmetric)) * self.bits / 8
        return int(columns * -(-rows // self.size) * (codes + scale_bytes))

    def search(
        self, matrix: Array, importance: Array | None, dtype: np.dtype
    ) -> tuple[Array, Array]:
        """The scales and zero points with the least squared error, each row's weighed.

        Both are float32, and the scales are values of `dtype`.
        """
        from qwright.kernels.compiled.search import search

        sides = (0, 1) if self.negative_scales or not self.symmetric else (0,)
        trials = np.array([(s, side) for s in _STRETCHES[self.bits] for side in sides], FLOAT32)
        weights = np.ones(len(matrix)) if importance is None else importance / importance.max()
        found = np.empty((2, -(-len(matrix) // self.size), matrix.shape[1]), FLOAT32)
        given = np.ascontiguousarray(matrix, FLOAT32), weights.astype(FLOAT32), trials
        search(*given, self.size, self.highest, self.symmetric, found)
        dtype = np.dtype(np.float16) if self.float16_scales else dtype
        return self._storable(found[0], found[1], dtype), found[1]

    def _storable(self, scale: Array, zero_point: Array, dtype: np.dtype) -> Array:
        """Scales of that type, with which no code overflows and no small block is lost."""
        limits, steps = np.finfo(dtype), np.maximum(zero_point, self.highest - zero_point)
        size = np.minimum(np.abs(scale), limits.max * (1 - limits.eps) / steps)
        stored = size.astype(dtype)
        # Subnormal scales lie far apart, and the one below would clip the block.
        np.nextafter(stored, 1, out=stored, where=(stored < size) & (size < limits.tiny))
        # Any scale suits a block of zeros, but a tiny one makes subnormal products, which are slow.
        is_usable = stored.astype(FLOAT32) >= np.finfo(FLOAT32).tiny
        usable: Array = np.where(is_usable, np.copysign(stored, scale), FLOAT32.type(1))
        return usable
