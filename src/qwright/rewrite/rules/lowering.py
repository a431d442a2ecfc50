"""Node units as integer operators."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, MICROSOFT, attribute, operand, operator, required
from qwright.graph.opset import BATCHED_GEMM
from qwright.graph.units import NodeUnit, weight_channel_axis
from qwright.graph.weights import BIG
from qwright.kernels import pack
from qwright.kernels.formats import FLOAT32, FLOAT64, Array
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.qoperators import BY_FLOAT_OPERATOR, QOperator
from qwright.rewrite.quantizers import NOT_CONSTANT, parameter_inputs
from qwright.rewrite.rule import Declined, Outcome, rule

_WITH_WEIGHT = ("Conv", "MatMul", "Gemm")
_BLOCK_SIZES = (16, 32, 64, 128, 256)


@rule(BY_FLOAT_OPERATOR, Fidelity.LOSSY)
def lower_qdq(node: ir.Node, edit: Editor) -> Outcome:
    """A node unit becomes QLinearConv or its kin, and a blocked DQ -> MatMul becomes MatMulNBits.

    Integer kernels round differently, and saturate on some processors, so this is lossy.
    """
    unit, form = NodeUnit.around(node), BY_FLOAT_OPERATOR[node.op_type]
    if node.op_type == "MatMul" and (dq := unit.inputs[1]) and attribute(dq, "block_size"):
        return _lower_blocked(node, dq, edit)
    quantized = [dq for dq in unit.inputs[: 2 if "bias" in form.slots else None] if dq is not None]
    if unit.output is None or not quantized:
        return None
    if len(quantized) < (2 if "bias" in form.slots else len(node.inputs)):
        return Declined("an input is not quantized")
    if unit.clamps:
        return Declined("a Relu or Clip before Q does what Q does not")
    grids = [grid for n in (*quantized, unit.output) if (grid := edit.params(n)) is not None]
    if len(grids) <= len(quantized):
        return NOT_CONSTANT
    if declined := _unfit(node, form, grids, edit) or _unfit_bias(unit, form, grids, edit):
        return declined

    q, inputs = unit.output, []
    triples = [
        [required(dq), *parameter_inputs(q, g, edit)]
        for dq, g in zip(quantized, grids, strict=False)
    ]
    for slot in form.slots:
        if slot == "bias":
            inputs.append(required(dq) if operand(node, 2) and (dq := unit.inputs[2]) else None)
        elif slot == "out":
            inputs += parameter_inputs(q, grids[-1], edit)
        else:
            inputs += [
                v for triple in (triples if slot == "*" else [triples[int(slot)]]) for v in triple
            ]
    options = {name: attribute(node, name) for name in form.attributes if name in node.attributes}
    if node.op_type == "Softmax":
        options |= {
            "opset": edit.opset,
            "axis": attribute(node, "axis", -1 if edit.opset >= 13 else 1),
        }
    edit.replace(
        q.outputs[0], edit.add(q, form.name, inputs, domain=form.domain, **options).outputs[0]
    )
    return None


def _unfit(
    node: ir.Node, form: QOperator, grids: list[QuantParams], edit: Editor
) -> Declined | None:
    weight = grids[1] if node.op_type in _WITH_WEIGHT else None
    activations = [grid for index, grid in enumerate(grids) if weight is None or index != 1]
    if any(g.storage.name not in ("int8", "uint8") or g.scale.dtype != FLOAT32 for g in grids):
        return Declined("integer operators take 8-bit codes with float32 scales")
    if any(g.axis is not None or g.storage != grids[0].storage for g in activations):
        return Declined("the activations must share one type, and have one scale each")
    if not all((grid.scale > 0).all() for grid in grids):
        return Declined("a scale is not positive")
    if set(node.attributes) - {*form.attributes, "beta"}:
        return Declined(f"{form.name} lacks one of its attributes")
    if edit.target.wants_unsigned_activations and grids[0].storage == np.int8:
        return Declined("the target's integer operators are slow on int8 activations")
    if not form.domain and edit.opset < 10:
        return Declined(f"{form.name} needs --opset 10 or later")
    if attribute(node, "ceil_mode") and attribute(node, "count_include_pad"):
        return Declined(f"{form.name} counts what ceil_mode adds as padding")
    if node.op_type == "Softmax" and (steps := 1 / float(grids[-1].scale)) % 1 > steps / 250:
        return Declined(f"{form.name} cuts 1 / scale down to a whole number")
    if weight is None:
        return None
    if (
        node.op_type == "Gemm"
        and edit.opset >= BATCHED_GEMM
        and edit.shapes[required(node)].rank != 2
    ):
        return Declined(f"{form.name} takes only a matrix")
    if (grids[0].storage.name, weight.storage.name) == ("int8", "uint8"):
        return Declined("no kernel multiplies int8 activations by uint8 weights")
    is_matrix = node.op_type == "Conv" or edit.shapes[required(node, 1)].rank == 2
    if weight.axis is not None and (
        weight.block_size or not is_matrix or weight.axis != weight_channel_axis(node)
    ):
        return Declined("the weight's scales do not lie along its output channels")
    if node.op_type == "Conv" and len(np.unique(weight.zero_point)) > 1:
        return Declined("QLinearConv takes one zero point for all channels")
    return None


def _unfit_bias(
    unit: NodeUnit, form: QOperator, grids: list[QuantParams], edit: Editor
) -> Declined | None:
    node = unit.node
    if "bias" not in form.slots or operand(node, 2) is None:
        return None
    dq = unit.inputs[2]
    bias = None if dq is None else edit.params(dq)
    if dq is None or bias is None or bias.storage != np.int32 or bias.zero_point.any():
        return Declined("the bias is not int32 with zero point 0; quantize-weight-bias makes it so")
    wanted = grids[0].scale.astype(FLOAT64) * grids[1].scale * attribute(node, "alpha", 1.0)
    found = bias.scale.astype(FLOAT64) * attribute(node, "beta", 1.0)
    by_channel = bias.axis is None or bias.axis + 1 == edit.shapes[required(dq)].rank
    if not by_channel or not np.allclose(found, wanted, rtol=1e-6, atol=0):
        return Declined("the bias's scale is not input scale times weight scale")
    return None


def _only_multiplies(codes: ir.Value) -> bool:
    return all(
        operator(dq) == DQ
        and not dq.outputs[0].is_graph_output()
        and all((operator(node), index) == ("MatMul", 1) for node, index in dq.outputs[0].uses())
        for dq in codes.consumers()
    )


def _lower_blocked(node: ir.Node, dq: ir.Node, edit: Editor) -> Outcome:
    grid, tensor = edit.params(dq), constant_tensor(required(dq))
    if grid is None or tensor is None:
        return NOT_CONSTANT
    if len(tensor.shape) != 2 or grid.axis != 0 or grid.block_size not in _BLOCK_SIZES:
        return Declined("MatMulNBits takes a matrix in blocks of 16 to 256 along its first axis")
    bits, dtype = tensor.dtype.bitwidth, edit.shapes[dq.outputs[0]].dtype
    if grid.code_range is None or bits not in (4, 8):
        return Declined("MatMulNBits takes integers of 4 or 8 bits")
    if dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16) or dtype.numpy() != grid.scale.dtype:
        return Declined("MatMulNBits takes float32 or float16 scales, of the input's type")
    if tensor.nbytes >= BIG and not _only_multiplies(required(dq)):
        return Declined("the weight is also read in another way, so the file would grow")
    (rows, columns), lowest = tensor.shape.numpy(), grid.code_range[0]

    def packed(codes: Array, multiple: int) -> Array:
        """One row for each column, unsigned, and padded to a multiple of this many codes."""
        unsigned = (codes.T.astype(np.int16) - lowest).astype(np.uint8)
        unsigned = np.pad(unsigned, ((0, 0), (0, -len(codes) % multiple)))
        return unsigned if bits == 8 else pack(unsigned.view("uint4")).reshape(columns, -1)

    # A DQ implies the zero point 0, and MatMulNBits the middle code, so it is always written.
    arrays = {
        "codes": packed(tensor.numpy(), grid.block_size).reshape(columns, len(grid.scale), -1),
        "scales": grid.scale.T,
        "zero_points": packed(grid.zero_point, 8 // bits),
    }
    inputs = [
        edit.constant(node, array, f"{required(dq).name}_{name}") for name, array in arrays.items()
    ]
    sizes = {"K": rows, "N": columns, "bits": bits, "block_size": grid.block_size}
    lowered = edit.add(node, "MatMulNBits", [required(node), *inputs], domain=MICROSOFT, **sizes)
    edit.replace(node.outputs[0], lowered.outputs[0])
    return None
