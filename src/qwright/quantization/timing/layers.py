"""The time of a product, a convolution and an LSTM, by their shapes.

Each is linear in the costs, which is what lets a benchmark fit them.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from qwright.graph.operators import attribute
from qwright.runtime.resizing import Shape
from qwright.targets.costs import Costs

_ALIGNMENT = 4  # of channels, without which a convolution is unfolded into a product
_VECTOR = 16  # the channels or columns that an integer kernel computes together


class Work(Protocol):
    """What one layer computes in one run."""

    def in_float(self, costs: Costs) -> float: ...

    def in_integers(self, costs: Costs) -> float: ...


def _padded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class MatrixProduct:
    """Rows times a constant matrix."""

    rows: float
    inner: int
    columns: int

    def in_float(self, costs: Costs) -> float:
        each_weight = self.rows * costs.multiply_add + costs.weight
        return costs.node + self._weights * each_weight + self._outputs * costs.output

    def in_integers(self, costs: Costs) -> float:
        """Return the time from a quantized input to a float output."""
        each_weight = self.rows * costs.integer_multiply_add + costs.integer_weight
        scaling = self._outputs * costs.integer_output
        return costs.integer_node + self._weights * each_weight + scaling

    def in_blocks(self, costs: Costs, bits: int, size: int) -> float:
        """Return the time of MatMulNBits at accuracy level 4, which quantizes its own input."""
        each_weight = self.rows * (costs.blocked_multiply_add + costs.block / size)
        each_weight = each_weight + bits / 8 * costs.blocked_byte
        quantizing = self.rows * self.inner * (costs.find_range + costs.quantize)
        weights = _padded(self.inner, size) * self.columns
        return costs.integer_node + weights * each_weight + quantizing

    @property
    def _weights(self) -> int:
        return self.inner * _padded(self.columns, _VECTOR)

    @property
    def _outputs(self) -> float:
        return self.rows * self.columns


@dataclass(frozen=True)
class Convolution:
    positions: float  # of its output, over the batch
    inputs: int  # channels, in each group
    outputs: int  # channels, in all
    groups: int
    window: Shape
    is_strided: bool

    @staticmethod
    def of(node: ir.Node, weight: Shape, positions: float) -> "Convolution":
        outputs, inputs, *window = weight
        is_strided = max(attribute(node, "strides") or [1]) > 1
        groups = attribute(node, "group", 1)
        return Convolution(positions, inputs, outputs, groups, tuple(window), is_strided)

    def is_blocked(self, costs: Costs) -> bool:
        """Return whether it runs in the NCHWc layout in float."""
        block = costs.channel_block
        if len(self.window) != 2:
            return False
        if self.groups == 1:
            return self.is_narrow(costs) or not self.inputs % _ALIGNMENT
        if self._is_depthwise:
            return not self.outputs % _ALIGNMENT
        return not (self.inputs % block or self.outputs // self.groups % block)

    def is_narrow(self, costs: Costs) -> bool:
        """Return whether it has too few channels for a block, and so reads them as they are."""
        return self.groups == 1 and self.inputs < costs.channel_block

    def in_float(self, costs: Costs) -> float:
        outputs, inputs, block = self.outputs, self.inputs, costs.channel_block
        if not self.is_blocked(costs):
            weights = outputs * inputs * self._taps
            copied = self.positions * self.groups * inputs * self._taps
            products = weights * (self.positions * costs.multiply_add + costs.conv_weight)
            passes = copied * (costs.packing + costs.unfolding * self._is_unfolded)
            return costs.node + products + passes + self.positions * outputs * costs.output
        if self._is_depthwise:
            each = costs.depthwise_multiply_add
        elif self.is_narrow(costs):
            each = costs.narrow_multiply_add
        else:
            each, inputs = costs.conv_multiply_add, _padded(inputs, block)
        each_channel = inputs * self._taps * (self.positions * each + costs.conv_weight)
        each_channel = each_channel + self.positions * costs.conv_output
        return costs.node + _padded(outputs, block) * each_channel

    def in_integers(self, costs: Costs) -> float:
        """Return the time from a quantized input to a quantized output, both in NHWC."""
        taps = self._taps
        if self._is_depthwise:
            is_aligned = not self.outputs % _VECTOR
            aligned, other = (
                costs.integer_depthwise_multiply_add,
                costs.unaligned_depthwise_multiply_add,
            )
            each_output = taps * (aligned if is_aligned else other) + costs.integer_conv_output
            return costs.integer_node + self.positions * self.outputs * each_output
        columns = self.groups * _padded(self.outputs // self.groups, _VECTOR)
        if self.groups == 1 and not self.inputs % _ALIGNMENT:
            each_tap = self.inputs * costs.integer_conv_multiply_add + costs.integer_tap
            each_position = columns * (taps * each_tap + costs.integer_conv_output)
        else:
            inner = _padded(self.inputs * taps, _ALIGNMENT)
            each_column = inner * costs.integer_multiply_add + costs.integer_conv_output
            each_group = costs.integer_group + taps * costs.integer_unfolding * self._is_unfolded
            each_position = columns * each_column + self.groups * each_group
        reading = self.outputs * self.inputs * taps * costs.integer_weight
        return costs.integer_node + self.positions * each_position + reading

    @property
    def _taps(self) -> int:
        return math.prod(self.window)

    @property
    def _is_depthwise(self) -> bool:
        return self.groups > 1 and (self.inputs, self.outputs) == (1, self.groups)

    @property
    def _is_unfolded(self) -> bool:
        return self._taps > 1 or self.is_strided


@dataclass(frozen=True)
class Recurrence:
    """The product of an LSTM with its own last output, step by step, and its gates."""

    steps: float  # in all directions
    batch: int
    hidden: int

    def in_float(self, costs: Costs) -> float:
        return self._time(costs, costs.recurrent_multiply_add, costs.multiply_add)

    def in_integers(self, costs: Costs) -> float:
        time = self._time(costs, costs.integer_recurrent_multiply_add, costs.integer_multiply_add)
        return time + self.steps * costs.integer_step

    def _time(self, costs: Costs, first_row: float, later_row: float) -> float:
        each_gate = self.hidden * (first_row + (self.batch - 1) * later_row)
        return self.steps * 4 * self.hidden * (each_gate + self.batch * costs.gate)
