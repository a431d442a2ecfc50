"""Keep int64 and IsNaN off a GPU's path: each such node sends its tensors to the CPU and back."""

import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import RESHAPES, attribute, producer, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import feeder
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.rewrite.value_ranges import Ranges, data_inputs
from qwright.targets import Target

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_KEEPS_ALL_ELEMENTS = RESHAPES | {"Expand", "Tile", "Transpose"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Max", "Min", "CumSum", "Concat", "Where"}
_LOOKUPS = {"Gather", "GatherElements", "ScatterElements", "com.microsoft.GatherBlockQuantized"}


def _lacks_int64(target: Target) -> bool:
    return target.takes("Add", "int32") and not target.takes("Add", "int64")


def _lacks_is_nan(target: Target) -> bool:
    return _lacks_int64(target) and not target.takes("IsNaN", "float32")


@rule("Cast", Fidelity.EXACT, on_request=True, needed_by=_lacks_int64)
def cast_int64_early(node: ir.Node, edit: Editor) -> None:
    """An int64 tensor that is reshaped or expanded and then cast is cast first."""
    move, to = feeder(node, *_KEEPS_ALL_ELEMENTS), attribute(node, "to")
    if move and edit.shapes[required(node)].dtype == _INT64 and to in (*_FLOATS, _INT32):
        early = edit.copy(node, node, [required(move)]).outputs[0]
        edit.replace(node.outputs[0], edit.copy(move, node, [early, *move.inputs[1:]]).outputs[0])


@rule(
    _KEEPS_ALL_ELEMENTS | _COMPARISONS | _ARITHMETIC,
    Fidelity.EXACT,
    on_request=True,
    needed_by=_lacks_int64,
)
def narrow_int64(node: ir.Node, edit: Editor) -> Outcome:
    """int64 arithmetic on flags or narrower integers is done in int32, if it cannot overflow."""
    compares = node.op_type in _COMPARISONS
    operands = {i: required(node, i) for i in (range(2) if compares else data_inputs(node))}
    computed = [value for value in operands.values() if constant_tensor(value) is None]
    if not computed or not all(_is_widened(value, edit) for value in computed):
        return None
    ranges = Ranges(edit.shapes)
    for value in (*operands.values(), node.outputs[0]):
        if (found := ranges.of(value)) is None or not found.fits(_INT32):
            return Declined("its values may not fit in int32")
    inputs = [
        _narrowed(v, node, edit) if v and i in operands else v for i, v in enumerate(node.inputs)
    ]
    result = edit.copy(node, node, inputs).outputs[0]
    edit.replace(node.outputs[0], result if compares else edit.op(node, "Cast", result, to=_INT64))
    return None


@rule(_LOOKUPS, Fidelity.EXACT, on_request=True, needed_by=_lacks_int64)
def narrow_indices(node: ir.Node, edit: Editor) -> None:
    """A lookup reads int32 indices, where they were only widened to int64 for it."""
    if _is_widened(required(node, 1), edit):
        edit.set_input(node, 1, _narrowed(required(node, 1), node, edit))


@rule("IsNaN", Fidelity.EXACT, on_request=True, needed_by=_lacks_is_nan)
def spell_out_is_nan(node: ir.Node, edit: Editor) -> Outcome:
    """IsNaN(x) becomes Not(Equal(x, x))."""
    x = required(node)
    if edit.shapes[x].dtype not in _FLOATS:
        return None
    if edit.opset < 11:
        return Declined("Equal on floats needs --opset 11 or later")
    edit.replace(node.outputs[0], edit.op(node, "Not", edit.op(node, "Equal", x, x)))
    return None


def _is_widened(value: ir.Value, edit: Editor) -> bool:
    """Whether a Cast makes it int64 from a type that int32 holds."""
    cast = producer(value, "Cast")
    if cast is None or attribute(cast, "to") != _INT64:
        return False
    source = edit.shapes[required(cast)].dtype
    is_small = source is not None and source.is_integer() and source.bitwidth in (8, 16)
    return is_small or source in (ir.DataType.BOOL, _INT32)


def _narrowed(value: ir.Value, reader: ir.Node, edit: Editor) -> ir.Value:
    if (array := constant(value)) is not None:
        return edit.constant(reader, array.astype(_INT32.numpy()), f"{value.name}_int32")
    cast = value.producer()
    assert cast is not None
    source = required(cast)
    is_ready = edit.shapes[source].dtype == _INT32
    return source if is_ready else edit.op(reader, "Cast", source, to=_INT32)
