"""The ways to run an operator, and the units in which their cost is told."""

import enum
from dataclasses import dataclass


class Kernel(enum.StrEnum):
    """How a layer computes. With its weight's bits, each value names the change in a report."""

    DYNAMIC_INT8 = "dynamic"  # integers; the input's range is found at run time
    STATIC_INT8 = "static"  # integers; the input's range was measured on samples
    FLOAT = "weight"  # the weight is only stored narrow, and is dequantized as the model loads
    INT8_TABLE = "table"  # a lookup, of which only the rows read are dequantized
    BLOCKED = "blocked"  # a scale for each block of the weight; the input stays in float
    BLOCKED_TABLE = "blocked-table"


@dataclass(frozen=True)
class ElementCosts:
    """The time of a pass over one element of a tensor, in float multiply-adds of a MatMul."""

    scale: float = 12
    find_range: float = 6
    read_weight: float = 16  # which is all that a product of one row waits for
    leave_codes: float = 160  # between codes and float, with a convolution's change of layout
