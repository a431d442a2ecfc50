"""Q -> DQ pairs that go at some cost in accuracy, or that move to the model's caller."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import DQ, MOVES_DATA, Q, operator, producer, required
from qwright.graph.qdq import QuantBoundary, arithmetic_type, division_type
from qwright.kernels.formats import FLOAT64
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import is_never_negative
from qwright.rewrite.quantizers import NOT_CONSTANT, mismatch, parameter_inputs
from qwright.rewrite.rule import Declined, Outcome, rule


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
    # Quantizers delete a Relu when the lowest code stands for 0.
    clamps = (
        one.code_range
        and ((one.zero_point.astype(int) == one.code_range[0]) & (one.scale > 0)).all()
    )
    if clamps and not is_never_negative(required(q)):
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
