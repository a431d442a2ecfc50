"""Sequences and optionals."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qwright.shapes.call import Call, Unknown
from qwright.shapes.declared import fact_of
from qwright.shapes.dim import Size, ceil_divide
from qwright.shapes.facts import MAX_INTEGERS, Fact, Kind, join
from qwright.shapes.operators.layout import joined
from qwright.shapes.registry import Output, infers


def element_of(container: Fact) -> Fact:
    return container.element or Fact()


def _resized(sequence: Fact, element: Fact, change: int) -> Fact:
    length = None if sequence.length is None else sequence.length + change
    return Fact(kind=Kind.SEQUENCE, element=element, length=length)


@infers("SequenceEmpty")
def empty(call: Call) -> Fact:
    return Fact.of_items([], ir.DataType(call.attribute("dtype", ir.DataType.FLOAT)))


@infers("SequenceConstruct")
def construct(call: Call) -> Fact:
    return Fact.of_items([call[index] for index in range(len(call.inputs))])


@infers("SequenceInsert")
def insert(call: Call) -> Fact:
    sequence, position = call[0], call.item(2, default=MAX_INTEGERS)
    if sequence.items is not None and isinstance(position, int):
        return Fact.of_items([*sequence.items[:position], call[1], *sequence.items[position:]])
    first = sequence.items == ()
    return _resized(
        sequence, call[1].without_values() if first else join(element_of(sequence), call[1]), 1
    )


@infers("SequenceErase")
def erase(call: Call) -> Fact:
    sequence, position = call[0], call.item(1, default=-1)
    if sequence.items is None or not isinstance(position, int):
        return _resized(sequence, element_of(sequence), -1)
    items = list(sequence.items)
    del items[position]
    return Fact.of_items(items, element_of(sequence).dtype)


@infers("SequenceAt")
def at(call: Call) -> Fact:
    items, position = call[0].items, call.item(1)
    return items[position] if items and isinstance(position, int) else element_of(call[0])


@infers("SequenceLength")
def length(call: Call) -> Fact:
    return Fact(ir.DataType.INT64, (), np.array(call[0].length, object))


@infers("SplitToSequence")
def split_to_sequence(call: Call) -> Fact:
    dtype = call[0].dtype
    if call[0].shape is None or (call.has(1) and call[1].shape is None):
        return Fact(kind=Kind.SEQUENCE, element=Fact(dtype))
    sizes = call.shape()
    axis = call.axis(call.attribute("axis", 0), len(sizes))

    def piece(*size: Size | None) -> Fact:
        return Fact(dtype, (*sizes[:axis], *size, *sizes[axis + 1 :]))

    count: Size | None
    if not call.has(1):
        count, element = sizes[axis], piece(1) if call.attribute("keepdims", 1) else piece()
    elif call.shape(1):
        if call[1].values is not None:
            return Fact.of_items([piece(size) for size in call.items(1)], dtype)
        count, element = call.shape(1)[0], piece(None)
    else:
        step = call.item(1)
        count = None if step is None else ceil_divide(sizes[axis], step)
        element = piece(step if step is not None and sizes[axis] % step == 0 else None)
        if isinstance(count, int) and 0 < count <= MAX_INTEGERS:
            return Fact.of_items(
                [piece(step)] * (count - 1) + [piece(sizes[axis] - step * (count - 1))]
            )
    return Fact(kind=Kind.SEQUENCE, element=element, length=count)


@infers("ConcatFromSequence", lambda call: element_of(call[0]).dtype)
def concat_from_sequence(call: Call) -> Output:
    sequence, axis, sizes = call[0], call.attribute("axis"), element_of(call[0]).shape
    if sizes is None:
        raise Unknown
    if call.attribute("new_axis"):
        axis = call.axis(axis, len(sizes) + 1)
        return (*sizes[:axis], sequence.length, *sizes[axis:])
    shapes = [tuple(s for s in item.shape or () if s is not None) for item in sequence.items or ()]
    if shapes and all(len(shape) == len(sizes) for shape in shapes):
        return joined(call, shapes, axis)
    axis = call.axis(axis, len(sizes))
    each = sizes[axis]
    total = None if each is None or sequence.length is None else each * sequence.length
    return (*sizes[:axis], total, *sizes[axis + 1 :])


@infers("Optional")
def optional(call: Call) -> Fact:
    if call.has(0):
        return replace(Fact.of_items([call[0]]), kind=Kind.OPTIONAL)
    stated = call.attribute("type")
    element = fact_of(stated.type, stated.shape, lambda _: None)
    return Fact(kind=Kind.OPTIONAL, element=element, items=(), length=0)


@infers("OptionalGetElement")
def get_element(call: Call) -> Fact:
    return element_of(call[0]) if call[0].kind is Kind.OPTIONAL else call[0]


@infers("OptionalHasElement")
def has_element(_: Call) -> Output:
    return ()
