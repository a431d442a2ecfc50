"""Q and DQ nodes that move to the model's caller."""

import onnx_ir as ir

from qwright.graph.operators import DQ, Q, operator, required
from qwright.graph.qdq import QuantBoundary, arithmetic_type, division_type
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import NOT_CONSTANT, mismatch
from qwright.rewrite.rule import Declined, Outcome, rule


@rule((Q, DQ), Fidelity.EXACT, changes_interface=True)
def integer_io(node: ir.Node, edit: Editor) -> Outcome:
    """Remove the Q at each input and the DQ at each output. The report gives their parameters."""
    is_input = operator(node) == Q
    value, main = required(node) if is_input else node.outputs[0], edit.model.graph
    if value.graph is not main or not (
        value.is_graph_input() if is_input else value.is_graph_output()
    ):
        return None
    params = edit.params(node)
    if params is None:
        return NOT_CONSTANT
    if params.storage.name not in ("int8", "uint8", "int16", "uint16"):
        return Declined(f"runtimes do not take or give {params.storage} tensors")
    if params.block_size:
        return Declined("a caller can be given one scale or one for each channel, but not blocks")
    if not is_input:
        edit.give_codes(
            node, QuantBoundary(str(value.name), False, params, arithmetic_type(node, params))
        )
        return None
    precision = division_type(node, params, edit.opset)
    twins = all(
        (operator(q), index) == (Q, 0)
        and not mismatch(node, q, edit)
        and division_type(q, params, edit.opset) == precision
        for q, index in value.uses()
    )
    if value.is_initializer() or value.is_graph_output() or not twins:
        return Declined("the input is also used in float, or with other parameters")
    edit.take_codes(value, QuantBoundary(str(value.name), True, params, precision))
    return None
