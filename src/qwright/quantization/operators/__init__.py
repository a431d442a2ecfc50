"""The operators that read weights, a module for each family, and the search for their layers."""

import importlib
import itertools
import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from qwright.graph.constants import constant_tensor, is_overridable
from qwright.graph.operators import DQ, attribute, operand, operator, producer, required
from qwright.graph.walk import all_nodes
from qwright.quantization.layers import Layer, WeightMatrix
from qwright.quantization.operators.spec import SPECS, LazyShapes

FLOAT_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)

for _module in pkgutil.iter_modules(__path__):  # importing a spec registers it
    importlib.import_module(f"{__name__}.{_module.name}")


class _Stored(NamedTuple):
    value: ir.Value
    tensor: ir.TensorProtocol
    order: tuple[int, ...]  # its axes, as the node sees them
    dtype: ir.DataType  # as the node reads it


def find_layers(model: ir.Model) -> Iterator[Layer]:
    """Yield every layer, with those that are quantized already or that a caller may override."""
    layers = list(_declared_layers(model))
    particular = {x.stored: x.matrix for x in reversed(layers) if x.weight.rows or x.weight.kernels}
    for layer in layers:
        # Any axes suit a weight that is only dequantized, so it can share another reader's values.
        matrix = particular.get(layer.stored, layer.matrix)
        shares = (
            not (layer.weight.rows or layer.weight.kernels) and matrix.dtype == layer.matrix.dtype
        )
        yield replace(layer, matrix=matrix) if shares else layer


def _declared_layers(model: ir.Model) -> Iterator[Layer]:
    shapes, numbers = LazyShapes(model), itertools.count()
    for node in all_nodes(model):
        if (spec := SPECS.get(operator(node))) is None or not any(v.name for v in node.outputs):
            continue
        found = {i: own for i, value in enumerate(node.inputs) if value and (own := _trace(value))}
        stored = {i: tuple(s.tensor.shape.numpy()[a] for a in s.order) for i, s in found.items()}
        for weight in spec.weights(node, stored, shapes) if found else ():
            value, tensor, order, dtype = found[weight.slot]
            inner = tuple(order[axis] for axis in weight.inner_axes)
            columns = tuple(axis for axis in order if axis not in inner)
            matrix = WeightMatrix(tensor, inner, columns, dtype)
            yield Layer(node, weight, spec, value, order, matrix, next(numbers))


def _trace(value: ir.Value) -> _Stored | None:
    """Return the tensor of two or more axes behind any Identity, Transpose and Cast of floats."""
    steps = []
    while (step := producer(value, "Identity", "Transpose", "Cast")) is not None:
        steps.append(step)
        value = required(step)
    if (dq := producer(value, DQ)) is not None:
        tensor = constant_tensor(operand(dq, 0))
    else:
        tensor = value.const_value if is_overridable(value) else constant_tensor(value)
    if tensor is None or len(tensor.shape) < 2 or not (dq or tensor.dtype.is_floating_point()):
        return None
    order, dtype = tuple(range(len(tensor.shape))), ir.DataType.FLOAT if dq else tensor.dtype
    for step in reversed(steps):
        if step.op_type == "Cast":
            if attribute(step, "to") not in FLOAT_TYPES:
                return None
            dtype = ir.DataType(attribute(step, "to"))
        elif step.op_type == "Transpose":
            if sorted(axes := attribute(step, "perm", sorted(order)[::-1])) != sorted(order):
                return None
            order = tuple(order[axis] for axis in axes)
    return _Stored(value, tensor, order, dtype)
