"""Keep ONNX Runtime's optimizer from undoing a plan, with edits that change no value."""

import onnx_ir as ir

from qwright.graph.operators import operator, producer, required
from qwright.graph.units import NodeUnit
from qwright.graph.walk import all_nodes
from qwright.rewrite.editor import Editor


def shield(edit: Editor) -> None:
    for node in list(all_nodes(edit.model)):
        if operator(node) == "Add":
            _keep_product_in_integers(node, edit)
        else:
            keep_in_float(node, edit)
    edit.flush()


def keep_in_float(node: ir.Node, edit: Editor) -> None:
    """Keep the runtime from quantizing a float weight between a DQ and a Q with one scale."""
    if operator(node) in ("Conv", "ConvTranspose", "Gemm"):
        unit, given = NodeUnit.around(node), required(node)
        if unit.inputs[0] and unit.output and not unit.inputs[1]:
            edit.set_input(node, 0, edit.op(node, "Max", given, given))


def _keep_product_in_integers(add: ir.Node, edit: Editor) -> None:
    """Keep the runtime from making a float Gemm of an integer MatMul and an Add."""
    for value in add.inputs:
        product = producer(value, "MatMul")
        if product is not None and all(NodeUnit.around(product).inputs):
            given = edit.shapes[required(product)]
            if given.rank in (None, 2) or given.static_shape() is not None:
                edit.replace(add.outputs[0], edit.op(add, "Sum", *add.inputs))
            return
