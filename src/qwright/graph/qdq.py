"""What a QuantizeLinear or DequantizeLinear node says, with all that it leaves implied."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.boundary import Boundary
from qwright.graph.constants import constant
from qwright.graph.operators import Q, attribute, operand
from qwright.kernels.formats import E8M0, FLOAT32, Array, DType
from qwright.kernels.params import QuantParams


@dataclass(frozen=True)
class QuantBoundary(Boundary):
    """A Q that has left an input, or a DQ an output. The model's caller now does its work."""

    params: QuantParams
    arithmetic: DType

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.from_numpy(self.params.storage)

    def convert(self, array: Array) -> Array:
        if self.is_input:
            return self.params.quantize(array, precision=self.arithmetic)
        return self.params.dequantize(array, self.arithmetic)


def quant_params(node: ir.Node, dtype: ir.DataType | None, rank: int | None) -> QuantParams | None:
    """The parameters of a Q or DQ whose first input has this type and rank, as far as is known.

    None where they are not constant, or not well formed.
    """
    scale = constant(operand(node, 1))
    if scale is None:
        return None
    if node.op_type == Q:
        dtype = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    if operand(node, 2) is not None:
        zero_point = constant(operand(node, 2))
    else:
        zero_point = None if dtype is None else np.zeros(scale.shape, dtype.numpy())
    if zero_point is None or zero_point.size != scale.size:
        return None
    axis, block_size = attribute(node, "axis", 1), attribute(node, "block_size", 0)
    if axis < 0:
        axis += scale.ndim if block_size else rank or 0
    return QuantParams(scale, zero_point, axis, block_size)


def arithmetic_type(node: ir.Node, params: QuantParams) -> DType:
    """The type in which a Q divides or a DQ multiplies."""
    stated = attribute(node, "precision" if node.op_type == Q else "output_dtype")
    if stated:
        return ir.DataType(stated).numpy()
    return FLOAT32 if params.scale.dtype == E8M0 else params.scale.dtype


def division_type(q: ir.Node, params: QuantParams, opset: int) -> DType:
    """Before opset 23 the spec left a Q's precision open, and ONNX Runtime divides in float32."""
    return FLOAT32 if q.domain or opset < 23 else arithmetic_type(q, params)
