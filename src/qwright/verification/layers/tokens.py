"""Give the original the tokens of a result that computes only some, so that tensors have twins."""

from qwright.graph.opset import opset_of
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import values_of
from qwright.rewrite.driver import rewrite
from qwright.rewrite.rules import select
from qwright.rewrite.tokenwise import PACKED, READ
from qwright.shapes import with_opset
from qwright.targets import TARGETS

_MARKS = {"compute-only-read-tokens": READ, "skip-padding": PACKED, "unpad-tokens": PACKED}


def with_same_tokens(original: Skeleton, result: Skeleton) -> Skeleton:
    """Return the original after the rules that left tokens out of the result, if any did."""
    model, other = original.model(), result.model()
    own, used = ({str(value.name) for value in values_of(each.graph)} for each in (model, other))
    missing = [
        rule
        for rule, mark in _MARKS.items()
        if any(mark in name for name in used) and not any(mark in name for name in own)
    ]
    if not missing:
        return original
    model = with_opset(model, max(opset_of(model), opset_of(other)))
    rewrite(model, select(missing, _MARKS.keys() - missing), TARGETS["onnx"])
    return Skeleton.of(model)
