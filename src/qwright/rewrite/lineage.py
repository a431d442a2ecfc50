"""Which nodes take the place of which in one edit, so that they inherit their names."""

from collections.abc import Callable

import onnx_ir as ir

from qwright.graph.former_names import computes, inherit, is_parameter, own_names, remember


class Lineage:
    """A copy inherits from its original. What is erased without one is taken to be fused into the
    edit's new operators or, if it only made copies, into those.
    """

    def __init__(self) -> None:
        self._made: set[ir.Node] = set()  # whose own names no user has seen
        self._added: dict[ir.Node, ir.Node | None] = {}  # each with the node that it copies
        self._gone: dict[ir.Node, list[str]] = {}

    def added(self, node: ir.Node, original: ir.Node | None = None) -> None:
        self._made.add(node)
        if computes(node):
            self._added[node] = original

    def assists(self, node: ir.Node) -> None:
        """Note that an added node takes the place of none, and so inherits nothing."""
        self._added.pop(node, None)

    def may_go(self, node: ir.Node) -> None:
        """Note a node's names while it still has its inputs, and its outputs their names."""
        if computes(node) and node not in self._gone:
            own = own_names(node)
            self._gone[node] = [x for x in own if x != node.name] if node in self._made else own

    def merged(self, node: ir.Node, kept: ir.Node) -> None:
        if computes(node):
            inherit(kept, node, own_names(node))

    def folded(self, node: ir.Node, value: ir.Value) -> None:
        """The readers of a node's output now read a constant, made from the node's parameters."""
        if names := [str(x.name) for x in node.inputs if x and is_parameter(x)]:
            for reader in value.consumers():
                inherit(reader, node, names)

    def rewired(self, node: ir.Node, old: ir.Value | None) -> None:
        if old is not None and is_parameter(old) and computes(node):
            remember(node, [old.name])

    def settle(self, is_erased: Callable[[ir.Node], bool]) -> None:
        added = {node: original for node, original in self._added.items() if not is_erased(node)}
        fused = [node for node, original in added.items() if original is None] or list(added)
        for node, names in self._gone.items():
            if is_erased(node):
                copies = [copy for copy, original in added.items() if original is node]
                for heir in copies or fused:
                    inherit(heir, node, names)
        self._added.clear()
        self._gone.clear()
