"""Activations in the integer type that the target's kernels take."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor, is_weight
from qwright.graph.operators import DQ, MOVES_DATA, Q, attribute, operator, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import NOT_CONSTANT
from qwright.rewrite.rule import Declined, Outcome, rule

_SHIFTS_WITH_ITS_INPUT = MOVES_DATA | {"MaxPool"}


@rule(Q, Fidelity.EXACT)
def unsigned_activations(q: ir.Node, edit: Editor) -> Outcome:
    """Move int8 activations to uint8, on a target whose integer kernels need that."""
    if not edit.target.wants_unsigned_activations or is_weight(required(q)):
        return None
    own = edit.params(q)
    if own is None or own.storage != np.int8:
        return None
    codes, ends = [q.outputs[0]], [q]
    for value in codes:  # grows as it is walked
        if value.is_graph_output():
            return Declined("the int8 codes are an output")
        for reader, index in value.uses():
            name = operator(reader)
            if index == 0 and name == DQ:
                ends.append(reader)
            elif index == 0 and name in _SHIFTS_WITH_ITS_INPUT:
                codes += reader.outputs[:1] if name == "MaxPool" else reader.outputs
            else:
                return Declined(f"{reader.op_type} reads the int8 codes")
    found = [params for node in ends if (params := edit.params(node)) is not None]
    if len(found) < len(ends):
        return NOT_CONSTANT
    for node, params in zip(ends, found, strict=True):
        scale = constant_tensor(required(node, 1))
        assert scale is not None
        shifted = (params.zero_point.astype(np.int16) + 128).astype(np.uint8)
        zero_point = edit.constant(node, shifted.reshape(scale.shape.numpy()), "zero_point_uint8")
        edit.set_input(node, 2, zero_point)
    if attribute(q, "output_dtype"):
        edit.set_attribute(q, "output_dtype", int(ir.DataType.UINT8))
    for value in codes:
        edit.retype(value, ir.DataType.UINT8)
    return None
