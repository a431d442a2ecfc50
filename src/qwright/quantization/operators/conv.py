"""Conv and ConvTranspose."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, Q, attribute, operand, producer
from qwright.quantization.emission.emitter import Emitter
from qwright.quantization.layers import Layer, Weight
from qwright.quantization.operators.spec import LazyShapes, OpSpec
from qwright.quantization.plan import Choice
from qwright.quantization.rows import Rows, Window
from qwright.quantization.timing.layers import Convolution, Work
from qwright.quantization.timing.sizes import Sizes
from qwright.rewrite.quantizers import add_quantizer
from qwright.targets import Kernel


class Conv(OpSpec):
    """The matrix's rows are in the order of the integer kernel, with input channels innermost."""

    operators = ("Conv",)
    priced_as = "Conv"
    bias_slot = 2

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        if not (shape := stored.get(1, ())[2:]):
            return
        rank, bias = len(shape), operand(node, 2)
        strides, dilations = (attribute(node, n) or [1] * rank for n in ("strides", "dilations"))
        is_same = attribute(node, "auto_pad", "").startswith("SAME")
        pads = None if is_same else tuple(attribute(node, "pads") or [0] * 2 * rank)
        rows = Rows((1,), Window(shape, tuple(strides), tuple(dilations), pads))
        has_kernel = bias is None or constant_tensor(bias) is not None
        yield Weight(1, (*range(2, 2 + rank), 1), (Kernel.STATIC_INT8,) * has_kernel, rows)

    def work(self, layer: Layer, rows: float, sizes: Sizes) -> Work | None:
        return Convolution.of(layer.node, layer.matrix.sizes(layer.order), rows)

    def emit(self, choices: Sequence[Choice], emitter: Emitter) -> Sequence[ir.Value]:
        (choice,), edit = choices, emitter.edit
        node, image, params = choice.node, choice.layer.input, choice.input_params
        assert params is not None
        dq = producer(image, DQ)
        if dq is None or dq.graph is not node.graph or edit.params(dq) != params:
            values = emitter.once(
                (Q, image, params, node.graph), lambda: add_quantizer(node, Q, image, params, edit)
            )
            image = add_quantizer(node, DQ, values, params, edit)
        return edit.copy(node, node, [image, *emitter.int8.behind_dq(choice)]).outputs


class ConvTranspose(OpSpec):
    operators = ("ConvTranspose",)
    bias_slot = 2

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        if 1 in stored:
            yield Weight(1, (*range(2, len(stored[1])), 0))
