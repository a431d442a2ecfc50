"""Attention and EmbedLayerNormalization, as ONNX Runtime's transformer optimizer writes them."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from qwright.graph.operators import MICROSOFT, attribute, operand
from qwright.quantization.emission.emitter import Emitter
from qwright.quantization.layers import Weight
from qwright.quantization.operators.spec import LazyShapes, OpSpec
from qwright.quantization.plan import Choice
from qwright.quantization.rows import Rows
from qwright.targets import Kernel

_SHARED_ATTRIBUTES = ("num_heads", "unidirectional", "mask_filter_value", "scale")


class Attention(OpSpec):
    operators = (f"{MICROSOFT}.Attention",)
    priced_as = "Attention"
    bias_slot = 2

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        has_kernel = (  # QAttention takes fewer inputs and attributes
            operand(node, 2) is not None
            and not any(node.inputs[5:])
            and len(set(attribute(node, "qkv_hidden_sizes", ()))) < 2
            and not (attribute(node, "do_rotary") or attribute(node, "past_present_share_buffer"))
        )
        if 1 in stored:
            yield Weight(1, (0,), (Kernel.DYNAMIC_INT8,) * has_kernel, Rows())

    def emit(self, choices: Sequence[Choice], emitter: Emitter) -> Sequence[ir.Value]:
        (choice,), edit = choices, emitter.edit
        node, layer = choice.node, choice.layer
        values, scale, zero_point = emitter.int8.dynamic(node, emitter.smoothed_input(choice))
        weight = emitter.int8.values(choice, layer.order)
        scales = edit.constant(node, emitter.int8.scales(choice), f"{layer.stored.name}_scale")
        mask, past = operand(node, 3), operand(node, 4)
        inputs = [values, weight, layer.bias, scale, scales, mask, zero_point, None, past]
        options = {n: node.attributes[n] for n in _SHARED_ATTRIBUTES if n in node.attributes}
        count = len(node.outputs)
        return edit.add(
            node, "QAttention", inputs, domain=MICROSOFT, outputs=count, **options
        ).outputs


class EmbedLayerNormalization(OpSpec):
    operators = (f"{MICROSOFT}.EmbedLayerNormalization",)

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        return (Weight(slot, (1,)) for slot in (2, 3, 4) if slot in stored)
