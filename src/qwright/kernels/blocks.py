"""Choose a scale and a zero point for each block of a matrix."""

from dataclasses import dataclass, replace

import numpy as np

from qwright.kernels.formats import FLOAT32, Array

# How far past the codes' range a block's own may reach. Fewer bits gain more from clipping.
_STRETCHES = {
    2: np.linspace(0.9, 1.9, 8),
    4: np.linspace(0.94, 1.17, 6),
    6: np.linspace(0.98, 1.04, 4),
    8: np.array([1, 0.995]),
}
# The scales that float16 holds within 2%, and with which its products stay finite.
_LEAST_HALF, _MOST_HALF = 2.0**-18, 2.0**7
_ERROR_BY_SIZE = 0.39  # the power of a block's size with which its squared error grows, as measured
_ERROR_WITHOUT_ZERO_POINT = 1.14


@dataclass(frozen=True)
class BlockFormat:
    """Codes are unsigned. A block is `size` rows of one column."""

    bits: int
    size: int
    symmetric: bool  # the zero point is the middle code, and is not stored
    negative_scales: bool = False  # a symmetric block may turn over, to use its one spare code
    float16_scales: bool = False  # whatever type they are stored in, float16 holds them exactly
    prefers_float16: bool = False  # the same, for each scale that is neither tiny nor huge

    @property
    def highest(self) -> int:
        return (1 << self.bits) - 1

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths that kernels read, highest first. None reads 6 bits, which are 4 and 2."""
        return (4, 2) if self.bits == 6 else (self.bits,)

    @property
    def packed_bits(self) -> int:
        """What a value takes until it is split into its planes."""
        return 8 if self.bits == 6 else self.bits

    @property
    def noise(self) -> float:
        """Its squared error, in proportion to that of any other format."""
        spread = self.size**_ERROR_BY_SIZE * (_ERROR_WITHOUT_ZERO_POINT if self.symmetric else 1)
        return float(spread / self.highest**2)

    def wider(self) -> "BlockFormat":
        """At 8 bits a zero point gains next to nothing."""
        if self.bits == 8:
            return self
        bits = min(2 * self.bits, 8)
        return replace(self, bits=bits, symmetric=self.symmetric or bits == 8)

    def nbytes(self, rows: int, columns: int, scale_bytes: int) -> int:
        scale_bytes = 2 if self.prefers_float16 else scale_bytes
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
        scale = self._storable(found[0], found[1], dtype)
        if self.prefers_float16:
            half = self._storable(found[0], found[1], np.dtype(np.float16))
            scale = np.where(suits_float16(scale), half, scale)
        return scale, found[1]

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


def suits_float16(scales: Array) -> Array:
    magnitudes = np.abs(scales)
    return np.asarray((magnitudes >= _LEAST_HALF) & (magnitudes <= _MOST_HALF))
