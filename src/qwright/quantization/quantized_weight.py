"""A weight once it is rounded: in int8 columns, or in blocks packed as MatMulNBits reads them."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.kernels import pack, unpack
from qwright.kernels.blocks import BlockFormat
from qwright.kernels.formats import UINT8, Array
from qwright.quantization.algorithms.rtn import dequantize_blocks
from qwright.quantization.layers import ALL, WeightMatrix


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    original: WeightMatrix
    blocks: BlockFormat | None
    values: ir.TensorProtocol  # in the `kept_axes`, or [columns, blocks, bytes of a block]
    scales: ir.TensorProtocol  # [columns], or [columns, blocks]
    zero_points: ir.TensorProtocol | None = None  # [columns, bytes], packed as the values are

    def int8_values(self, axes: tuple[int, ...]) -> Array:
        """Return them with the stored tensor's axes in this order."""
        order = list(map(self.original.kept_axes.index, axes))
        return np.ascontiguousarray(self.values.numpy().transpose(order))

    def unpacked_values(self, columns: slice = ALL) -> Array:
        """Return a row for each column of the matrix."""
        return self._unpacked(self.values, columns)[:, : self.original.shape[0]]

    def unpacked_zero_points(self, columns: slice = ALL) -> Array:
        assert self.zero_points is not None
        return self._unpacked(self.zero_points, columns)[:, : self.scales.shape.numpy()[1]]

    def dequantized(self, columns: slice) -> Array:
        """Return these columns of the matrix that it stands for."""
        scales = self.scales.numpy()[columns]
        if self.blocks is None:
            matrix = self.int8_values(self.original.axes).reshape(self.original.shape)
            return np.asarray(matrix[:, columns] * scales)
        values, zero_points = self.unpacked_values(columns), self.unpacked_zero_points(columns)
        return dequantize_blocks(values.T, scales.T, zero_points.T, self.blocks.size)

    def _unpacked(self, tensor: ir.TensorProtocol, columns: slice) -> Array:
        assert self.blocks is not None
        rows, bits = tensor.numpy()[columns], self.blocks.bits
        shape = len(rows), rows.size * 8 // bits // len(rows)
        return rows.reshape(shape) if bits == 8 else unpack(rows, f"uint{bits}", shape).view(UINT8)


def packed(rows: Array, bits: int, multiple: int) -> Array:
    """Pack each row, padded to a multiple of this many values."""
    if padding := -rows.shape[1] % multiple:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    rows = np.ascontiguousarray(rows)
    return rows if bits == 8 else pack(rows.view(f"uint{bits}"), threads=1).reshape(len(rows), -1)
