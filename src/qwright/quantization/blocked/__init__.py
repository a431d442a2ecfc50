"""Weight-only quantization, with a scale for each block of a weight's inner axis."""
