"""Keep ONNX Runtime's optimizer from undoing a plan, with edits that change no value."""

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q, operator, producer, required
from qwright.graph.units import NodeUnit
from qwright.graph.walk import all_nodes
from qwright.rewrite.editor import Editor


def shield(edit: Editor) -> None:
    for node in list(all_nodes(edit.model)):
        if operator(node) == "Add":
            _transpose_before_dequantizing(node, edit)
            if _follows_integer_product(node, edit):
                edit.replace(node.outputs[0], edit.op(node, "Sum", *node.inputs))  # never fused
        elif operator(node) == Q:
            _pool_before_quantizing(node, edit)
        else:
            keep_in_float(node, edit)
    edit.flush()


def keep_in_float(node: ir.Node, edit: Editor) -> None:
    """Keep the runtime from quantizing a float weight between a DQ and a Q with one scale."""
    if operator(node) in ("Conv", "ConvTranspose", "Gemm"):
        unit, given = NodeUnit.around(node), required(node)
        if unit.inputs[0] and unit.output and not unit.inputs[1]:
            edit.set_input(node, 0, edit.op(node, "Max", given, given))


def _pool_before_quantizing(q: ir.Node, edit: Editor) -> None:
    """Keep the runtime from moving a Q above a float MaxPool, whose uint8 kernel is far slower."""
    given = required(q)
    pool = producer(given, "MaxPool")
    if edit.target.trusts_costs and pool and not producer(required(pool), DQ):
        edit.set_input(q, 0, edit.op(q, "Max", given, given))


def _transpose_before_dequantizing(add: ir.Node, edit: Editor) -> None:
    """Keep the runtime from moving the Transpose out of NHWC down to a float residual sum.

    It would transpose floats there, and then quantize and dequantize them once more.
    """
    if not edit.target.trusts_costs:
        return
    for index, (value, other) in enumerate(zip(add.inputs, add.inputs[::-1], strict=True)):
        is_residual = producer(value, DQ) and producer(other, "Conv", "Add", "Relu", "Clip")
        if value and is_residual and edit.shapes[value].rank == 4:
            same = edit.constant(add, np.zeros(4, np.int64), "shape")
            edit.set_input(add, index, edit.op(add, "Reshape", value, same))


def _follows_integer_product(add: ir.Node, edit: Editor) -> bool:
    """Return whether the runtime would make a float Gemm of an integer MatMul and this Add."""
    for value in add.inputs:
        product = producer(value, "MatMul")
        if product is not None and all(NodeUnit.around(product).inputs):
            given = edit.shapes[required(product)]
            return given.rank in (None, 2) or given.static_shape() is not None
    return False
