"""Q and DQ nodes that undo each other."""

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, Q, producer, required
from qwright.graph.qdq import arithmetic_type
from qwright.kernels.formats import FLOAT64, FORMATS, Float
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import mismatch
from qwright.rewrite.rule import Declined, Outcome, rule


def changes_codes(dq: ir.Node, q: ir.Node, edit: Editor) -> Declined | None:
    """Why Q may not give back the codes that DQ read."""
    if declined := mismatch(dq, q, edit):
        return declined
    params = edit.params(q)
    assert params is not None
    if params.code_range is None:
        return Declined(f"{params.storage} has codes, such as -0, that a round trip may change")
    lowest, highest = params.code_range
    zero_point, scale = params.zero_point.astype(FLOAT64), np.abs(params.scale.astype(FLOAT64))
    steps = np.maximum(highest - zero_point, zero_point - lowest)
    for dtype in (arithmetic_type(dq, params), arithmetic_type(q, params)):
        form = FORMATS.get(dtype)
        if not isinstance(form, Float) or (scale.astype(dtype) != scale).any():
            return Declined(f"the scale is not exact in {dtype}, in which it is applied")
        if not np.all((scale > 0) & (steps * scale <= form.highest)):
            return Declined(f"the scale is zero, or its range overflows {dtype}")
        # The product and the quotient are each off by up to half a unit in the last place.
        # Together that must stay under half a step.
        if steps.max(initial=0) >= 2 ** (form.mantissa_bits - 1):
            return Declined(f"{dtype} is too coarse to tell all {params.storage} codes apart")
    return None


@rule(Q, Fidelity.EXACT)
def drop_repeated_qdq(q: ir.Node, edit: Editor) -> None:
    """Q -> DQ -> Q -> DQ becomes Q -> DQ, when the two pairs are identical."""
    first = producer(required(q), DQ)
    readers = q.outputs[0].consumers()
    if first is None or not producer(required(first), Q) or len(readers) != 1:
        return
    second = producer(readers[0].outputs[0] if readers[0].outputs else None, DQ)
    if second is None or required(second) is not q.outputs[0]:
        return
    if changes_codes(first, q, edit) or mismatch(first, second, edit):
        return  # drop-dq-q has the same conditions, and reports them
    params = edit.params(q)
    assert params is not None
    if arithmetic_type(first, params) == arithmetic_type(second, params):
        edit.replace(second.outputs[0], first.outputs[0])


@rule(Q, Fidelity.EXACT)
def drop_dq_q(q: ir.Node, edit: Editor) -> Outcome:
    """Remove DQ -> Q, when Q gives back the codes that DQ read."""
    dq = producer(required(q), DQ)
    if dq is None:
        return None
    if declined := changes_codes(dq, q, edit):
        return declined
    edit.replace(q.outputs[0], required(dq))
    return None
