"""Quantize every tensor with a static range, for a target that runs only whole node units."""
