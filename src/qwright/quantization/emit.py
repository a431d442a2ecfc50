"""Carry out a plan, with standard operators that ONNX Runtime fuses into its integer kernels."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import attribute, operand, required
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.rounding import symmetric_int8
from qwright.rewrite.editor import Editor
from qwright.targets import Scheme

OPSET_NEEDED = {Scheme.DYNAMIC_INT8: 11, Scheme.INT8_TABLE: 9}  # 9: integer Constants
_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class _Weight:
    codes: ir.Value
    scale: Array
    channel_axis: int  # of `codes`
    dtype: ir.DataType  # of the weight that it replaces


def emit(plan: Plan, edit: Editor) -> None:
    emitter = _Emitter(plan, edit)
    for choice in plan.converted():
        build = emitter.lookup if choice.scheme is Scheme.INT8_TABLE else emitter.product
        edit.replace(choice.layer.node.outputs[0], build(choice))
    edit.flush()


class _Emitter:
    def __init__(self, plan: Plan, edit: Editor) -> None:
        self._edit = edit
        self._weights: dict[tuple[ir.Value, int], _Weight] = {}
        self._inputs: dict[tuple[object, ...], ir.Node] = {}
        self._multiplied = {
            (choice.layer.stored, choice.layer.channel_axis)
            for choice in plan.converted()
            if choice.scheme is Scheme.DYNAMIC_INT8
        }

    def product(self, choice: Choice) -> ir.Value:
        """MatMul or Gemm as DynamicQuantizeLinear -> MatMulInteger -> Cast -> Mul."""
        edit, layer, node = self._edit, choice.layer, choice.layer.node
        weight = self._weight(choice, channel_axis=1)
        codes, input_scale, zero_point = self._quantized_input(choice, weight.dtype).outputs
        matrix = weight.codes
        if weight.channel_axis != 1:  # a tied table, stored once; runtimes fold this as they load
            matrix = edit.op(node, "Transpose", matrix, perm=[1, 0])
        scale = weight.scale * FLOAT32.type(attribute(node, "alpha", 1.0))
        scales = edit.op(
            node, "Mul", input_scale, edit.constant(node, scale, f"{layer.stored.name}_scale")
        )
        sums = edit.op(node, "MatMulInteger", codes, matrix, zero_point)
        result = edit.op(node, "Mul", edit.op(node, "Cast", sums, to=_FLOAT), scales)
        result = self._cast(node, result, _FLOAT, weight.dtype)
        bias, beta = operand(node, 2), attribute(node, "beta", 1.0)
        if bias is None or beta == 0:
            return result
        if beta != 1:
            factor = edit.constant(node, np.array(beta, weight.dtype.numpy()), "beta")
            bias = edit.op(node, "Mul", bias, factor)
        return edit.op(node, "Add", result, bias)

    def lookup(self, choice: Choice) -> ir.Value:
        """Gather as two: of the codes and of their scales. Only the rows read become float."""
        edit, layer, node = self._edit, choice.layer, choice.layer.node
        axis, indices = attribute(node, "axis", 0) % 2, required(node, 1)
        weight = self._weight(choice, channel_axis=axis)
        table = weight.codes
        if weight.channel_axis != axis:
            table = edit.op(node, "Transpose", table, perm=[1, 0])
        scale = weight.scale.reshape((-1, 1) if axis == 0 else (1, -1))
        scales = edit.constant(node, scale, f"{layer.stored.name}_scale")
        rows = edit.op(node, "Cast", edit.op(node, "Gather", table, indices, axis=axis), to=_FLOAT)
        result = edit.op(node, "Mul", rows, edit.op(node, "Gather", scales, indices, axis=axis))
        return self._cast(node, result, _FLOAT, weight.dtype)

    def _weight(self, choice: Choice, channel_axis: int) -> _Weight:
        """Stored once, in the orientation of the first layer that asks."""
        layer = choice.layer
        key = (layer.stored, layer.channel_axis)
        if key not in self._weights:
            tensor = layer.weight
            assert tensor is not None
            matrix = tensor.numpy()
            if layer.channel_axis != channel_axis:
                matrix = matrix.T
            if choice.smoothing is not None:
                matrix = matrix * choice.smoothing[:, np.newaxis]
            limit = self._edit.target.weight_pair_limit if key in self._multiplied else None
            params = symmetric_int8(matrix, channel_axis, limit)
            codes = np.ascontiguousarray(params.quantize(matrix))
            home = layer.stored.graph
            assert home is not None
            value = self._edit.constant(home[0], codes, f"{layer.stored.name}_int8")
            self._weights[key] = _Weight(value, params.scale.ravel(), channel_axis, tensor.dtype)
        return self._weights[key]

    def _quantized_input(self, choice: Choice, dtype: ir.DataType) -> ir.Node:
        """Layers that read one tensor, as query, key and value do, quantize it once."""
        node = choice.layer.node
        value, transposed = required(node), attribute(node, "transA", 0)
        key = (value, transposed, choice.smoothing is None, node.graph)
        if key not in self._inputs:
            if transposed:
                value = self._edit.op(node, "Transpose", value, perm=[1, 0])
            value = self._cast(node, value, dtype, _FLOAT)
            if choice.smoothing is not None:
                factors = self._edit.constant(node, 1 / choice.smoothing, f"{value.name}_smoothing")
                value = self._edit.op(node, "Mul", value, factors)
            self._inputs[key] = self._edit.add(node, "DynamicQuantizeLinear", [value], outputs=3)
        return self._inputs[key]

    def _cast(
        self, node: ir.Node, value: ir.Value, source: ir.DataType, to: ir.DataType
    ) -> ir.Value:
        return value if source == to else self._edit.op(node, "Cast", value, to=to)
