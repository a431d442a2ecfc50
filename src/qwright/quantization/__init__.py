"""Quantization: find the layers, plan a scheme for each, then emit the edits."""
