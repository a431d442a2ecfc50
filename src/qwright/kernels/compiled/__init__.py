"""The kernels as machine code. Importing this package imports numba, so only big arrays do."""

from qwright.kernels.compiled.loops import run

__all__ = ["run"]
