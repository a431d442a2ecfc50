"""A Gather or a Slice that takes some positions of one axis."""

from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.operators import attribute, operand, operator, required
from qwright.rewrite.builder import Builder
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import integers
from qwright.shapes.dim import at_most, newest, substitute, symbols

_USUAL_LENGTH = 32  # of an axis whose length is a symbol


@dataclass(frozen=True)
class Selection:
    node: ir.Node
    axis: int
    drops_axis: bool  # as a Gather of one index does

    @staticmethod
    def of(node: ir.Node, edit: Editor) -> "Selection | None":
        name = operator(node)
        if name not in ("Gather", "Slice") or edit.opset < 11:
            return None
        if not (rank := edit.shapes[required(node)].rank):
            return None
        if name == "Gather":
            own = edit.shapes[required(node, 1)].rank
            axis = attribute(node, "axis", 0) % rank
            return Selection(node, axis, own == 0) if own in (0, 1) else None
        is_one = edit.shapes.shape(required(node, 1)) == (1,)
        axes = integers(node, 3, default=[0]) if is_one else None
        return Selection(node, axes[0] % rank, False) if axes else None

    @property
    def bounds(self) -> list[ir.Value]:
        return [value for value in self.node.inputs[1:] if value]

    def takes_few(self, edit: Editor) -> bool:
        """Whether it leaves out at least half of the positions."""
        source, result = (edit.shapes.shape(x) for x in (required(self.node), self.node.outputs[0]))
        if source is None or result is None:
            return False
        length, taken = source[self.axis], 1 if self.drops_axis else result[self.axis]
        if self.node.op_type == "Slice" and newest(taken) > newest(length):
            return True  # as many as an input asks for
        usual = dict.fromkeys([*symbols(length), *symbols(taken)], _USUAL_LENGTH)
        length, taken = substitute(length, usual), substitute(taken, usual)
        return bool(at_most(1, taken) and at_most(2 * taken, length))

    def take(self, value: ir.Value, axis: int, build: Builder) -> ir.Value:
        """Return the same positions of another tensor. The axis stays."""
        node = self.node
        if node.op_type == "Gather":
            indices = build.unsqueeze(required(node, 1), *[0] * self.drops_axis)
            return build("Gather", value, indices, axis=axis)
        starts = required(node, 1)
        axes = build("Cast", [axis], to=build.edit.shapes[starts].dtype)
        return build("Slice", value, starts, required(node, 2), axes, operand(node, 4))
