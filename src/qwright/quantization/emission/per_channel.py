"""int8 weights with a scale for each column, in standard operators that ONNX Runtime fuses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q
from qwright.graph.weights import alias, deferred
from qwright.kernels.formats import FLOAT32, Array
from qwright.kernels.params import QuantParams
from qwright.quantization.plan import Choice
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import add_quantizer
from qwright.targets import Kernel

if TYPE_CHECKING:
    from qwright.quantization.emission.emitter import Emitter

_FLOAT = ir.DataType.FLOAT


class PerChannel:
    def __init__(self, emitter: "Emitter") -> None:
        self._emitter, self._edit = emitter, emitter.edit

    def values(self, choice: Choice, axes: tuple[int, ...]) -> ir.Value:
        """Return the quantized weight with the stored tensor's axes in this order.

        It is stored once, as the first layer asks. Runtimes fold the others' Transposes.
        """
        layer, weight = choice.layer, self._emitter.weights[choice.layer]

        def store() -> tuple[ir.Value, tuple[int, ...]]:
            tensor, matrix = alias(weight.values), layer.matrix
            if axes != matrix.kept_axes:
                tensor = deferred(
                    lambda: weight.int8_values(axes), tensor.dtype, matrix.sizes(axes)
                )
            return self._emitter.stored(layer, tensor, "int8"), axes

        value, stored_axes = self._emitter.once(weight, store)
        if axes == stored_axes:
            return value
        return self._edit.op(
            choice.node, "Transpose", value, perm=list(map(stored_axes.index, axes))
        )

    def scales(self, choice: Choice) -> Array:
        return self._emitter.weights[choice.layer].scales.numpy()

    def dynamic(self, node: ir.Node, value: ir.Value) -> Sequence[ir.Value]:
        """Return a tensor's quantized values, scale and zero point, found at run time."""
        return self._emitter.once(
            (Kernel.DYNAMIC_INT8, value, node.graph),
            lambda: self._edit.add(node, "DynamicQuantizeLinear", [value], outputs=3).outputs,
        )

    def product(self, choice: Choice, rows: ir.Value) -> ir.Value:
        """Only the input is quantized. The output stays in float, which costs no time."""
        edit, node, layer, params = self._edit, choice.node, choice.layer, choice.input_params
        matrix = self.values(choice, layer.matrix.axes)
        if len(layer.order) > 2:
            matrix = edit.op(
                node, "Reshape", matrix, self._emitter.integers(node, *layer.matrix.shape)
            )
        scale = self.scales(choice) * FLOAT32.type(layer.weight.gain)
        if params is None:
            values, input_scale, zero_point = self.dynamic(node, rows)
            scales = edit.op(node, "Mul", input_scale, self._scale_constant(choice, scale))
            sums = edit.op(node, "MatMulInteger", values, matrix, zero_point)
            return edit.op(node, "Mul", edit.op(node, "Cast", sums, to=_FLOAT), scales)
        values = self._emitter.once(
            (Q, rows, params, node.graph), lambda: add_quantizer(node, Q, rows, params, edit)
        )
        real = add_quantizer(node, DQ, values, params, edit)
        return edit.op(node, "MatMul", real, self._dequantized(node, matrix, scale, 1))

    def lookup(self, choice: Choice, indices: ir.Value) -> ir.Value:
        """Gather twice: the quantized rows, and their scales."""
        edit, node, layer = self._edit, choice.node, choice.layer
        axis = layer.order.index(layer.matrix.column_axes[0])
        table = self.values(choice, layer.order)
        scales = self._scale_constant(choice, self._broadcast_scales(choice))
        rows = edit.op(node, "Cast", edit.op(node, "Gather", table, indices, axis=axis), to=_FLOAT)
        result = edit.op(node, "Mul", rows, edit.op(node, "Gather", scales, indices, axis=axis))
        return self._emitter.cast(node, result, _FLOAT, layer.matrix.dtype)

    def expanded(self, choice: Choice) -> ir.Value:
        """Return the float weight. A DQ would run every time, but Cast and Mul are folded."""
        edit, node, layer = self._edit, choice.node, choice.layer
        values = edit.op(node, "Cast", self.values(choice, layer.order), to=_FLOAT)
        real = edit.op(
            node, "Mul", values, self._scale_constant(choice, self._broadcast_scales(choice))
        )
        return self._emitter.cast(node, real, _FLOAT, layer.matrix.dtype)

    def behind_dq(self, choice: Choice) -> list[ir.Value]:
        """Return the weight and any int32 bias, each behind a DQ. A product's is its matrix."""
        node, layer, scale = choice.node, choice.layer, self.scales(choice)
        axes, axis = (layer.order, 0) if layer.window else (layer.matrix.axes, 1)
        inputs = [self._dequantized(node, self.values(choice, axes), scale, axis)]
        if (bias := choice.bias()) is not None:
            assert choice.input_params is not None
            inputs.append(int32_bias(node, bias, choice.input_params.scale * scale, self._edit))
        return inputs

    def _broadcast_scales(self, choice: Choice) -> Array:
        matrix, order = choice.layer.matrix, choice.layer.order
        sizes = zip(order, matrix.sizes(order), strict=True)
        return self.scales(choice).reshape([n if a in matrix.column_axes else 1 for a, n in sizes])

    def _scale_constant(self, choice: Choice, scale: Array) -> ir.Value:
        return self._edit.constant(choice.node, scale, f"{choice.layer.stored.name}_scale")

    def _dequantized(self, node: ir.Node, values: ir.Value, scale: Array, axis: int) -> ir.Value:
        params = QuantParams(scale, np.zeros(scale.shape, np.int8), axis)
        return add_quantizer(node, DQ, values, params, self._edit)


def int32_bias(node: ir.Node, bias: Array, scale: Array, edit: Editor) -> ir.Value:
    """Return a bias behind a DQ, as an integer kernel adds it to its sums."""
    limit = np.iinfo(np.int32).max
    values = np.clip(np.rint(bias.astype(float) / scale), -limit, limit).astype(np.int32)
    params = QuantParams(np.asarray(scale, FLOAT32), np.zeros(np.shape(scale), np.int32), 0)
    stored = edit.constant(node, values, f"{node.outputs[0].name}_bias")
    return add_quantizer(node, DQ, stored, params, edit)
