"""How many tokens a model can take, where it looks their positions up in a table."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import RESHAPES, attribute, operand, operator, producer
from qwright.kernels.formats import Array
from qwright.runtime.readers.fitting import fixed_size
from qwright.runtime.signature.inputs import table_shape

_KEEPS_NUMBERS = RESHAPES | {"Cast", "Expand", "Identity"}
_MOST_STEPS = 8
_LONGEST_BUFFER = 2**20


def read_max_tokens(model: ir.Model) -> int | None:
    """Return the fewest rows that any table has from the first token's position on."""
    counts = []
    for node in model.graph:
        if operator(node) == "Gather" and attribute(node, "axis", 0) == 0:
            shape = table_shape(operand(node, 0))
            rows = fixed_size(shape[0]) if shape is not None and len(shape) == 2 else None
            if rows and (first := _first_position(operand(node, 1))) is not None:
                counts.append(rows - first)
    return min((count for count in counts if count > 1), default=None)


def _first_position(value: ir.Value | None, steps: int = _MOST_STEPS) -> int | None:
    """Return the first token's number, if `value` counts up over a length that varies."""
    node = value.producer() if value is not None and steps else None
    if node is None:
        return None
    name, (a, b, c) = operator(node), (operand(node, index) for index in range(3))
    if name in _KEEPS_NUMBERS:
        return _first_position(a, steps - 1)
    if name == "CumSum":  # of a mask, in RoBERTa and OPT
        return 1 if _is_mask(a) and not attribute(node, "exclusive", 0) else None
    if name == "Range":
        return _offset(a) if _integers(b) is None and _offset(c) == 1 else None
    if name == "Slice" and _integers(c) is None and (buffer := _integers(a)) is not None:
        return _offset(b) if np.array_equal(buffer, np.arange(buffer.size)) else None
    if name not in ("Add", "Sub", "Mul"):
        return None
    for counted, other in [(a, b)] if name == "Sub" else [(a, b), (b, a)]:
        if (first := _first_position(counted, steps - 1)) is None:
            continue
        if name == "Mul":
            return first if _is_mask(other) else None
        if (offset := _offset(other)) is not None:
            return first + offset if name == "Add" else first - offset
    return None


def _is_mask(value: ir.Value | None) -> bool:
    while cast := producer(value, "Cast"):
        value = operand(cast, 0)
    is_fed = value is not None and value.is_graph_input() and "mask" in str(value.name).lower()
    return is_fed or producer(value, "Not") is not None


def _offset(value: ir.Value | None) -> int | None:
    """Return a single constant integer."""
    numbers = _integers(value)
    return int(numbers[0]) if numbers is not None and numbers.size == 1 else None


def _integers(value: ir.Value | None) -> Array | None:
    while step := producer(value, *RESHAPES, "Cast", "Identity"):
        value = operand(step, 0)
    tensor = constant_tensor(value)
    if tensor is None or not tensor.dtype.is_integer() or tensor.size > _LONGEST_BUFFER:
        return None
    return tensor.numpy().ravel()
