"""Between facts and the types and shapes that a model declares."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from qwright.shapes.dim import Dim, Size
from qwright.shapes.dim_text import read_expression
from qwright.shapes.facts import Fact, Kind

_CONTAINERS = {Kind.SEQUENCE: ir.SequenceType, Kind.OPTIONAL: ir.OptionalType}
_KINDS: dict[type, Kind] = {ir.TensorType: Kind.TENSOR, ir.SparseTensorType: Kind.TENSOR} | {
    container: kind for kind, container in _CONTAINERS.items()
}


def fact_of(declared: Any, shape: ir.Shape | None, read: Callable[[str], Size | None]) -> Fact:
    """`read` gives the size that a dim's name stands for."""
    kind = _KINDS.get(type(declared))
    if kind is Kind.SEQUENCE:  # a name in its type may stand for another size in each item
        return Fact(kind=kind, element=fact_of(declared.elem_type, shape, lambda _: None))
    if kind is Kind.OPTIONAL:
        return Fact(kind=kind, element=fact_of(declared.elem_type, shape, read))
    dtype = None if kind is None else declared.dtype
    if shape is None:
        return Fact(dtype or None)
    sizes = (
        (dim if dim >= 0 else None)
        if isinstance(dim, int)
        else read(name)
        if (name := dim_name(dim))
        else None
        for dim in shape
    )
    return Fact(dtype or None, tuple(sizes))


def declaration_of(fact: Fact, write: Callable[[Dim], str | None]) -> tuple[Any, ir.Shape | None]:
    """The inverse of `fact_of`."""
    if fact.kind is not Kind.TENSOR:
        element, shape = declaration_of(fact.element or Fact(), write)
        return element and _CONTAINERS[fact.kind](element), shape
    if fact.dtype is None:
        return None, None
    if fact.shape is None:
        return ir.TensorType(fact.dtype), None
    dims = [write(size) if isinstance(size, Dim) else size for size in fact.shape]
    return ir.TensorType(fact.dtype), ir.Shape(dims)


def type_proto(fact: Fact, write: Callable[[Dim], str | None]) -> onnx.TypeProto:
    declared, shape = declaration_of(fact, write)
    proto = onnx.TypeProto()
    if declared is not None:
        ir.serde.serialize_type_into(proto, declared)
        if shape is not None:
            ir.serde.serialize_shape_into(proto, shape)
    return proto


def dim_name(dim: int | ir.SymbolicDim) -> str | None:
    """Some exporters give every dim that varies the same non-name. Those need not be equal."""
    return None if isinstance(dim, int) or dim.value in ("", "?", "*", "None", "-1") else dim.value


def dim_names(value: ir.Value) -> list[str]:
    return [name for dim in value.shape or () if (name := dim_name(dim))]


def input_symbols(model: ir.Model, *, expressions: bool) -> dict[str, Size]:
    """What each name among the inputs' dims stands for.

    With `expressions`, a name such as `past + seq` is read as that, if its parts name dims too.
    """
    names = dict.fromkeys(name for value in model.graph.inputs for name in dim_names(value))
    known: dict[str, Size] = {name: Dim.symbol(name) for name in names}
    for name in sorted(names, key=len) if expressions else ():
        others = {other: size for other, size in known.items() if other != name}
        if isinstance(size := read_expression(name, others), Dim):
            known[name] = size
    return known


def name_of_unnamed(value: ir.Value, axis: int) -> str:
    return f"{value.name}_dim{axis}"
