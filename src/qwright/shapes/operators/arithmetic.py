"""The values of small tensors through arithmetic, comparisons and casts."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.kernels.formats import Array
from qwright.shapes.call import Call, Unknown
from qwright.shapes.dim import Dim, Size, at_most, bounds, equal, maximum, minimum, product
from qwright.shapes.facts import LONGEST_EXPRESSION, Fact, carries_values
from qwright.shapes.registry import computes

_EXACT_FOR_SIZES = (ir.DataType.FLOAT, ir.DataType.DOUBLE)  # for any size below 2**24


@dataclass(frozen=True)
class Ratio:
    """A size that was cast to a float and scaled, on its way to being rounded to a size again."""

    top: Size
    bottom: int


def operands(call: Call) -> list[Array]:
    """Every input's values, None for the unknown ones. At least one must be known."""
    facts = [fact for fact in call.inputs if fact is not None]
    if not any(fact.may_have_values for fact in facts):
        raise Unknown
    return [values_of(fact) for fact in facts]


def values_of(fact: Fact) -> Array:
    if fact.values is not None:
        return fact.values
    if not carries_values(fact.dtype, fact.shape):
        raise Unknown
    return np.full(fact.static_shape() or (), None, object)


def _each(function: Callable[..., Any], result: Fact, *arrays: Array) -> Array:
    """Apply to each element, and keep only what the result's type holds."""
    assert result.dtype is not None
    dtype = result.dtype

    def apply(*items: Any) -> Any:
        return None if any(item is None for item in items) else _stored(function(*items), dtype)

    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(apply, len(arrays), 1)(*arrays), object)


def _stored(item: Any, dtype: ir.DataType) -> Any:
    if item is None:
        return None
    if isinstance(item, Dim) and len(item.text) > LONGEST_EXPRESSION:
        return None
    if dtype.is_floating_point():
        if isinstance(item, Dim | Ratio):
            return item if dtype in _EXACT_FOR_SIZES else None
        if isinstance(item, int) and float(item) != item:  # it would be rounded twice
            return None
        return float(np.array(float(item)).astype(dtype.numpy()))
    if dtype == ir.DataType.BOOL:
        return int(item)
    limits, (low, high) = np.iinfo(dtype.numpy()), bounds(item)
    if isinstance(item, Dim) and dtype.bitwidth >= 32:  # no tensor is that long
        return item if low >= 0 or limits.min < 0 else None
    return item if limits.min <= low and high <= limits.max else None


def _ratio(item: Any) -> Ratio:
    if isinstance(item, float):
        top, bottom = item.as_integer_ratio()
        if bottom > 256:  # beyond that, the product would be rounded
            raise Unknown
        return Ratio(top, bottom)
    return item if isinstance(item, Ratio) else Ratio(item, 1)


def _on_floats(name: str, a: Any, b: Any) -> Any:
    x, y = _ratio(a), _ratio(b)
    if any(r.bottom & (r.bottom - 1) for r in (x, y)):  # already rounded: only Floor may follow
        return None
    if name == "Mul":
        return Ratio(x.top * y.top, x.bottom * y.bottom)
    if name == "Div":
        top = y.top
        return Ratio(x.top * y.bottom, x.bottom * top) if isinstance(top, int) and top > 0 else None
    combine = operator.add if name == "Add" else operator.sub
    return Ratio(combine(x.top * y.bottom, y.top * x.bottom), x.bottom * y.bottom)


def _truncated(call: Call, a: Size, b: Size) -> Size | None:
    if isinstance(b, int) and b < 0:
        a, b = -a, -b
    if not call.is_nonnegative(b):
        return None
    return a // b if call.is_nonnegative(a) else maximum(a, 0) // b - maximum(-a, 0) // b


@computes("Add Sub Mul Div")
def arithmetic(call: Call, result: Fact) -> Array:
    name = call.node.op_type
    plain = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}.get(name, np.divide)

    def apply(a: Any, b: Any) -> Any:
        if result.dtype is not None and result.dtype.is_floating_point():
            static = isinstance(a, float) and isinstance(b, float)
            return plain(a, b) if static else _on_floats(name, a, b)
        return _truncated(call, a, b) if name == "Div" else plain(a, b)

    return _each(apply, result, *operands(call))


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "Neg": operator.neg,
    "Abs": lambda a: maximum(a, -a),
    "Relu": lambda a: maximum(a, 0),
    "Min": minimum,
    "Max": maximum,
    "Sum": lambda *sizes: sum(sizes),
    "Not": lambda a: 1 - a,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Less": lambda a, b: at_most(a + 1, b),
    "LessOrEqual": at_most,
    "Greater": lambda a, b: at_most(b + 1, a),
    "GreaterOrEqual": lambda a, b: at_most(b, a),
}


def _integer_operands(call: Call) -> list[Array]:
    if call[0].dtype is None or call[0].dtype.is_floating_point():
        raise Unknown
    return operands(call)


@computes(_ON_INTEGERS)
def on_integers(call: Call, result: Fact) -> Array:
    return _each(_ON_INTEGERS[call.node.op_type], result, *_integer_operands(call))


@computes("Equal")
def equals(call: Call, result: Fact) -> Array:
    def apply(a: Size, b: Size) -> bool | None:
        """Exporters test a size against -1 before an Expand."""
        for size, other in ((a, b), (b, a)):
            if isinstance(other, int) and other < 0 and call.is_nonnegative(size):
                return False
        return equal(a, b)

    return _each(apply, result, *_integer_operands(call))


@computes("Mod")
def remainder(call: Call, result: Fact) -> Array:
    def apply(a: Size, b: Size) -> Size | None:
        positive = call.is_nonnegative(a) and call.is_nonnegative(b)
        return a % b if positive or not call.attribute("fmod") else None

    return _each(apply, result, *_integer_operands(call))


@computes("Clip")
def clip(call: Call, result: Fact) -> Array:
    values = _integer_operands(call)[0]
    for index, limit in ((1, maximum), (2, minimum)):
        if call.has(index):
            values = _each(limit, result, values, values_of(call[index]))
    return values


@computes("Where")
def where(call: Call, _: Fact) -> Any:
    def choose(condition: int | None, a: Any, b: Any) -> Any:
        if condition is None:
            return a if isinstance(a, int | Dim) and a == b else None
        return a if condition else b

    return np.frompyfunc(choose, 3, 1)(*operands(call))


@computes("Floor Ceil")
def rounded(call: Call, result: Fact) -> Array:
    up = call.node.op_type == "Ceil"

    def apply(item: Any) -> Any:
        if isinstance(item, float):
            return np.ceil(item) if up else np.floor(item)
        ratio = _ratio(item)
        return (ratio.top + (ratio.bottom - 1) * up) // ratio.bottom

    return _each(apply, result, *operands(call))


@computes("Cast CastLike")
def cast(call: Call, result: Fact) -> Array:
    def apply(item: Any) -> Any:
        if result.dtype == ir.DataType.BOOL:
            zero = item == 0 if isinstance(item, float) else equal(_ratio(item).top, 0)
            return None if zero is None else not zero
        if result.dtype is not None and result.dtype.is_floating_point():
            return item
        if isinstance(item, float):
            return int(item)
        return _truncated(call, _ratio(item).top, _ratio(item).bottom)

    if call[0].values is None:
        raise Unknown
    return _each(apply, result, call[0].values)


@computes("ReduceProd ReduceSum ReduceMin ReduceMax")
def reduced(call: Call, result: Fact) -> Array:
    items = list(_integer_operands(call)[0].flat)
    if result.shape not in ((), (1,)) or None in items:
        raise Unknown
    combine = {"Prod": operator.mul, "Sum": operator.add, "Min": minimum, "Max": maximum}
    total = functools.reduce(combine[call.node.op_type.removeprefix("Reduce")], items)
    return _each(lambda item: item, result, np.array(total, object))


@computes("Size")
def size(call: Call, _: Fact) -> Size:
    return product(call.shape())
