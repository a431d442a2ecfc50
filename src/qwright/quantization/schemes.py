"""`Scheme`: how a node's weights and activations are stored and computed."""

from dataclasses import dataclass

from qwright.kernels.blocks import BlockFormat
from qwright.quantization.layers import Layer
from qwright.targets import Kernel

_LIKE_INT8_COLUMNS = BlockFormat(8, 256, True)


@dataclass(frozen=True)
class Scheme:
    name: str  # in a report, which does not count a scheme without one
    kernel: Kernel
    blocks: BlockFormat | None = None  # without them, a weight is int8 with a scale for each column
    activation_bits: int = 8

    @staticmethod
    def of(kernel: Kernel, blocks: BlockFormat | None = None) -> "Scheme":
        return Scheme(f"int{blocks.bits if blocks else 8}-{kernel}", kernel, blocks)

    @property
    def is_integer_product(self) -> bool:
        """Whether the whole input is quantized with one scale, and multiplied as integers."""
        return self.kernel in (Kernel.DYNAMIC_INT8, Kernel.STATIC_INT8)

    @property
    def noise(self) -> float:
        """A weight's squared error, in proportion to that in any other scheme."""
        return (self.blocks or _LIKE_INT8_COLUMNS).noise

    def wider(self) -> "Scheme":
        """Return it with twice the bits, up to 8."""
        return Scheme.of(self.kernel, self.blocks.wider()) if self.blocks else self

    def nbytes(self, layer: Layer) -> int:
        """Return the size of a layer's weight, roughly."""
        if self.blocks is None:
            return layer.size
        return self.blocks.nbytes(*layer.matrix.shape, int(layer.matrix.dtype.itemsize))


DYNAMIC_INT8 = Scheme.of(Kernel.DYNAMIC_INT8)
STATIC_INT8 = Scheme.of(Kernel.STATIC_INT8)
INT8_WEIGHT = Scheme.of(Kernel.FLOAT)

_LONG_BLOCKS = (256, 128)  # with shorter ones, 8-bit MatMulNBits is no faster than float
_LEAST_INNER_SIZE = 512  # nor is it under this


def fast_8_bit_blocks(inner_size: int) -> BlockFormat | None:
    """Return the blocks in which 8-bit MatMulNBits beats float at this inner size, if any."""
    sizes = (n for n in _LONG_BLOCKS if inner_size >= _LEAST_INNER_SIZE and not inner_size % n)
    return next((BlockFormat(8, size, True, negative_scales=True) for size in sizes), None)
