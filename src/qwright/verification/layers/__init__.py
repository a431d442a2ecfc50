"""Where in a model its error comes from."""

from qwright.verification.layers.analysis import layer_errors

__all__ = ["layer_errors"]
