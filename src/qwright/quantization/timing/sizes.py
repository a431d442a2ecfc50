"""The shape of every tensor at the input sizes that time is planned for."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from qwright.graph.walk import required_inputs
from qwright.quantization.samples import Samples
from qwright.runtime.resizing import Shape, shapes_of
from qwright.runtime.signature import Signature
from qwright.runtime.sizes import dims_of, guesses, roles_of
from qwright.shapes import Shapes
from qwright.shapes.declared import dim_name, name_of_unnamed

_LOOKED_AT = 9  # samples, of which the one of median size counts


class Sizes:
    def __init__(self, model: ir.Model, inputs: Mapping[str, Shape], growth: float = 1) -> None:
        self.growth = growth  # of the inputs, over those of a sample
        # Inference from plain numbers also resolves what no expression of symbols could.
        declared = {x: x.shape for x in required_inputs(model) if x.name in inputs}
        try:
            for value in declared:
                value.shape = ir.Shape(inputs[str(value.name)])
            self._shapes = Shapes(model)
        finally:
            for value, shape in declared.items():
                value.shape = shape

    @staticmethod
    def planned(model: ir.Model, samples: Samples | None, dims: Mapping[str, int]) -> "Sizes":
        """Return those of a typical sample or else of a guess, but with these sizes for `dims`."""
        inputs = _typical(samples) if samples and samples.feeds else _guessed(model)
        own = dict(inputs)
        for value in required_inputs(model):
            shape = inputs.get(name := str(value.name), ())
            if value.shape is not None and len(value.shape) == len(shape):
                names = (
                    dim_name(dim) or name_of_unnamed(value, axis)
                    for axis, dim in enumerate(value.shape)
                )
                inputs[name] = tuple(map(dims.get, names, shape))
        changed = (x for x in own if own[x] != inputs[x] and all(own[x]) and all(inputs[x]))
        growths = (math.prod(inputs[name]) / math.prod(own[name]) for name in changed)
        return Sizes(model, inputs, next(growths, 1))

    def shape(self, value: ir.Value | None) -> Shape | None:
        """Return None for one that depends on the inputs' values, or that these sizes break."""
        shape = None if value is None else self._shapes[value].static_shape()
        return shape if shape is not None and min(shape, default=1) > 0 else None

    def elements(self, value: ir.Value | None) -> int:
        """Return 0 if the shape is not known."""
        shape = self.shape(value)
        return 0 if shape is None else math.prod(shape)


def _typical(samples: Samples) -> dict[str, Shape]:
    found = [shapes_of(feed) for feed in samples.spread(_LOOKED_AT).feeds]
    found.sort(key=lambda shapes: sum(map(math.prod, shapes.values())))
    return found[len(found) // 2]


def _guessed(model: ir.Model) -> dict[str, Shape]:
    inputs = required_inputs(model)
    sizes = next(guesses(roles_of(inputs, Signature.of(model)), second=False))
    return {
        str(value.name): tuple(sizes[x] if isinstance(x, str) else x for x in dims_of(value))
        for value in inputs
        if value.shape is not None
    }
