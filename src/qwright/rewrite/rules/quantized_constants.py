"""Quantization that can be done before the model runs."""

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import Q, attribute, operator, required
from qwright.graph.qdq import division_type
from qwright.graph.weights import BIG
from qwright.report import Fidelity, brief
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.rewrite.rules.qdq_pairs import NOT_CONSTANT


@rule(Q, Fidelity.EXACT)
def fold_quantize(q: ir.Node, edit: Editor) -> Outcome:
    """Q of a constant becomes the codes themselves. The DQ after it stays."""
    source = required(q)
    tensor = constant_tensor(source)
    if tensor is None:
        return None
    params = edit.params(q)
    if params is None:
        return NOT_CONSTANT
    if tensor.nbytes >= BIG and any(operator(node) != Q for node in source.consumers()):
        return Declined("the weight is also read in float, so the file would grow")
    if params.code_range is None and params.zero_point.astype("float32").any():
        return Declined("runtimes disagree on what a float8 zero point means")
    try:
        codes = params.quantize(
            tensor.numpy(),
            saturate=bool(attribute(q, "saturate", 1)),
            precision=division_type(q, params, edit.opset),
        )
    except ValueError as error:
        return Declined(brief(error))
    edit.replace(q.outputs[0], edit.constant(q, codes, f"{source.name}_quantized"))
    return None
