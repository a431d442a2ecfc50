"""LSTM, GRU and RNN. Each has a weight for its input, and one for its own last output."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MICROSOFT, attribute, operand
from qwright.quantization.emission.emitter import Emitter
from qwright.quantization.layers import Layer, Weight
from qwright.quantization.operators.spec import LazyShapes, OpSpec
from qwright.quantization.plan import Choice
from qwright.quantization.rows import Rows
from qwright.quantization.timing.layers import Recurrence, Work
from qwright.quantization.timing.sizes import Sizes
from qwright.targets import Kernel

_LEAST_HIDDEN_SIZE = 128  # under which DynamicQuantizeLSTM is no faster than float


class Recurrent(OpSpec):
    operators = ("LSTM", "GRU", "RNN")
    priced_as = "LSTM"
    bias_slot = 3

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        has_kernel = (
            node.op_type == "LSTM"
            and not attribute(node, "layout")
            and len(stored.get(1, ())) == len(stored.get(2, ())) == 3
            and stored[2][2] >= _LEAST_HIDDEN_SIZE
        )
        kernels = (Kernel.DYNAMIC_INT8,) * has_kernel
        if 1 in stored:
            yield Weight(1, (-1,), kernels, Rows())
        if 2 in stored:
            yield Weight(2, (-1,), kernels, Rows() if node.outputs[0].name else None, None)

    def work(self, layer: Layer, rows: float, sizes: Sizes) -> Work | None:
        if layer.node.op_type != "LSTM" or layer.weight.slot == 1 or len(layer.order) != 3:
            return super().work(layer, rows, sizes)
        directions, _, hidden = layer.matrix.sizes(layer.order)
        given = sizes.shape(operand(layer.node, 0))
        steps, batch = given[:2] if given and len(given) == 3 else (rows / directions, 1)
        return Recurrence(steps * directions, batch, hidden)

    def emit(self, choices: Sequence[Choice], emitter: Emitter) -> Sequence[ir.Value]:
        node, edit = choices[0].node, emitter.edit
        values, parameters = [], []
        for choice in choices:
            directions, gates, inner = choice.layer.order
            values.append(emitter.int8.values(choice, (directions, inner, gates)))
            scales = emitter.int8.scales(choice).reshape(
                choice.layer.matrix.sizes((directions, gates))
            )
            parameters.append(edit.constant(node, scales, f"{choice.layer.stored.name}_scale"))
            parameters.append(edit.constant(node, np.zeros(scales.shape, np.int8), "zero_point"))
        others = [operand(node, slot) for slot in range(3, 8)]
        inputs = [emitter.smoothed_input(choices[0]), *values, *others, *parameters]
        options = {name: given for name, given in node.attributes.items() if name != "layout"}
        options.setdefault("hidden_size", ir.AttrInt64("hidden_size", choices[1].layer.inner_size))
        fused = edit.add(
            node, "DynamicQuantizeLSTM", inputs, domain=MICROSOFT, outputs=3, **options
        )
        return fused.outputs
