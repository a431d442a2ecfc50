"""`--dim NAME=N`: give a symbol one size."""

import numbers
from collections.abc import Mapping

import onnx_ir as ir

from qwright.graph.walk import graphs_under, values_of
from qwright.report import InputError, NothingToDo, listed, unknown_name
from qwright.shapes.declared import dim_name, input_symbols, name_of_unnamed
from qwright.shapes.dim import Dim, Size, substitute
from qwright.shapes.dim_text import read_expression
from qwright.shapes.engine import Engine

LARGEST_SIZE = 2**31 - 1


def fix_dims(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Fix these dims of the inputs, and each dim of the outputs that follows from them."""
    if not sizes:
        return
    symbols = input_symbols(model, expressions=True)
    unnamed = _unnamed_dims(model)
    _check(sizes, [*symbols, *unnamed])
    fixed: dict[str, Size] = {name: int(size) for name, size in sizes.items()}
    for name in (unnamed.keys() - symbols.keys()) & sizes.keys():
        value, axis = unnamed[name]
        assert value.shape is not None
        value.shape = value.shape.copy()
        value.shape[axis] = int(sizes[name])

    def resized(dim: int | ir.SymbolicDim) -> int | str | ir.SymbolicDim:
        if isinstance(dim, int) or not dim.value:
            return dim
        size = read_expression(dim.value, symbols)
        if size is None or (new := fixed.get(dim.value, substitute(size, fixed))) == size:
            return dim
        return new if isinstance(new, int) else str(new)

    for graph in graphs_under(model.graph):
        for value in values_of(graph):
            if value.shape is not None and not value.shape.is_static():
                value.shape = ir.Shape(list(map(resized, value.shape)))
    engine = Engine(model, certain=False)
    for value in model.graph.outputs:
        found = engine.fact(value, engine.scope).shape
        if value.shape is not None and found is not None and len(found) == len(value.shape):
            pairs = zip(found, value.shape, strict=True)
            value.shape = ir.Shape([new if isinstance(new, int) else old for new, old in pairs])


def open_dims(model: ir.Model) -> list[str]:
    """The names that `fix_dims` needs to leave no input with a dynamic dim."""
    symbols = input_symbols(model, expressions=True)
    free = [name for name, size in symbols.items() if size == Dim.symbol(name)]
    return list(dict.fromkeys([*free, *_unnamed_dims(model)]))


def _unnamed_dims(model: ir.Model) -> dict[str, tuple[ir.Value, int]]:
    return {
        name_of_unnamed(value, axis): (value, axis)
        for value in model.graph.inputs
        for axis, dim in enumerate(value.shape or ())
        if (dim < 0 if isinstance(dim, int) else not dim_name(dim))
    }


def _check(sizes: Mapping[str, int], names: list[str]) -> None:
    for name, size in sizes.items():
        if name not in names:
            own = f"The model's are: {listed(names, limit=20)}." if names else "The model has none."
            raise NothingToDo(*unknown_name("symbolic dim", name, names, own).args)
        if not isinstance(size, numbers.Integral) or not 0 <= int(size) <= LARGEST_SIZE:
            raise InputError(f"--dim {name}={size} is no size. Give a whole number from 0 up.")
