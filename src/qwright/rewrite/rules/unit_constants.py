"""Constants of a node unit, in the types and on the grids that an NPU's kernels assume."""

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import DQ, attribute, operand, producer, required
from qwright.graph.units import NodeUnit, weight_channel_axis
from qwright.kernels.formats import FLOAT32, FLOAT64, Array
from qwright.kernels.params import QuantParams
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.quantizers import add_quantizer, readers_by_grid
from qwright.rewrite.rule import Declined, Outcome, rule, runs_only_units
from qwright.rewrite.rules.unit_weights import HIGHEST_WEIGHT, quantized_bias
from qwright.rewrite.through_pairs import real_constant

_NORMS = ("LayerNormalization", "InstanceNormalization")
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
_CENTRES = {"int8": 0, "uint8": 128}
_SAME_SCALE = 1e-5  # the rounding of a product of two scales is far less


@rule(DQ, Fidelity.EXACT)
def give_each_scale_its_codes(dq: ir.Node, edit: Editor) -> None:
    """Copy stored codes that are read with several scales, on a target that keeps only one."""
    codes = required(dq)
    if not edit.target.binds_scale_to_codes or (tensor := constant_tensor(codes)) is None:
        return
    for first, *others in list(readers_by_grid(codes, edit).values())[1:]:
        copy = edit.constant(first, tensor, str(codes.name), may_share=False)
        for reader in (first, *(other for other in others if other.graph is first.graph)):
            edit.set_input(reader, 0, copy)


@rule("LayerNormalization", Fidelity.EXACT)
def unsigned_gain(node: ir.Node, edit: Editor) -> None:
    """An int8 gain beside unsigned activations becomes uint8, on a target that runs only units."""
    given, grid = _grid(node, 0, edit), _grid(node, 1, edit)
    if not edit.target.quantizes_every_tensor or given is None or grid is None:
        return
    codes = _codes(node, 1)
    if codes is not None and given.storage.kind == "u" and grid.storage == np.int8:
        codes, zero_point = (
            np.asarray(array.astype(np.int16) + 128, np.uint8) for array in (codes, grid.zero_point)
        )
        _store(node, 1, codes, QuantParams(grid.scale, zero_point, grid.axis), edit)


@rule(("Add", "Sub", "Mul", "Div", "MatMul", *_NORMS), Fidelity.LOSSY, needed_by=runs_only_units)
def quantize_constant_operand(node: ir.Node, edit: Editor) -> Outcome:
    """Between DQ and Q, the float constant of a MatMul, a norm or arithmetic gets codes."""
    index = 0 if node.op_type not in _NORMS and constant_tensor(required(node)) else 1
    given = _grid(node, 1 - index, edit)
    if given is None or NodeUnit.around(node).output is None or given.code_range is None:
        return None
    array = constant(required(node, index))
    if array is None or not array.size:
        return None
    if not np.isfinite(array).all():
        return Declined("the constant is not finite")
    if node.op_type == "MatMul" and index == 1 and array.ndim == 2 and edit.opset >= 13:
        grid = _symmetric(np.abs(array).max(axis=0) / HIGHEST_WEIGHT, axis=1)
    else:  # a product's second factor has 8 bits at most
        is_factor = index == 1 and node.op_type in ("MatMul", *_NORMS)
        grid = _covering(array, np.dtype(f"{given.storage.kind}1") if is_factor else given.storage)
    codes = grid.quantize(array)
    if node.op_type == "Div" and index == 1 and (codes == grid.zero_point).any():
        return Declined("a divisor would round to zero")
    _store(node, index, codes, grid, edit)
    return None


def _symmetric(scale: Array, axis: int) -> QuantParams:
    scale = np.where(scale >= np.finfo(FLOAT32).tiny, scale, 1).astype(FLOAT32)
    return QuantParams(scale, np.zeros(scale.shape, np.int8), axis)


def _covering(array: Array, storage: np.dtype[np.generic]) -> QuantParams:
    blank = QuantParams(np.ones((), FLOAT32), np.zeros((), storage))
    lowest, highest = blank.code_range or (0, 1)
    low, high = float(array.min(initial=0)), float(array.max(initial=0))
    scale = max((high - low) / (highest - lowest), float(np.finfo(FLOAT32).tiny))
    zero_point = np.array(lowest - round(low / scale)).astype(storage)
    return QuantParams(np.array(scale if high > low else 1, FLOAT32), zero_point)


@rule((*_WITH_BIAS, "MatMul"), Fidelity.LOSSY, needed_by=runs_only_units)
def centre_weight(node: ir.Node, edit: Editor) -> None:
    """A weight with a zero point for each channel becomes symmetric int8, coarser if it must."""
    grid = _grid(node, 1, edit)
    if grid is None or grid.axis is None or grid.storage.name not in _CENTRES:
        return
    if (grid.zero_point == _CENTRES[grid.storage.name]).all() or (codes := _codes(node, 1)) is None:
        return
    rows = np.moveaxis(codes, grid.axis, 0).reshape(grid.scale.size, -1)
    zero_point = grid.zero_point.astype(np.int16)
    reach = np.maximum(rows.max(axis=1) - zero_point, zero_point - rows.min(axis=1))
    centred = _symmetric(np.abs(grid.scale) * np.maximum(reach / HIGHEST_WEIGHT, 1), grid.axis)
    _store(node, 1, centred.quantize(grid.dequantize(codes)), centred, edit)


@rule((*_WITH_BIAS, *_NORMS), Fidelity.LOSSY, needed_by=runs_only_units)
def requantize_bias(node: ir.Node, edit: Editor) -> Outcome:
    """A bias on another grid becomes int32 at input scale times weight scale."""
    given, weight, own = (_grid(node, index, edit) for index in range(3))
    if given is None or weight is None or (own is None and node.op_type not in _NORMS):
        return None  # quantize-weight-bias takes a layer's float bias
    if (bias := real_constant(operand(node, 2), edit)) is None:
        return None
    along = (None, weight_channel_axis(node)) if node.op_type in _WITH_BIAS else (None,)
    if given.axis is not None or weight.axis not in along:
        return Declined("the scales do not lie along the output channels")
    if any(attribute(node, name, 1.0) != 1 for name in ("alpha", "beta")):
        return None
    stored = quantized_bias(node, bias.astype(FLOAT64), given, weight)
    if isinstance(stored, Declined):
        return stored
    codes, grid = stored
    if own is None or not _is_on(own, grid):
        _store(node, 2, codes, grid, edit)
    return None


def _is_on(own: QuantParams, wanted: QuantParams) -> bool:
    if own.storage != wanted.storage or own.zero_point.any():
        return False
    fits = own.scale.shape == wanted.scale.shape
    return fits and np.allclose(own.scale, wanted.scale, rtol=_SAME_SCALE, atol=0)


def _grid(node: ir.Node, index: int, edit: Editor) -> QuantParams | None:
    """Of the DQ before this input, if it computes in float32 and has no blocks."""
    dq = producer(operand(node, index), DQ)
    grid = None if dq is None else edit.params(dq)
    if dq is None or grid is None or grid.block_size or grid.scale.dtype != FLOAT32:
        return None
    return grid if edit.shapes[dq.outputs[0]].dtype == ir.DataType.FLOAT else None


def _codes(node: ir.Node, index: int) -> Array | None:
    dq = producer(required(node, index), DQ)
    return None if dq is None else constant(required(dq))


def _store(node: ir.Node, index: int, codes: Array, grid: QuantParams, edit: Editor) -> None:
    stored = edit.constant(node, codes, f"{required(node, index).name}_{grid.storage.name}")
    edit.set_input(node, index, add_quantizer(node, DQ, stored, grid, edit))
