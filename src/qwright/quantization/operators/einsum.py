"""Einsum of one tensor with one weight."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import attribute, required
from qwright.quantization.layers import Layer, Weight
from qwright.quantization.operators.spec import PRODUCT_KERNELS, LazyShapes, Product
from qwright.quantization.rows import Rows
from qwright.rewrite.editor import Editor

_ELLIPSIS = "..."


class _Equation(NamedTuple):
    """A letter for each axis. Those of an ellipsis are digits."""

    given: str
    weight: str
    output: str

    @staticmethod
    def of(node: ir.Node, slot: int, rank: int | None) -> "_Equation | None":
        """`rank` is that of the input that is not the weight."""
        inputs, arrow, output = attribute(node, "equation", "").replace(" ", "").partition("->")
        if len(terms := inputs.split(",")) != 2 or _ELLIPSIS in terms[slot]:
            return None
        if not arrow:
            single = (letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
            output = _ELLIPSIS + "".join(sorted(single))
        given = terms[1 - slot]
        if _ELLIPSIS in given and rank is None:
            return None
        digits = "0123456789"[: rank + 3 - len(given)] if rank and _ELLIPSIS in given else ""
        given, output = (term.replace(_ELLIPSIS, digits) for term in (given, output))
        return _Equation(given, terms[slot], output)

    @property
    def summed(self) -> str:
        return "".join(letter for letter in self.weight if letter not in self.output)

    @property
    def positions(self) -> str:
        return "".join(letter for letter in self.given if letter not in self.summed)

    @property
    def columns(self) -> str:
        return "".join(letter for letter in self.weight if letter in self.output)

    @property
    def has_rows(self) -> bool:
        is_plain = all(len(set(term)) == len(term) for term in self)
        return is_plain and set(self.summed) <= set(self.given)

    @property
    def is_product(self) -> bool:
        """Whether each axis of the output comes from just one of the inputs."""
        return self.has_rows and sorted(self.positions + self.columns) == sorted(self.output)


class Einsum(Product):
    operators = ("Einsum",)

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        for slot, shape in stored.items():
            is_pair = len(node.inputs) == 2 and len(stored) == 1
            found = is_pair and _Equation.of(node, slot, shapes.rank(required(node, 1 - slot)))
            if not (found and found.summed and found.columns and found.has_rows):
                yield Weight(slot, tuple(range(len(shape) - 1)))
                continue
            inner = tuple(map(found.weight.index, found.summed))
            rows = Rows(tuple(map(found.given.index, found.summed)))
            pairs = zip(inner, rows.axes, strict=True)
            given = required(node, 1 - slot)
            if any((shape[own] == 1) != shapes.is_one(given, other) for own, other in pairs):
                yield Weight(slot, inner)  # a summed axis is broadcast
            else:
                yield Weight(slot, inner, PRODUCT_KERNELS * found.is_product, rows, 1 - slot)

    def input_rows(self, layer: Layer, edit: Editor) -> ir.Value:
        found = _equation(layer, edit)
        value = _reordered(layer, layer.input, found.given, found.positions + found.summed, edit)
        if len(found.summed) == 1:
            return value
        return _reshaped(layer, value, len(found.positions), (layer.inner_size,), edit)

    def result(self, layer: Layer, product: ir.Value, edit: Editor) -> ir.Value:
        found = _equation(layer, edit)
        if len(found.columns) > 1:
            sizes = layer.matrix.sizes(layer.matrix.column_axes)
            product = _reshaped(layer, product, len(found.positions), sizes, edit)
        return _reordered(layer, product, found.positions + found.columns, found.output, edit)


def _equation(layer: Layer, edit: Editor) -> _Equation:
    found = _Equation.of(layer.node, layer.weight.slot, edit.shapes[layer.input].rank)
    assert found is not None
    return found


def _reordered(layer: Layer, value: ir.Value, old: str, new: str, edit: Editor) -> ir.Value:
    if old == new:
        return value
    return edit.op(layer.node, "Transpose", value, perm=list(map(old.index, new)))


def _reshaped(
    layer: Layer, value: ir.Value, kept: int, sizes: tuple[int, ...], edit: Editor
) -> ir.Value:
    shape = edit.constant(layer.node, np.array([*[0] * kept, *sizes], np.int64), "shape")
    return edit.op(layer.node, "Reshape", value, shape)
