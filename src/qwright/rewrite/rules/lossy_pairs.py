"""Q -> DQ pairs that go at some cost in accuracy."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import DQ, MOVES_DATA, Q, producer, required
from qwright.graph.qdq import arithmetic_type
from qwright.kernels.formats import FLOAT64
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import is_never_negative
from qwright.rewrite.quantizers import NOT_CONSTANT, mismatch, parameter_inputs
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.rewrite.rules.clamps import clamps_at_zero


@rule(DQ, Fidelity.LOSSY)
def strip_qdq(dq: ir.Node, edit: Editor) -> Outcome:
    """Remove an activation's Q -> DQ. If it also clamped at 0 or cast, a Relu or Cast stays."""
    movers, codes = [], required(dq)
    while (mover := producer(codes, *MOVES_DATA, "MaxPool", "Resize")) is not None:
        movers.append((mover, codes.index() or 0))
        codes = required(mover)
    q = producer(codes, Q)
    if q is None or is_weight(required(q)):
        return None
    one, other = edit.params(q), edit.params(dq)
    if one is None or other is None:
        return NOT_CONSTANT
    result_type = ir.DataType.from_numpy(arithmetic_type(dq, other))
    narrower = min(one.scale.dtype, other.scale.dtype, key=lambda dtype: dtype.itemsize)
    one, other = (
        QuantParams(p.scale.astype(narrower), p.zero_point, p.axis, p.block_size)
        for p in (one, other)
    )
    if difference := one.difference(other):
        return Declined(difference)
    if movers and (one.axis is not None or one.scale <= 0):
        return Declined(
            "the codes are moved between Q and DQ, and their scale is not one positive number"
        )
    value = required(q)
    if edit.shapes[value].dtype != result_type:
        value = edit.op(dq, "Cast", value, to=int(result_type))
    if clamps_at_zero(one) and not is_never_negative(required(q)):
        value = edit.op(dq, "Relu", value)
    for mover, index in reversed(movers):
        value = edit.copy(mover, dq, [value, *mover.inputs[1:]]).outputs[index]
    edit.replace(dq.outputs[0], value)
    return None


@rule(DQ, Fidelity.LOSSY)
def merge_qdq_pairs(last: ir.Node, edit: Editor) -> Outcome:
    """Q -> DQ -> Q -> DQ becomes one pair, on the range that the two have in common."""
    second = producer(required(last), Q)
    middle = second and producer(required(second), DQ)
    first = middle and producer(required(middle), Q)
    if second is None or middle is None or first is None:
        return None
    if declined := mismatch(first, middle, edit) or mismatch(second, last, edit):
        return declined
    one, other = edit.params(first), edit.params(second)
    assert one is not None and other is not None
    if one == other:  # drop-repeated-qdq does that exactly
        return None
    common = _common_range(one, other)
    if isinstance(common, Declined):
        return common
    parameters = parameter_inputs(last, common, edit)
    codes = edit.copy(first, last, [required(first), *parameters]).outputs[0]
    edit.replace(last.outputs[0], edit.copy(last, last, [codes, *parameters]).outputs[0])
    return None


def _common_range(one: QuantParams, other: QuantParams) -> QuantParams | Declined:
    if one.scale.dtype != other.scale.dtype or one.storage != other.storage:
        return Declined(str(one.difference(other)))
    if one.code_range is None or one.axis is not None or other.axis is not None:
        return Declined("only integer codes with one scale for the whole tensor have a plain range")
    if not (one.scale > 0 and other.scale > 0):
        return Declined("a scale is not positive")
    codes = np.array(one.code_range, FLOAT64)
    ranges = np.array([(codes - int(p.zero_point)) * float(p.scale) for p in (one, other)])
    low, high = ranges[:, 0].max(), ranges[:, 1].min()
    scale = np.array((high - low) / (codes[1] - codes[0]), one.scale.dtype)
    if not 0 < scale < np.inf:
        return Declined("the two ranges have nothing in common")
    zero_point = np.clip(np.rint(codes[0] - low / float(scale)), *codes)
    return QuantParams(scale, np.array(int(zero_point), one.storage))
