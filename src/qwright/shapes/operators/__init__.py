"""Shape and value rules, one module for each family. Operators not here use onnx's inference."""

from qwright.shapes.operators import (  # noqa: F401
    arithmetic,
    attention,
    control_flow,
    elementwise,
    generators,
    indexing,
    layout,
    normalization,
    products,
    recurrent,
    reductions,
    resampling,
    sequences,
    text,
    windows,
)
