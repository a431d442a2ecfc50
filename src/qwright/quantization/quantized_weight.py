"""A weight once it is rounded: in int8 columns, or in blocks packed as MatMulNBits reads them."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qwright.graph.weights import deferred
from qwright.kernels import pack, unpack
from qwright.kernels.blocks import BlockFormat, suits_float16
from qwright.kernels.formats import UINT8, Array
from qwright.quantization.algorithms.rtn import dequantize_blocks
from qwright.quantization.layers import ALL, WeightMatrix


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    original: WeightMatrix
    blocks: BlockFormat | None
    row_factors: Array | None  # by which the rows were multiplied before they were rounded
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
        matrix = self._scaled_values(columns)
        return matrix if self.row_factors is None else matrix / self.row_factors[:, np.newaxis]

    def planes(self) -> list["QuantizedWeight"]:
        """Return weights that kernels read. Each counts 4 times as much as the next, in the sum."""
        if (form := self.blocks) is None or len(form.planes) == 1:
            return [self]
        assert self.zero_points is not None
        (columns, blocks), zero_points = self.scales.shape.numpy(), self.zero_points

        def plane(bits: int, below: int) -> QuantizedWeight:
            def of(tensor: ir.TensorProtocol, *shape: int) -> ir.TensorProtocol:
                def compute() -> Array:
                    own = tensor.numpy().reshape(columns, -1) >> below & (1 << bits) - 1
                    return packed(own, bits, 8 // bits).reshape(columns, *shape)

                return deferred(compute, ir.DataType.UINT8, (columns, *shape))

            return replace(
                self,
                blocks=replace(form, bits=bits),
                values=of(self.values, blocks, form.size * bits // 8),
                zero_points=of(zero_points, -(-blocks * bits // 8)),
            )

        high, low = form.planes
        return [plane(high, low), plane(low, 0)]

    def with_columns_divided(self, factors: Array) -> "QuantizedWeight | None":
        """Return the blocked weight with other scales, or None if their type cannot hold them."""
        scales = self.scales

        def divided() -> Array:
            return np.asarray(scales.numpy() / factors[:, np.newaxis])

        if scales.dtype == ir.DataType.FLOAT16 and not suits_float16(divided()).all():
            return None
        dtype, shape = scales.dtype, scales.shape.numpy()
        return replace(self, scales=deferred(lambda: divided().astype(dtype.numpy()), dtype, shape))

    def _scaled_values(self, columns: slice) -> Array:
        scales = self.scales.numpy()[columns]
        if self.blocks is None:
            matrix = self.int8_values(self.original.axes).reshape(self.original.shape)
            return np.asarray(matrix[:, columns] * scales)
        values, zero_points = self.unpacked_values(columns), self.unpacked_zero_points(columns)
        return dequantize_blocks(values.T, scales.T, zero_points.T, self.blocks.size)

    def _unpacked(self, tensor: ir.TensorProtocol, columns: slice) -> Array:
        assert self.blocks is not None
        rows, bits = tensor.numpy()[columns], self.blocks.packed_bits
        shape = len(rows), rows.size * 8 // bits // len(rows)
        return rows.reshape(shape) if bits == 8 else unpack(rows, f"uint{bits}", shape).view(UINT8)


def packed(rows: Array, bits: int, multiple: int) -> Array:
    """Pack each row, padded to a multiple of this many values."""
    if padding := -rows.shape[1] % multiple:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    rows = np.ascontiguousarray(rows)
    return rows if bits == 8 else pack(rows.view(f"uint{bits}"), threads=1).reshape(len(rows), -1)
