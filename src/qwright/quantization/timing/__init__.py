"""Predict how long ONNX Runtime takes on a CPU, from shapes and a target's costs."""
