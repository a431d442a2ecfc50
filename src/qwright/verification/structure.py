"""Checks that need no run: the ONNX checker, and the model's interface."""

import itertools
from collections.abc import Sequence

import onnx
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from qwright.graph.boundary import Boundary
from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton, set_location
from qwright.report import brief


def checker_complaint(skeleton: Skeleton, *, full: bool) -> str | None:
    proto = skeleton.copy_of_proto()
    for tensor, _ in skeleton.placeholders(proto):
        set_location(tensor, location="#")  # the checker's mark for data that is not in a file
    try:
        onnx.checker.check_model(proto, full_check=full)
    except (ValidationError, InferenceError, ValueError) as error:
        return brief(error)
    return None


def check_structure(original: Skeleton, draft: Draft) -> tuple[str | None, str | None]:
    """A failure, and a note. The result must pass as much of the checker as the original does."""
    note, result = None, draft.skeleton
    for full in (True, False):
        complaint = checker_complaint(result, full=full)
        if complaint is None:
            break
        inherited = checker_complaint(original, full=full)
        if inherited is None:
            return f"the ONNX checker rejects the result: {complaint}", None
        note = f"The ONNX checker rejects the original, and so the result: {inherited}."
    if not _keeps(_interface(original.proto, draft.boundaries), _interface(result.proto)):
        return "the result's inputs or outputs differ from the original's", note
    return None, note


def _keeps(before: list[list[tuple[str, int]]], after: list[list[tuple[str, int]]]) -> bool:
    """An output that stated no type may state one now. The run shows that it is the same."""
    return list(map(len, before)) == list(map(len, after)) and all(
        old[0] == new[0] and old[1] in (new[1], onnx.TensorProto.UNDEFINED)
        for old, new in zip(itertools.chain(*before), itertools.chain(*after), strict=True)
    )


def _interface(
    model: onnx.ModelProto, boundaries: Sequence[Boundary] = ()
) -> list[list[tuple[str, int]]]:
    """What a caller must give and will get. An input with a default is not among them."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in defaults]
    retyped = {edge.name: int(edge.dtype) for edge in boundaries}
    return [
        [(v.name, retyped.get(v.name, v.type.tensor_type.elem_type)) for v in values]
        for values in (inputs, model.graph.output)
    ]
