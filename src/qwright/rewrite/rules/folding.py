"""What can be computed before the model runs."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import (
    DQ,
    RESHAPES,
    Q,
    attribute,
    is_read,
    operator,
    reader_count,
    required,
)
from qwright.graph.walk import subgraphs
from qwright.graph.weights import BIG, deferred
from qwright.kernels.formats import STORAGE, Array
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import is_pure, permutation
from qwright.rewrite.rule import ANY_NODE, Declined, Outcome, rule
from qwright.shapes.facts import Fact

GROWTH_ALLOWED = 4096  # bytes, for one node
_KEPT_IN_MEMORY = 1 << 16  # bytes. A larger result is computed again when it is written.
_NEVER_FOLDED = ("", "Constant", "Identity", Q, DQ)
_MANY_READERS = 64


@rule("Constant", Fidelity.EXACT)
def lift_constant(node: ir.Node, edit: Editor) -> None:
    """Store a Constant node's value as an initializer, where the graph can hold one."""
    value = node.outputs[0]
    tensor = constant_tensor(value)
    if tensor is not None and edit.has_initializers(node) and not value.is_graph_output():
        edit.replace(value, edit.constant(node, tensor, str(value.name)))


@rule(ANY_NODE, Fidelity.EXACT)
def fold_constants(node: ir.Node, edit: Editor) -> Outcome:
    """Compute a node whose inputs are all constant, unless that would make the file grow."""
    return fold(node, edit, 0)


def fold(node: ir.Node, edit: Editor, room: int) -> Outcome:
    """Fold a node whose results take at most `room` bytes more than it frees."""
    if not _reads_only_constants(node):
        return None
    if not is_pure(node):
        return Declined("the operator is random, custom, or runs a subgraph")
    outputs = [value for value in node.outputs if is_read(value)]
    if not outputs:
        return None
    facts = [edit.shapes[value] for value in outputs]
    if math.inf in map(_bytes, facts + [edit.shapes[v] for v in node.inputs if v]):
        return Declined("an input or the result is not a numeric tensor of known size")
    unpacks = operator(node) == "BitShift" and _bytes(facts[0]) > _bytes(
        edit.shapes[required(node)]
    )
    if (unpacks or operator(node) in ("Cast", "CastLike")) and _holds_codes(
        edit.shapes[required(node)]
    ):
        return Declined("it would expand a quantized weight")
    readers = {reader.op_type for reader in outputs[0].consumers()}
    if operator(node) == "Cast" and readers & {"MatMulNBits", "GatherBlockQuantized"}:
        room -= GROWTH_ALLOWED * _is_widened(node, edit)  # every layer has such scales
    freed = sum(_bytes_freed(value, node, edit) for value in dict.fromkeys(node.inputs) if value)
    if sum(map(_bytes, facts)) > freed + room + GROWTH_ALLOWED:
        return Declined("the file would grow")
    results = _evaluate(node, outputs, facts, edit)
    if isinstance(results, Declined):
        return results
    constants = [edit.constant(node, r, str(v.name)) for v, r in zip(outputs, results, strict=True)]
    for value, folded in zip(outputs, constants, strict=True):
        edit.replace(value, folded)
    return None


def _reads_only_constants(node: ir.Node) -> bool:
    inputs = [value for value in node.inputs if value is not None]
    return (
        bool(inputs) and all(map(constant_tensor, inputs)) and operator(node) not in _NEVER_FOLDED
    )


def _is_widened(cast: ir.Node, edit: Editor) -> bool:
    return BIG <= _bytes(edit.shapes[required(cast)]) < _bytes(edit.shapes[cast.outputs[0]])


def _holds_codes(fact: Fact) -> bool:
    is_stored = fact.dtype is not None and fact.dtype.numpy() in STORAGE
    return is_stored and math.prod(fact.static_shape() or ()) > 1


def _bytes(fact: Fact) -> float:
    shape = fact.static_shape()
    if shape is None or fact.dtype is None or fact.dtype == ir.DataType.STRING:
        return math.inf
    return math.prod(shape) * fact.dtype.itemsize


def _bytes_freed(value: ir.Value, node: ir.Node, edit: Editor) -> float:
    """A constant goes once all its readers are folded, and the others' results take room too."""
    size = _bytes(edit.shapes[value])
    if value.is_graph_output() or reader_count(value) > _MANY_READERS:
        return 0
    others = [reader for reader in value.consumers() if reader is not node]
    if not all(_reads_only_constants(reader) and is_pure(reader) for reader in others):
        return 0
    taken = sum(_bytes(edit.shapes[v]) for reader in others for v in reader.outputs if is_read(v))
    return max(size - taken, 0)


def _may_trap(division: ir.Node) -> bool:
    a, b = (constant(value) for value in division.inputs)
    assert a is not None and b is not None
    return a.dtype.kind == "i" and bool(np.any(a == np.iinfo(a.dtype).min) and np.any(b == -1))


def _evaluate(
    node: ir.Node, outputs: list[ir.Value], facts: list[Fact], edit: Editor
) -> list[Array | ir.TensorProtocol] | Declined:
    known = [array for fact in facts if (array := fact.static_values()) is not None]
    if len(known) == len(facts):
        return [*known]
    tensor, shape = constant_tensor(required(node)), facts[0].static_shape()
    assert tensor is not None and shape is not None
    if operator(node) in RESHAPES:
        return [deferred(lambda: tensor.numpy().reshape(shape), tensor.dtype, shape)]
    if operator(node) == "Transpose" and (order := permutation(node, edit)) is not None:
        return [deferred(lambda: tensor.numpy().transpose(order), tensor.dtype, shape)]

    if operator(node) in ("Div", "Mod") and _may_trap(node):
        return Declined("the integer division may overflow, which would end the process")

    from qwright.runtime.evaluate import evaluator  # importing ONNX Runtime takes a while
    from qwright.runtime.session import RunError

    evaluate = evaluator(node, outputs, edit.model)
    try:
        arrays = evaluate()
    except RunError:
        return Declined("ONNX Runtime cannot compute it")
    if sum(array.nbytes for array in arrays) <= _KEPT_IN_MEMORY:
        return [*arrays]

    def again(index: int) -> Callable[[], Array]:
        return lambda: evaluate()[index]

    return [
        deferred(again(index), ir.DataType.from_numpy(array.dtype), array.shape)
        if array.nbytes >= BIG
        else array
        for index, array in enumerate(arrays)
    ]


@rule(ANY_NODE, Fidelity.EXACT)
def fold_shape_arithmetic(node: ir.Node, edit: Editor) -> None:
    """Replace a small tensor whose values shape inference proves, such as a fixed size."""
    value = node.outputs[0] if node.outputs else None
    if value is None or not (fact := edit.shapes[value]).may_have_values:
        return
    if all(constant_tensor(v) for v in node.inputs if v) or operator(node) in _NEVER_FOLDED:
        return
    if is_read(value) and not subgraphs(node) and (array := fact.static_values()) is not None:
        edit.replace(value, edit.constant(node, array, str(value.name)))


@rule("If", Fidelity.EXACT)
def inline_if(node: ir.Node, edit: Editor) -> None:
    """Replace an If whose condition is known by the branch that it takes."""
    condition = edit.shapes[required(node)].static_values()
    if condition is not None and condition.size == 1:
        edit.inline(node, attribute(node, "then_branch" if condition.item() else "else_branch"))
