"""FusedConv and FusedGemm, which are taken apart. The runtime fuses again what stays in float."""

from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MICROSOFT, attribute, operand, required
from qwright.quantization.operators.spec import OpSpec
from qwright.rewrite.editor import Editor

# The attributes of each activation, in the order of FusedConv's `activation_params`.
_ACTIVATIONS = {
    **dict.fromkeys(("", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_CLIP_TAKES_INPUTS = 11  # from this opset


class Fused(OpSpec):
    operators = (f"{MICROSOFT}.FusedConv", f"{MICROSOFT}.FusedGemm")
    is_fused = True

    def unfuse(self, node: ir.Node, edit: Editor) -> None:
        activation, dtype = attribute(node, "activation", ""), edit.shapes[required(node, 1)].dtype
        if (names := _ACTIVATIONS.get(activation)) is None or dtype is None:
            return
        own = {n: given for n, given in node.attributes.items() if not n.startswith("activation")}
        result = edit.op(node, node.op_type.removeprefix("Fused"), *node.inputs[:3], **own)
        if (residual := operand(node, 3)) is not None:
            result = edit.op(node, "Add", result, residual)
        given = attribute(node, "activation_params") or [
            attribute(node, f"activation_{name}") for name in names
        ]
        options: dict[str, Any] = {
            n: x for n, x in zip(names, given, strict=False) if x is not None
        }
        if activation == "Clip" and edit.opset >= _CLIP_TAKES_INPUTS:
            ends = (edit.constant(node, np.array(x, dtype.numpy()), n) for n, x in options.items())
            result = edit.op(node, "Clip", result, *ends)
        elif activation:
            result = edit.op(node, activation, result, **options)
        edit.replace(node.outputs[0], result)
