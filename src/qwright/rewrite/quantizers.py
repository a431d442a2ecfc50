"""Comparing and making Q and DQ nodes."""

import onnx_ir as ir

from qwright.graph.operators import DQ, MICROSOFT, operator
from qwright.kernels.params import QuantParams
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import Declined

NOT_CONSTANT = Declined("a scale or zero point is not known before the model runs")


def mismatch(first: ir.Node, second: ir.Node, edit: Editor) -> Declined | None:
    """Why two Q or DQ nodes do not share one grid. Every rule that pairs them asks here."""
    one, other = edit.params(first), edit.params(second)
    if one is None or other is None:
        return NOT_CONSTANT
    difference = one.difference(other)
    return None if difference is None else Declined(difference)


def readers_by_grid(codes: ir.Value, edit: Editor) -> dict[QuantParams | None, list[ir.Node]]:
    """Return the DQ nodes that read these codes, by their parameters."""
    found: dict[QuantParams | None, list[ir.Node]] = {}
    for node, index in codes.uses():
        if index == 0 and operator(node) == DQ:
            found.setdefault(edit.params(node), []).append(node)
    return found


def parameter_inputs(reader: ir.Node, params: QuantParams, edit: Editor) -> list[ir.Value]:
    """Scale and zero point as constants. An implied zero point is spelled out."""
    return [
        edit.constant(reader, params.scale, "scale"),
        edit.constant(reader, params.zero_point, "zero_point"),
    ]


def add_quantizer(
    before: ir.Node, op_type: str, source: ir.Value, params: QuantParams, edit: Editor
) -> ir.Value:
    """A Q or DQ: the standard one where the opset has what it needs, and else the contrib one."""
    options = {} if params.axis is None else {"axis": params.axis}
    if params.block_size:
        options["block_size"] = params.block_size
    since = 21 if params.storage.name in ("int16", "uint16", "int4", "uint4") else 10
    since = max(since, 19 if params.scale.dtype != "float32" else 13 if options else 10)
    inputs = [source, *parameter_inputs(before, params, edit)]
    domain = MICROSOFT if edit.opset < since else ""
    return edit.add(before, op_type, inputs, domain=domain, **options).outputs[0]
