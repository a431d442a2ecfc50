"""Quantize and dequantize NumPy arrays, with the meaning of the ONNX operators."""

from qwright.kernels.linear import dequantize_linear, dynamic_quantize_linear, quantize_linear
from qwright.kernels.packing import pack, unpack
from qwright.kernels.ranges import ValueRange, value_range

__all__ = [
    "ValueRange",
    "dequantize_linear",
    "dynamic_quantize_linear",
    "pack",
    "quantize_linear",
    "unpack",
    "value_range",
]
