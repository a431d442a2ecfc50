"""What a Gemm does besides its product."""

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import attribute, operand, required
from qwright.rewrite.editor import Editor


def left_operand(node: ir.Node, edit: Editor) -> ir.Value:
    value = required(node)
    return edit.op(node, "Transpose", value, perm=[1, 0]) if attribute(node, "transA") else value


def finish_product(node: ir.Node, product: ir.Value, dtype: ir.DataType, edit: Editor) -> ir.Value:
    bias, beta = operand(node, 2), attribute(node, "beta", 1.0)
    if bias is None or beta == 0:
        return product
    if beta != 1:
        factor = edit.constant(node, np.array(beta, dtype.numpy()), "beta")
        bias = edit.op(node, "Mul", bias, factor)
    return edit.op(node, "Add", product, bias)
