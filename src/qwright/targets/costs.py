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


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The time of each kind of work on one kind of processor, in multiply-adds of a float MatMul.

    `quantization/timing/` counts the work, and `benchmarks/costs.py` fits these to a machine.
    """

    channel_block: int  # the channels that a float convolution computes together (NCHWc)

    node: float  # to start any kernel
    multiply_add: float = 1
    weight: float  # to read one, which is all that a product of one row waits for
    output: float
    packing: float  # of an element of a right operand that is not constant

    integer_node: float
    integer_multiply_add: float
    integer_weight: float
    integer_output: float

    blocked_multiply_add: float  # in MatMulNBits
    blocked_byte: float  # of its weight
    block: float  # to scale one block's sum

    conv_multiply_add: float
    conv_weight: float
    conv_output: float
    narrow_multiply_add: float  # with fewer input channels than a block
    depthwise_multiply_add: float
    unfolding: float  # to copy an element into a matrix of windows (im2col)

    integer_conv_multiply_add: float
    integer_conv_output: float
    integer_tap: float  # for each output and place in the window
    integer_depthwise_multiply_add: float
    unaligned_depthwise_multiply_add: float  # with channels that fill no whole vectors
    integer_unfolding: float  # to copy the channels of one place in a window
    integer_group: float  # for each group and row

    recurrent_multiply_add: float
    integer_recurrent_multiply_add: float
    integer_step: float  # of an LSTM, which quantizes its state each time
    gate: float

    # For each element of a tensor.
    elementwise: float
    integer_elementwise: float
    transcendental: float
    normalization: float
    skip_normalization: float  # SkipLayerNormalization, which the runtime makes of an Add and one
    softmax: float
    find_range: float
    quantize: float
    dequantize: float
    transpose: float
    byte_transpose: float  # to or from the NHWC of integer convolutions
    reorder: float  # to or from the NCHWc of float ones
