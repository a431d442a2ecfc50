"""The least and the greatest value that a tensor can hold."""

from typing import NamedTuple

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import MOVES_DATA, operator, required
from qwright.graph.weights import BIG
from qwright.shapes import Shapes

_LONGEST_AXIS = 1 << 30  # of int32 elements, in the 4 GiB that a 32-bit device can address
_DEEPEST = 32
_LARGEST_READ = 16 * BIG  # bytes of a constant
_BOOL, _FLOAT = ir.DataType.BOOL, ir.DataType.FLOAT


class Range(NamedTuple):
    low: float
    high: float

    def fits(self, dtype: ir.DataType) -> bool:
        number = float if dtype.is_floating_point() else int
        return number(dtype.min) <= self.low and self.high <= number(dtype.max)


class Ranges:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._known = shapes, dict[ir.Value, Range | None]()

    def of(self, value: ir.Value, depth: int = 0) -> Range | None:
        """None for floats that may not be finite, and for what holds no numbers."""
        if value not in self._known:
            self._known[value] = self._find(value, depth)
        return self._known[value]

    def _find(self, value: ir.Value, depth: int) -> Range | None:
        dtype, node = self._shapes[value].dtype, value.producer()
        if dtype is None or not (dtype.is_integer() or dtype in (_BOOL, _FLOAT)):
            return None
        if (tensor := constant_tensor(value)) is not None and 0 < tensor.nbytes < _LARGEST_READ:
            number = float if dtype == _FLOAT else int
            found: Range | None = Range(number(tensor.numpy().min()), number(tensor.numpy().max()))
        else:
            found = self._of_result(node, depth + 1) if node and depth < _DEEPEST else None
        if dtype == _BOOL:
            return found if found in ((0, 0), (1, 1)) else Range(0, 1)
        if found is not None and found.fits(dtype):
            return found
        return None if dtype == _FLOAT else Range(int(dtype.min), int(dtype.max))

    def _of_result(self, node: ir.Node, depth: int) -> Range | None:
        name = operator(node)
        if name == "Where" and (condition := self.of(required(node), depth)) != (0, 1):
            return condition and self.of(required(node, 1 if condition.low else 2), depth)
        operands = [self.of(required(node, index), depth) for index in data_inputs(node)]
        ranges = [one for one in operands if one is not None]
        if not ranges or len(ranges) < len(operands):
            return None
        (low, high), (other_low, other_high) = ranges[0], ranges[-1]
        if name == "Cast" and self._shapes[node.outputs[0]].dtype not in (_BOOL, _FLOAT):
            return Range(int(low), int(high))
        if name == "Add":
            return Range(low + other_low, high + other_high)
        if name == "Sub":
            return Range(low - other_high, high - other_low)
        if name == "Mul":
            corners = [a * b for a in ranges[0] for b in ranges[1]]
            return Range(min(corners), max(corners))
        if name == "CumSum":
            shape = self._shapes.shape(required(node)) or [None]
            terms = max(size if isinstance(size, int) else _LONGEST_AXIS for size in shape)
            return Range(min(0, low * terms), max(0, high * terms))
        return Range(min(one.low for one in ranges), max(one.high for one in ranges))


def data_inputs(node: ir.Node) -> range:
    """Those whose elements make up the result, for the operators whose range is worked out."""
    name = operator(node)
    if name in MOVES_DATA or name in ("Cast", "CumSum"):
        return range(1)
    if name in ("Add", "Sub", "Mul", "Max", "Min", "Concat", "Where"):
        return range(name == "Where", len(node.inputs))
    return range(0)
