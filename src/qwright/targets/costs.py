"""The ways to run an operator, and the units in which their cost is told."""

import enum
from dataclasses import dataclass


class Scheme(enum.StrEnum):
    """A way to run one operator. Each value names the change in a report."""

    DYNAMIC_INT8 = "int8-dynamic"  # int8 weights; the input's range is found at run time
    STATIC_INT8 = "int8-static"  # int8 weights; the input's range was measured on samples
    INT8_WEIGHT = "int8-weight"  # the weight is stored as int8, and the layer computes in float
    INT8_TABLE = "int8-table"  # an int8 table, of which only the rows read are dequantized
    BLOCKED = "blocked"  # a scale for each block of the weight; the input stays in float
    BLOCKED_TABLE = "blocked-table"


@dataclass(frozen=True)
class ElementCosts:
    """The time of a pass over one element of a tensor, in float multiply-adds of a MatMul."""

    scale: float = 12
    find_range: float = 6
    leave_codes: float = 160  # between codes and float, with a convolution's change of layout
