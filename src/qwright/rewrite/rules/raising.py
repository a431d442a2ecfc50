"""Integer operators as node units."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import (
    DQ,
    MICROSOFT,
    Q,
    attribute,
    operand,
    operator,
    producer,
    required,
)
from qwright.graph.units import weight_channel_axis
from qwright.kernels import unpack
from qwright.kernels.formats import FLOAT32, UINT8, Array
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import is_shared_weight
from qwright.rewrite.qoperators import BY_NAME
from qwright.rewrite.quantizers import NOT_CONSTANT, add_quantizer
from qwright.rewrite.rule import Declined, Outcome, rule

_BLOCKED = f"{MICROSOFT}.MatMulNBits"


@rule((*BY_NAME, _BLOCKED), Fidelity.LOSSY)
def raise_qoperators(node: ir.Node, edit: Editor) -> Outcome:
    """QLinearConv and its kin become node units, and MatMulNBits a blocked DQ -> MatMul."""
    if operator(node) == _BLOCKED:
        return _raise_blocked(node, edit)
    form = BY_NAME[operator(node)]
    if attribute(node, "channels_last"):
        return Declined("the float operator has no form with its channels last")
    if form.float_operator == "Softmax" and (attribute(node, "opset", 13) < 13) != (
        edit.opset < 13
    ):
        return Declined("Softmax treats its axis differently in this opset")
    operands: list[tuple[ir.Value, QuantParams | None]] = []
    bias, out, index = None, None, 0
    for slot in form.slots:
        if slot == "bias":
            bias, index = operand(node, index), index + 1
        elif slot == "out":
            out, index = index, index + 2
        else:
            for start in range(index, len(node.inputs) if slot == "*" else index + 1, 3):
                codes = required(node, start)
                axis = weight_channel_axis(node) if slot == "1" else 0
                operands.append((codes, _grid(node, start + 1, codes, axis, edit)))
            index += 3
    assert out is not None
    grids = [grid for _, grid in operands if grid is not None]
    result = _grid(node, out, node.outputs[0], 0, edit)
    if len(grids) < len(operands) or (result is None and operand(node, out) is not None):
        return NOT_CONSTANT
    if (result is not None and result.axis is not None) or any(
        g.axis is not None and (i != 1 or g.scale.ndim > 1) for i, g in enumerate(grids)
    ):
        return Declined("only a weight may have a scale for each channel")
    if form.float_operator == "Gemm":
        if bias is None and edit.opset < 11:
            return Declined("a Gemm without a bias needs --opset 11 or later")
        if bias is not None and grids[1].axis is not None:
            shape = edit.shapes.shape(bias)
            if not shape or shape[-1] != grids[1].scale.size:
                return Declined("the channels share one bias, but not one scale")

    inputs = [
        add_quantizer(node, DQ, codes, grid, edit)
        for (codes, _), grid in zip(operands, grids, strict=True)
    ]
    if bias is not None:
        scale = np.asarray(
            grids[0].scale * grids[1].scale * FLOAT32.type(attribute(node, "alpha", 1.0))
        )
        inputs.append(
            add_quantizer(
                node, DQ, bias, QuantParams(scale, np.zeros(scale.shape, np.int32), -1), edit
            )
        )
    options = {name: attribute(node, name) for name in form.attributes if name in node.attributes}
    if form.float_operator == "Softmax":
        options.setdefault("axis", -1)
    value = edit.op(node, form.float_operator, *inputs, **options)
    edit.replace(
        node.outputs[0], value if result is None else add_quantizer(node, Q, value, result, edit)
    )
    return None


def _grid(
    node: ir.Node, index: int, codes: ir.Value, axis: int, edit: Editor
) -> QuantParams | None:
    """The scale at input `index` and the zero point after it, which channels may share."""
    scale, dtype = constant(operand(node, index)), edit.shapes[codes].dtype
    zero_point = constant(operand(node, index + 1))
    if operand(node, index + 1) is None and dtype is not None:
        zero_point = np.zeros((), dtype.numpy())
    if scale is None or zero_point is None:
        return None
    scale, zero_point = np.broadcast_arrays(scale, zero_point)
    return QuantParams(scale, zero_point, -1 if node.op_type == "QLinearMatMul" else axis)


def _stored(value: ir.Value | None) -> Array | None:
    """Return a constant, which may lie behind an Identity, or a Cast from float16 to float32."""
    if (step := producer(value, "Identity", "Cast")) is None:
        return constant(value)
    array = constant(required(step))
    if array is None or step.op_type == "Identity":
        return array
    is_widened = array.dtype == np.float16 and attribute(step, "to") == ir.DataType.FLOAT
    return array.astype(FLOAT32) if is_widened else None


def _raise_blocked(node: ir.Node, edit: Editor) -> Outcome:
    rows, columns, block = (attribute(node, name) for name in ("K", "N", "block_size"))
    bits, blocks = attribute(node, "bits", 4), -(-rows // block)
    codes, scales, zeros = (_stored(operand(node, index)) for index in (1, 2, 3))
    if bits not in (2, 4, 8):
        return Declined(f"no DQ reads codes of {bits} bits")
    if edit.opset < (since := 25 if bits == 2 else 21):
        return Declined(f"a blocked DQ of {bits} bits needs --opset {since} or later")
    if codes is None or scales is None or (zeros is None and operand(node, 3) is not None):
        return NOT_CONSTANT
    reordered = operand(node, 4) is not None or attribute(node, "weight_prepacked")
    if reordered or (zeros is not None and zeros.dtype != UINT8):
        return Declined("a DQ has no form for reordered weights or fractional zero points")
    source = (
        required(guard) if (guard := producer(required(node, 1), "Identity")) else required(node, 1)
    )
    readers = (operator(reader) for reader in source.consumers() if reader is not guard)
    if is_shared_weight(source) and any(name != _BLOCKED for name in readers):
        return Declined("the weight is also read in another way, so the file would grow")
    storage = np.dtype(f"uint{bits}")

    def unpacked(packed: Array, count: int) -> Array:
        shape = (columns, packed.size * 8 // bits // columns)
        wide = packed.reshape(shape) if bits == 8 else unpack(packed, storage, shape)
        return np.ascontiguousarray(wide[:, :count].T)

    middle = np.full((blocks, columns), 1 << (bits - 1), storage)
    grid = QuantParams(
        scales.reshape(columns, blocks).T,
        middle if zeros is None else unpacked(zeros, blocks),
        0,
        block,
    )
    weight = edit.constant(node, unpacked(codes, rows), f"{source.name}_unpacked")
    value = edit.op(node, "MatMul", required(node), add_quantizer(node, DQ, weight, grid, edit))
    if (bias := operand(node, 5)) is not None:
        value = edit.op(node, "Add", value, bias)
    edit.replace(node.outputs[0], value)
    return None
