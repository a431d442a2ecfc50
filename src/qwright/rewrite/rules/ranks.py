"""Operators on more axes than the target takes. `merge-reshapes` removes what is left between."""

import itertools
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from qwright.graph.operators import DQ, Q, operator, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.elementwise import ELEMENTWISE
from qwright.rewrite.patterns import exceeds_rank, integer_constant, permutation
from qwright.rewrite.rule import Declined, Outcome, rule
from qwright.targets import Target
from qwright.targets.rows import Aspect

_NO_FIXED_SHAPE = Declined("the shape is not fixed, or is empty")


@rule("Transpose", Fidelity.EXACT)
def reduce_transpose_rank(node: ir.Node, edit: Editor) -> Outcome:
    """A Transpose over the target's rank joins axes that move together, in steps if it must."""
    value, limit = required(node), edit.target.max_rank
    if limit is None or not exceeds_rank(value, edit):
        return None
    shape, order = edit.shapes[value].static_shape(), permutation(node, edit)
    if shape is None or order is None or 0 in shape:
        return _NO_FIXED_SHAPE
    for before, after in _steps([axis for axis in order if shape[axis] > 1], limit):
        runs = _runs(before, after)
        given = sorted(runs, key=lambda run: before.index(run[0]))
        joined = _reshape(node, value, [math.prod(shape[a] for a in run) for run in given], edit)
        value = edit.op(node, "Transpose", joined, perm=[given.index(run) for run in runs])
    edit.replace(node.outputs[0], _reshape(node, value, [shape[axis] for axis in order], edit))
    return None


def _steps(goal: list[int], limit: int) -> Iterator[tuple[list[int], list[int]]]:
    """Orders of the axes on the way to `goal`. Putting one axis in its place takes four runs."""
    before = sorted(goal)
    for placed in range(1, len(goal)):
        after = goal[:placed] + [axis for axis in before if axis not in goal[:placed]]
        after = goal if len(_runs(before, goal)) <= limit else after
        if after != before:
            yield before, after
        before = after


def _runs(before: Sequence[int], after: Sequence[int]) -> list[list[int]]:
    """`after`, cut into stretches of axes that were neighbours before."""
    shifts = itertools.groupby(after, lambda axis: before.index(axis) - after.index(axis))
    return [list(run) for _, run in shifts]


@rule(ELEMENTWISE | {Q, DQ}, Fidelity.EXACT)
def reduce_elementwise_rank(node: ir.Node, edit: Editor) -> Outcome:
    """An elementwise operator, Q or DQ over the target's rank joins axes that broadcast alike."""
    limit = _most_axes(operator(node), edit.target)
    if limit is None or (edit.shapes[node.outputs[0]].rank or 0) <= limit:
        return None
    is_quantizer = operator(node) in (Q, DQ)
    if is_quantizer and ((grid := edit.params(node)) is None or grid.axis is not None):
        return Declined("it has no single constant scale")
    data = [v for v in node.inputs[: 1 if is_quantizer else None] if v and edit.shapes[v].rank != 0]
    result = edit.shapes[node.outputs[0]].static_shape()
    shapes = [shape for v in data if (shape := edit.shapes[v].static_shape()) is not None]
    if result is None or 0 in result or len(shapes) < len(data):
        return _NO_FIXED_SHAPE
    joined = _joined([(1,) * (len(result) - len(shape)) + tuple(shape) for shape in shapes])
    if len(joined[0]) > limit:
        return Declined(f"its inputs broadcast along more than {limit} groups of axes")
    lower = {v: _reshape(node, v, shape, edit) for v, shape in zip(data, joined, strict=True)}
    twin = edit.copy(node, node, [value and lower.get(value, value) for value in node.inputs])
    edit.replace(node.outputs[0], _reshape(node, twin.outputs[0], result, edit))
    return None


def _most_axes(name: str, target: Target) -> int | None:
    """An operator's row may allow fewer than the target does, in float or as a node unit."""
    row = target.operators.get(name) if target.operators else None
    if target.max_rank is None or row is None:
        return target.max_rank
    conditions = (condition for limit in row.limits for condition in limit.conditions)
    refused = [c.values for c in conditions if c.trait.aspect is Aspect.RANK and c.inside]
    return max(n for n in range(target.max_rank + 1) if not any(n in ranks for ranks in refused))


def _joined(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Neighbouring axes become one where the same inputs are stretched along both."""
    columns = [sizes for sizes in zip(*shapes, strict=True) if max(sizes) > 1]
    groups = [list(run) for _, run in itertools.groupby(columns, lambda c: [s == 1 for s in c])]
    return [
        [math.prod(sizes[index] for sizes in group) for group in groups] or [1]
        for index in range(len(shapes))
    ]


def _reshape(before: ir.Node, value: ir.Value, shape: Sequence[int], edit: Editor) -> ir.Value:
    return edit.op(before, "Reshape", value, integer_constant(edit, before, shape, "shape"))
