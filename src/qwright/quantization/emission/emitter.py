"""Carry out a plan's choices for layers, through each operator's `OpSpec`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q, is_read
from qwright.graph.walk import all_nodes
from qwright.graph.weights import deferred
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.quantization.emission.blocks import Blocks
from qwright.quantization.emission.folding import fold_smoothing
from qwright.quantization.emission.per_channel import PerChannel
from qwright.quantization.layers import Layer
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.quantized_weight import QuantizedWeight
from qwright.quantization.rounding import scaled
from qwright.quantization.settings import Settings
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import add_quantizer
from qwright.targets import Kernel

Made = TypeVar("Made")


class Emitter:
    def __init__(
        self, edit: Editor, weights: Mapping[Layer, QuantizedWeight], settings: Settings
    ) -> None:
        self.edit, self.weights, self._made = edit, dict(weights), dict[Hashable, Any]()
        self._folded: set[ir.Node] = set()  # the nodes whose input comes smoothed
        # The float weight may be gone by then, if another node has taken it quantized.
        self._homes = {layer.stored: layer.stored.graph for layer in weights}
        self.int8, self.blocks = PerChannel(self), Blocks(self, settings)

    def emit(self, plan: Plan, outputs: Mapping[ir.Node, QuantParams]) -> None:
        """Convert the plan's layers, and put a Q and a DQ after each node in `outputs`."""
        edit, with_kernel = self.edit, defaultdict[ir.Node, list[Choice]](list)
        self._folded = fold_smoothing(plan, self.weights, edit)
        for choice in plan.choices:
            if choice.refusal is None and choice.scheme.kernel is not Kernel.FLOAT:
                with_kernel[choice.node].append(choice)
            else:
                self._keep_float_arithmetic(choice)
        for node in list(all_nodes(edit.model)):
            if choices := with_kernel.get(node):
                results = list(choices[0].layer.spec.emit(choices, self))
            elif node in outputs:
                results = list(edit.copy(node, node, node.inputs).outputs)
            else:
                continue
            for op_type in (Q, DQ) if node in outputs else ():
                results[0] = add_quantizer(node, op_type, results[0], outputs[node], edit)
            pairs = list(zip(node.outputs, results, strict=False))
            for old, new in [pair for pair in pairs if is_read(pair[0])] or pairs[:1]:
                edit.replace(old, new)
        edit.flush()

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """Return what `make` gave when the key was first asked for, so that layers share it."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def product(self, choice: Choice, rows: Callable[[Layer, Editor], ir.Value]) -> ir.Value:
        """Return the rows times the layer's matrix and its gain, in the layer's type."""
        layer, kernels = choice.layer, self.blocks if choice.scheme.blocks else self.int8
        dtype = layer.matrix.dtype if choice.scheme.blocks else ir.DataType.FLOAT
        result = kernels.product(choice, self.smoothed_input(choice, rows, dtype))
        if choice.shift is not None:
            taken = layer.matrix.times(choice.shift)
            shift = self._vector(choice, taken * layer.weight.gain, dtype, "shifted_product")
            result = self.edit.op(choice.node, "Add", result, shift)
        return self.cast(choice.node, result, dtype, layer.matrix.dtype)

    def lookup(self, choice: Choice, indices: ir.Value) -> ir.Value:
        """Return these rows of a table. Only they become float."""
        return (self.blocks if choice.scheme.blocks else self.int8).lookup(choice, indices)

    def smoothed_input(
        self,
        choice: Choice,
        rows: Callable[[Layer, Editor], ir.Value] = lambda layer, _: layer.input,
        dtype: ir.DataType = ir.DataType.FLOAT,
    ) -> ir.Value:
        """Return the layer's rows, centred and smoothed. Query, key and value share them."""
        layer, node, edit = choice.layer, choice.node, self.edit

        def make() -> ir.Value:
            value = self.cast(node, rows(layer, edit), layer.matrix.dtype, dtype)
            if choice.shift is not None:
                value = edit.op(
                    node, "Sub", value, self._vector(choice, choice.shift, dtype, "shift")
                )
            if choice.smoothing is not None and node not in self._folded:
                factors = self._vector(choice, 1 / choice.smoothing, dtype, "smoothing")
                value = edit.op(node, "Mul", value, factors)
            return value

        factors = (None if x is None else x.tobytes() for x in (choice.shift, choice.smoothing))
        return self.once((layer.input, layer.weight.rows, dtype, node.graph, *factors), make)

    def cast(
        self, node: ir.Node, value: ir.Value, source: ir.DataType, to: ir.DataType
    ) -> ir.Value:
        return value if source == to else self.edit.op(node, "Cast", value, to=to)

    def integers(self, node: ir.Node, *values: int) -> ir.Value:
        return self.edit.constant(node, np.array(values, np.int64), "shape")

    def stored(self, layer: Layer, tensor: ir.TensorProtocol, suffix: str) -> ir.Value:
        """Return a new constant beside the layer's weight, where all its readers can see it."""
        home = self._homes.get(layer.stored) or layer.stored.graph
        assert home is not None
        return self.edit.constant(home[0], tensor, f"{layer.stored.name}_{suffix}")

    def _vector(self, choice: Choice, values: Array, dtype: ir.DataType, suffix: str) -> ir.Value:
        name = f"{choice.layer.stored.name}_{suffix}"
        return self.edit.constant(choice.node, values.astype(dtype.numpy()), name)

    def _keep_float_arithmetic(self, choice: Choice) -> None:
        """Give a node its dequantized weight, or only its share of an equalization."""
        layer, node, edit = choice.layer, choice.node, self.edit
        factors, matrix = (choice.row_factors(), choice.column_factors()), layer.matrix
        if choice.refusal is None:
            kernels = self.blocks if choice.scheme.blocks else self.int8
            key = self.weights[layer], layer.order, node.graph
            edit.set_input(
                node, layer.weight.slot, self.once(key, lambda: kernels.expanded(choice))
            )
        elif any(each is not None for each in factors):
            tensor = deferred(
                lambda: matrix.arranged(scaled(matrix.read(), *factors), layer.order),
                matrix.dtype,
                matrix.sizes(layer.order),
            )
            edit.set_input(node, layer.weight.slot, self.stored(layer, tensor, "smoothed"))
        if choice.output_smoothing is not None and (bias := choice.bias()) is not None:
            assert layer.spec.bias_slot is not None
            edit.set_input(
                node, layer.spec.bias_slot, self._vector(choice, bias, matrix.dtype, "bias")
            )
