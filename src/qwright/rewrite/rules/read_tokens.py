"""Work on tokens that nothing reads, such as all but the first in a classifier's last layer."""

from collections import defaultdict

import onnx_ir as ir

from qwright.graph.operators import operator, required
from qwright.report import Fidelity
from qwright.rewrite.agenda import Agenda
from qwright.rewrite.builder import Builder
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import op_with_list
from qwright.rewrite.rule import rule
from qwright.rewrite.selections import Selection
from qwright.rewrite.tokenwise import (
    PRODUCTS,
    READ,
    Axes,
    detach_shapes,
    free_leading_sizes,
    input_axes,
    knows_shapes,
    reads_only_shape,
    shape_readers,
)

Region = dict[ir.Node, tuple[int, Axes]]  # with the tokens' axis in its outputs and in its inputs


@rule(("Gather", "Slice"), Fidelity.ROUNDING, waits=True)
def compute_only_read_tokens(node: ir.Node, edit: Editor) -> None:
    """Move a Gather or Slice of a few tokens up through the layers that work token by token."""
    selection = Selection.of(node, edit)
    if selection is None or not selection.takes_few(edit):
        return
    region = _trimmed(_only_feeding(node, selection.axis, edit))
    if not region:
        return
    results = (value for step in region for value in step.outputs)
    readers, first = list(shape_readers(results)), Builder(edit, next(iter(region)))
    if not knows_shapes(readers, first):
        return
    needs_sort = bool(readers) or any(value.producer() for value in selection.bounds)
    detach_shapes(readers, first)
    taken: dict[tuple[ir.Value, int], ir.Value] = {}
    for step, (axis, inputs) in region.items():
        free_leading_sizes(step, axis, edit)
        for index, own_axis in inputs.items():
            if (value := required(step, index)).producer() not in region:
                if (value, own_axis) not in taken:
                    taken[value, own_axis] = selection.take(value, own_axis, Builder(edit, step))
                edit.set_input(step, index, taken[value, own_axis])
    for step in region:
        edit.resize(step, READ)
    result = required(node)
    if selection.drops_axis:
        result = op_with_list(edit, node, "Squeeze", result, "axes", [selection.axis]).outputs[0]
    graph = node.graph
    edit.replace(node.outputs[0], result)
    if needs_sort and graph is not None:
        edit.sort(graph)


def _only_feeding(root: ir.Node, axis: int, edit: Editor) -> Region:
    """Return the nodes of whose results nothing is read but what `root` takes, last first."""
    region: Region = {}
    cut: dict[tuple[ir.Node, int], int] = {}  # the inputs that will have fewer tokens
    agenda = Agenda(root.graph, edit, backward=True)

    def follow(node: ir.Node, inputs: Axes) -> None:
        cut.update({(node, index): own_axis for index, own_axis in inputs.items()})
        agenda.add(required(node, index).producer() for index in inputs)

    follow(root, {0: axis})
    for node in agenda:
        uses = (use for value in node.outputs for use in value.uses())
        axes = {cut.get((x, index)) for x, index in uses if not reads_only_shape(x)}
        if len(axes) != 1 or any(value.is_graph_output() for value in node.outputs):
            continue
        if (own := axes.pop()) is not None and (inputs := input_axes(node, own, edit)):
            region[node] = own, inputs
            follow(node, inputs)
    return region


def _trimmed(region: Region) -> Region:
    """Return the products and what follows them, first to last. The rest is not worth moving."""
    follows_product: dict[ir.Node | None, bool] = defaultdict(bool)
    for node in reversed(region):
        sources = (value.producer() for value in node.inputs if value)
        follows_product[node] = operator(node) in PRODUCTS or any(
            follows_product[source] for source in sources
        )
    return {node: region[node] for node in reversed(region) if follows_product[node]}
