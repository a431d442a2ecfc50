"""Foresee what a target will make of a model, from its table alone."""

from qwright.verification.checking.checker import check_model

__all__ = ["check_model"]
