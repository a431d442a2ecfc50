"""The layers around a masked attention, and every way in which a hidden token could leave them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from qwright.graph.operators import is_read, operator, required
from qwright.graph.walk import captured, nodes_under, subgraphs
from qwright.rewrite.agenda import Agenda
from qwright.rewrite.attention import MaskedAttention
from qwright.rewrite.editor import Editor
from qwright.rewrite.selections import Selection
from qwright.rewrite.tokenwise import input_axes, reads_only_shape
from qwright.shapes.facts import Shape


class Layout(NamedTuple):
    """Where an input has its tokens, once it is broadcast to a rank with the batch first."""

    axis: int
    rank: int


Inputs: TypeAlias = dict[int, Layout]  # those of a node that differ by row or by token


@dataclass(frozen=True)
class Gate:
    """A Mul or a Where that lets only some tokens through, as the mask does in mean pooling."""

    node: ir.Node
    slot: int  # of the tokens
    axis: int

    @property
    def mask(self) -> ir.Value:
        return required(self.node, 1 - self.slot if self.node.op_type == "Mul" else 0)


class TokenRegion:
    """All that works token by token before and after a first attention, to the last one.

    The batch is the first axis of each of its tensors, and `axes` has the tokens' axis.
    """

    def __init__(self, first: MaskedAttention, edit: Editor) -> None:
        self._edit, self._graph = edit, edit.model.graph
        self.tokens: Shape = self._shape(first.operands[1])[:2]
        self.attentions: dict[ir.Node, MaskedAttention] = {}
        self.steps: dict[ir.Node, Inputs] = {}
        self.axes: dict[ir.Value, int] = {}
        self.gates: list[Gate] = []
        self._in_branches: set[ir.Node] = set()
        self._add_attention(first)
        if self.attentions and self._shape(first.operands[0])[:2] == self.tokens:
            self.axes[first.node.outputs[0]] = 1
        self._grow_forward(first.node)
        self._find_gates()
        self._grow_backward()

    def packs_queries(self, attention: MaskedAttention) -> bool:
        return attention.node.outputs[0] in self.axes

    def exits(self) -> Iterator[tuple[ir.Node, int]]:
        """Yield the reads of its tensors that need them in their first shape."""
        for value in self.axes:
            yield from (use for use in value.uses() if not self._takes_packed(*use))

    def selection(self, node: ir.Node, index: int) -> Selection | None:
        """Return what an exit takes of the tokens, if it takes only some."""
        found = Selection.of(node, self._edit) if index == 0 and node.graph is self._graph else None
        return found if found is not None and found.axis == self.axes[required(node)] else None

    def leaks(self) -> list[ir.Node]:
        """Return the nodes through which a hidden token may bear on an output."""
        gated = {(gate.node, gate.slot) for gate in self.gates}
        return [use[0] for use in self.exits() if use not in gated and not self.selection(*use)]

    def affects(self, values: Iterable[ir.Value]) -> bool:
        """Whether any of these depends on what its tensors hold."""
        pending, seen = list(values), set[ir.Node | None]([None])
        while pending:
            if (value := pending.pop()) in self.axes:
                return True
            if (node := value.producer()) not in seen and node is not None:
                seen.add(node)
                if not (reads_only_shape(node) and required(node) in self.axes):
                    pending += captured(node)
        return False

    def _shape(self, value: ir.Value) -> Shape:
        return self._edit.shapes.shape(value) or ()

    def _takes_packed(self, node: ir.Node, index: int) -> bool:
        if node.graph is not self._graph:
            return node in self._in_branches
        if node in self.attentions:
            return index < 3
        return reads_only_shape(node) or index in self.steps.get(node, ())

    def _grow_forward(self, start: ir.Node) -> None:
        agenda, owners = Agenda(self._graph, self._edit), _owners(self._edit)
        agenda.add([start])
        for node in agenda:
            if node is not start:
                self._add_reader(node)
            for value in filter(self.axes.__contains__, node.outputs):
                agenda.add(owners.get(reader, reader) for reader in value.consumers())

    def _add_reader(self, node: ir.Node) -> None:
        if (attention := MaskedAttention.at(node, self._edit)) is not None:
            self._add_attention(attention)
            return
        for axis in range(1, len(self._shape(node.outputs[0]))):
            if (inputs := self._inputs(node, axis)) is not None:
                self._add_step(node, axis, inputs)
                return

    def _add_attention(self, attention: MaskedAttention) -> None:
        queries, *others = attention.operands
        fits = all(self._shape(x)[:2] == self.tokens and self.axes.get(x, 1) == 1 for x in others)
        if fits and self.axes.get(queries, 1) == 1:
            self.attentions[attention.node] = attention
            self._in_branches.update(*map(nodes_under, subgraphs(attention.node)))
            if queries in self.axes:
                self.axes[attention.node.outputs[0]] = 1

    def _inputs(self, node: ir.Node, axis: int) -> Inputs | None:
        """Return the inputs to pack, if the node works on each token of each row alone."""
        for value in filter(is_read, node.outputs):
            shape = self._shape(value)
            rest = shape[1:axis] + shape[axis + 1 :]
            is_fixed = all(isinstance(size, int) and size > 0 for size in rest)
            if (*shape[:1], *shape[axis : axis + 1]) != self.tokens or not is_fixed:
                return None
        by_row, by_token = (input_axes(node, each, self._edit) for each in (0, axis))
        if by_row is None or not by_token or any(by_row.values()):
            return None
        rank = len(self._shape(node.outputs[0]))
        if node.op_type == "MatMul" and 1 in by_row and axis == rank - 2:
            return None  # each row has its own matrix, which has no axis for the tokens
        inputs = dict.fromkeys(by_token, Layout(axis, rank))
        for index in by_row:
            inputs[index] = Layout(
                by_token.get(index, axis), len(self._shape(required(node, index)))
            )
        for index, given in enumerate(node.inputs):
            if given is not None and given in self.axes:
                own = Layout(self.axes[given], len(self._shape(given)))
                if inputs.get(index) != own or index not in by_token:
                    return None
        return inputs

    def _add_step(self, node: ir.Node, axis: int, inputs: Inputs) -> None:
        self.steps[node] = inputs
        self.axes |= dict.fromkeys(filter(is_read, node.outputs), axis)

    def _find_gates(self) -> None:
        """Take out each Mul or Where with a mask whose result is read nowhere inside."""
        for node, inputs in list(self.steps.items()):
            result = node.outputs[0]
            inside = [index for index in inputs if node.inputs[index] in self.axes]
            if operator(node) not in ("Mul", "Where") or len(inputs) != 2 or len(inside) != 1:
                continue
            gate = Gate(node, inside[0], self.axes[result])
            is_mask = gate.mask not in self.axes and (node.op_type == "Mul" or 0 in inputs)
            readers = (use for use in result.uses() if not reads_only_shape(use[0]))
            if is_mask and not any(self._takes_packed(*use) for use in readers):
                del self.steps[node], self.axes[result]
                self.gates.append(gate)

    def _grow_backward(self) -> None:
        wanted: dict[ir.Value, set[int]] = {}  # along these axes. 0 is for one that is broadcast.
        agenda = Agenda(self._graph, self._edit, backward=True)

        def want(node: ir.Node) -> None:
            if (attention := self.attentions.get(node)) is not None:
                packed = attention.operands[not self.packs_queries(attention) :]
                pairs = [(value, Layout(1, 3)) for value in packed]
            else:
                pairs = [(required(node, i), layout) for i, layout in self.steps[node].items()]
            for value, (axis, rank) in pairs:
                wanted.setdefault(value, set()).add(axis if len(self._shape(value)) == rank else 0)
            agenda.add(value.producer() for value, _ in pairs)

        agenda.add((*self.steps, *self.attentions))
        for node in agenda:
            results = list(filter(is_read, node.outputs))
            if node not in self.steps and node not in self.attentions:
                axes = {axis for value in results for axis in wanted.get(value, (0,))}
                if len(axes) != 1 or 0 in axes or not all(map(self._is_private, results)):
                    continue
                if (inputs := self._inputs(node, axis := axes.pop())) is None:
                    continue
                self._add_step(node, axis, inputs)
            want(node)

    def _is_private(self, value: ir.Value) -> bool:
        is_cut_query = any(
            value is attention.operands[0] and not self.packs_queries(attention)
            for attention in self.attentions.values()
        )
        is_inside = all(self._takes_packed(*use) for use in value.uses())
        return is_inside and not is_cut_query and not value.is_graph_output()


def _owners(edit: Editor) -> dict[ir.Node, ir.Node]:
    """Return the main graph's node for each one in a subgraph, as this sweep first found them."""
    if _owners not in edit.seen:
        bodies = ((node, body) for node in edit.model.graph for body in subgraphs(node))
        edit.seen[_owners] = {inner: node for node, body in bodies for inner in nodes_under(body)}
    owners: dict[ir.Node, ir.Node] = edit.seen[_owners]
    return owners
