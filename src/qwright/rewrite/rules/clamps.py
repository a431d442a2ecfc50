"""Relu and Clip nodes whose work the next Q already does."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import Q, attribute, operand, operator, required
from qwright.graph.qdq import arithmetic_type, division_type
from qwright.kernels.formats import FLOAT32, REAL, Array
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import NOT_CONSTANT
from qwright.rewrite.rule import Declined, Outcome, rule


def clamps_at_zero(params: QuantParams) -> bool:
    """Whether the lowest code stands for 0. Quantizers delete a Relu before such a Q."""
    if params.code_range is None:
        return False
    is_lowest = params.zero_point.astype(int) == params.code_range[0]
    return bool((is_lowest & (params.scale > 0)).all())


@rule("Relu", Fidelity.EXACT)
def drop_relu_before_quantize(relu: ir.Node, edit: Editor) -> Outcome:
    """Relu -> Q becomes Q, when Q already clamps at zero."""
    return _drop_clamp(relu, np.array(0.0), np.array(np.inf), edit)


@rule("Clip", Fidelity.EXACT)
def drop_clip_before_quantize(clip: ir.Node, edit: Editor) -> Outcome:
    """Clip -> Q becomes Q, when Q already clamps at both bounds or within them."""
    low, high = (
        np.array(attribute(clip, name, default)) if bound is None else constant(bound)
        for name, default, bound in (
            ("min", np.finfo(FLOAT32).min, operand(clip, 1)),
            ("max", np.finfo(FLOAT32).max, operand(clip, 2)),
        )
    )
    return _drop_clamp(clip, low, high, edit)


def _drop_clamp(clamp: ir.Node, low: Array | None, high: Array | None, edit: Editor) -> Outcome:
    clamped = clamp.outputs[0]
    uses = clamped.uses()
    quantizers = [node for node, index in uses if operator(node) == Q and index == 0]
    if not quantizers:
        return None
    if len(quantizers) < len(uses) or clamped.is_graph_output():
        return Declined("more than Q reads the clamped values")
    if low is None or high is None:
        return Declined("a bound is not known before the model runs")
    for q in quantizers:
        params = edit.params(q)
        if params is None:
            return NOT_CONSTANT
        if params.code_range is None or arithmetic_type(q, params) not in REAL:
            return Declined(f"{params.storage} codes do not clamp like integers")
        if not (params.scale > 0).all():
            return Declined("the scale is not positive")
        # Q is monotonic, so all values beyond a bound saturate if the bound itself does.
        each = QuantParams(params.scale.ravel(), params.zero_point.ravel(), axis=0)
        for bound, code, side in zip(
            (low, high), params.code_range, ("below", "above"), strict=True
        ):
            bounds = np.full(params.scale.size, bound.item(), FLOAT32)
            codes = each.quantize(bounds, precision=division_type(q, params, edit.opset))
            if (codes.astype(np.int32) != code).any():
                return Declined(f"Q has codes for values {side} the bound")
    edit.replace(clamped, required(clamp))
    return None
