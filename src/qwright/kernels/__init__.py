"""Quantize and dequantize NumPy arrays, with the meaning of the ONNX operators."""

from qwright.kernels.linear import dequantize_linear, quantize_linear

__all__ = ["dequantize_linear", "quantize_linear"]
