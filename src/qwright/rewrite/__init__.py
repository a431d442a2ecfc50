"""Rules that rewrite a graph, and the driver that applies them."""
