"""Carry out a plan, with standard operators that ONNX Runtime fuses into its kernels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q, attribute, operand, producer, required
from qwright.graph.walk import all_nodes
from qwright.graph.weights import alias, deferred
from qwright.kernels.formats import FLOAT32, Array
from qwright.kernels.params import QuantParams
from qwright.quantization.gemm import finish_product, left_operand
from qwright.quantization.layers import CONVOLUTIONS
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.rounding import bias_codes
from qwright.quantization.shielding import shield
from qwright.quantization.weights import RoundedWeight
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import add_quantizer
from qwright.targets import Scheme

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class _Weight:
    codes: ir.Value
    scale: Array
    bias: Array | None
    channel_axis: int  # of `codes`
    dtype: ir.DataType  # of the weight that it replaces


def emit(plan: Plan, rounded: Mapping[ir.Node, RoundedWeight], edit: Editor) -> None:
    emitter = _Emitter(rounded, edit)
    choices = {choice.layer.node: choice for choice in plan.converted()}
    for node in list(all_nodes(edit.model)):
        if node not in choices and node not in plan.outputs:
            continue
        result = (
            emitter.build(choices[node])
            if node in choices
            else edit.copy(node, node, node.inputs).outputs[0]
        )
        for op_type in (Q, DQ) if node in plan.outputs else ():
            result = add_quantizer(node, op_type, result, plan.outputs[node], edit)
        edit.replace(node.outputs[0], result)
    edit.flush()
    shield(edit)


class _Emitter:
    def __init__(self, rounded: Mapping[ir.Node, RoundedWeight], edit: Editor) -> None:
        self._rounded, self._edit = rounded, edit
        self._weights: dict[RoundedWeight, _Weight] = {}
        self._inputs: dict[Hashable, Sequence[ir.Value]] = {}

    def build(self, choice: Choice) -> ir.Value:
        if choice.scheme is Scheme.INT8_TABLE:
            return self._lookup(choice)
        if choice.layer.node.op_type in CONVOLUTIONS:
            return self._convolution(choice)
        return self._product(choice)

    def _product(self, choice: Choice) -> ir.Value:
        """Only the input is quantized. The output stays in float, which costs no time."""
        edit, node = self._edit, choice.layer.node
        weight = self._weight(choice, channel_axis=1)
        matrix = weight.codes
        if weight.channel_axis != 1:  # a tied table, stored once; runtimes fold this as they load
            matrix = edit.op(node, "Transpose", matrix, perm=[1, 0])
        scale = weight.scale * FLOAT32.type(attribute(node, "alpha", 1.0))
        given = self._input(choice, weight.dtype)
        if choice.scheme is Scheme.DYNAMIC_INT8:
            codes, input_scale, zero_point = given
            scales = edit.op(node, "Mul", input_scale, self._scale(choice, scale))
            sums = edit.op(node, "MatMulInteger", codes, matrix, zero_point)
            result = edit.op(node, "Mul", edit.op(node, "Cast", sums, to=_FLOAT), scales)
        elif choice.grid is not None:
            real = add_quantizer(node, DQ, given[0], choice.grid, edit)
            result = edit.op(node, "MatMul", real, self._dequantized(node, matrix, scale, 1))
        else:
            result = edit.op(node, "MatMul", given[0], self._expanded(choice, matrix, scale))
        if choice.shift is not None:
            taken = (
                choice.shift @ choice.layer.matrix() * FLOAT32.type(attribute(node, "alpha", 1.0))
            )
            result = edit.op(node, "Add", result, edit.constant(node, taken, "shifted_product"))
        result = self._cast(node, result, _FLOAT, weight.dtype)
        return finish_product(node, result, weight.dtype, edit)

    def _convolution(self, choice: Choice) -> ir.Value:
        edit, layer, node = self._edit, choice.layer, choice.layer.node
        weight = self._weight(choice, layer.channel_axis)
        image, bias, bias_name = required(node), operand(node, 2), f"{layer.stored.name}_bias"
        if choice.grid is None:
            scale = weight.scale.reshape(-1, *[1] * (len(layer.kernel) + 1 - layer.channel_axis))
            real = self._cast(
                node, self._expanded(choice, weight.codes, scale), _FLOAT, weight.dtype
            )
            if weight.bias is not None:
                bias = edit.constant(node, weight.bias, bias_name)
            return edit.copy(node, node, [image, real, bias]).outputs[0]
        dq = producer(image, DQ)
        if dq is None or dq.graph is not node.graph or edit.params(dq) != choice.grid:
            image = add_quantizer(node, DQ, self._input(choice, _FLOAT)[0], choice.grid, edit)
        assert weight.bias is not None
        step = choice.grid.scale * weight.scale
        codes = edit.constant(node, bias_codes(weight.bias, step), bias_name)
        bias = self._dequantized(node, codes, step, 0, np.int32)
        real = self._dequantized(node, weight.codes, weight.scale, 0)
        return edit.copy(node, node, [image, real, bias]).outputs[0]

    def _lookup(self, choice: Choice) -> ir.Value:
        """Gather as two: of the codes and of their scales. Only the rows read become float."""
        edit, node = self._edit, choice.layer.node
        axis, indices = attribute(node, "axis", 0) % 2, required(node, 1)
        weight = self._weight(choice, channel_axis=axis)
        table = weight.codes
        if weight.channel_axis != axis:
            table = edit.op(node, "Transpose", table, perm=[1, 0])
        scales = self._scale(choice, weight.scale.reshape((-1, 1) if axis == 0 else (1, -1)))
        rows = edit.op(node, "Cast", edit.op(node, "Gather", table, indices, axis=axis), to=_FLOAT)
        result = edit.op(node, "Mul", rows, edit.op(node, "Gather", scales, indices, axis=axis))
        return self._cast(node, result, _FLOAT, weight.dtype)

    def _weight(self, choice: Choice, channel_axis: int) -> _Weight:
        """Stored once, in the orientation of the first layer that asks."""
        layer = choice.layer
        if (rounded := self._rounded[layer.node]) not in self._weights:
            tensor, home = layer.weight, layer.stored.graph
            assert tensor is not None and home is not None
            is_turned = channel_axis == 0 and not layer.kernel
            codes = _transposed(rounded.codes) if is_turned else alias(rounded.codes)
            value = self._edit.constant(home[0], codes, f"{layer.stored.name}_int8")
            self._weights[rounded] = _Weight(
                value, rounded.scale, rounded.bias, channel_axis, tensor.dtype
            )
        return self._weights[rounded]

    def _input(self, choice: Choice, dtype: ir.DataType) -> Sequence[ir.Value]:
        """Layers that read one tensor, as query, key and value do, quantize it once."""
        edit, node = self._edit, choice.layer.node
        value, transposed = required(node), attribute(node, "transA", 0)
        smoothing = None if choice.layer.kernel else choice.smoothing
        key = (
            value,
            transposed,
            choice.scheme,
            choice.grid,
            smoothing is None,
            choice.shift is None,
            node.graph,
        )
        if key in self._inputs:
            return self._inputs[key]
        value = self._cast(node, left_operand(node, edit), dtype, _FLOAT)
        if choice.shift is not None:
            value = edit.op(
                node, "Sub", value, edit.constant(node, choice.shift, f"{value.name}_shift")
            )
        if smoothing is not None:
            value = edit.op(
                node, "Mul", value, edit.constant(node, 1 / smoothing, f"{value.name}_smoothing")
            )
        if choice.scheme is Scheme.DYNAMIC_INT8:
            self._inputs[key] = edit.add(node, "DynamicQuantizeLinear", [value], outputs=3).outputs
        else:
            self._inputs[key] = [
                add_quantizer(node, Q, value, choice.grid, edit) if choice.grid else value
            ]
        return self._inputs[key]

    def _scale(self, choice: Choice, scale: Array) -> ir.Value:
        return self._edit.constant(choice.layer.node, scale, f"{choice.layer.stored.name}_scale")

    def _expanded(self, choice: Choice, codes: ir.Value, scale: Array) -> ir.Value:
        """Not a DQ, which would run every time: runtimes fold Cast and Mul as they load."""
        node = choice.layer.node
        return self._edit.op(
            node, "Mul", self._edit.op(node, "Cast", codes, to=_FLOAT), self._scale(choice, scale)
        )

    def _dequantized(
        self, node: ir.Node, codes: ir.Value, scale: Array, axis: int, storage: type = np.int8
    ) -> ir.Value:
        grid = QuantParams(scale, np.zeros(scale.shape, storage), axis)
        return add_quantizer(node, DQ, codes, grid, self._edit)

    def _cast(
        self, node: ir.Node, value: ir.Value, source: ir.DataType, to: ir.DataType
    ) -> ir.Value:
        return value if source == to else self._edit.op(node, "Cast", value, to=to)


def _transposed(matrix: ir.TensorProtocol) -> ir.TensorProtocol:
    shape = matrix.shape.numpy()[::-1]
    return deferred(lambda: np.ascontiguousarray(matrix.numpy().T), matrix.dtype, shape)
