"""Casts that merge."""

import onnx_ir as ir

from qwright.graph.dtypes import PLAIN_FLOATS, PLAIN_TYPES, holds_all_of
from qwright.graph.operators import attribute, producer, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import Declined, Outcome, rule


@rule("Cast", Fidelity.EXACT)
def merge_casts(node: ir.Node, edit: Editor) -> Outcome:
    """Cast -> Cast becomes one Cast, when the first loses nothing."""
    first = producer(required(node), "Cast")
    if first is None:
        return None
    source, middle, result = (
        edit.shapes[v].dtype for v in (required(first), required(node), node.outputs[0])
    )
    if (
        source is None
        or middle is None
        or result is None
        or not {source, middle, result} <= PLAIN_TYPES
    ):
        return None
    if not holds_all_of(middle, source):
        return Declined(f"the Cast to {middle.numpy().name} may change a value")
    through_float = source.is_integer() and middle in PLAIN_FLOATS and result.is_integer()
    if through_float and not holds_all_of(result, source):
        return Declined("out of range, an integer wraps around and a float does not")
    edit.set_input(node, 0, required(first))
    return None


@rule("CastLike", Fidelity.EXACT)
def cast_like_to_cast(node: ir.Node, edit: Editor) -> None:
    """CastLike becomes Cast, when the type is known."""
    if (dtype := edit.shapes[required(node, 1)].dtype) is not None:
        options = {name: attribute(node, name) for name in node.attributes}
        edit.replace(
            node.outputs[0], edit.op(node, "Cast", required(node), to=int(dtype), **options)
        )
