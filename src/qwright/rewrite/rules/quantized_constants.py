"""Quantization that can be done before the model runs."""

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import Q, attribute, operator, required
from qwright.graph.qdq import division_type
from qwright.graph.weights import BIG, deferred
from qwright.kernels.formats import INT32, REAL, require_type
from qwright.kernels.layout import Layout
from qwright.report import Fidelity, brief
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import NOT_CONSTANT
from qwright.rewrite.rule import Declined, Outcome, rule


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
    saturate, precision = bool(attribute(q, "saturate", 1)), division_type(q, params, edit.opset)
    shape = tuple(tensor.shape.numpy())
    try:
        Layout.of_scale(shape, params.scale.shape, params.axis or 0, params.block_size)
        require_type("the constant", tensor.dtype.numpy(), (*REAL, INT32))
    except ValueError as error:
        return Declined(brief(error))
    codes = deferred(
        lambda: params.quantize(tensor.numpy(), saturate=saturate, precision=precision),
        ir.DataType.from_numpy(params.storage),
        shape,
    )
    edit.replace(q.outputs[0], edit.constant(q, codes, f"{source.name}_quantized"))
    return None
