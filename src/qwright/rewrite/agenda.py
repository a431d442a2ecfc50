"""A walk over part of a graph, at a cost that does not depend on the rest of it."""

import heapq
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from qwright.rewrite.editor import Editor


class Agenda:
    """Yields each node once, in the graph's order or against it. Nodes may be added meanwhile."""

    def __init__(self, graph: ir.Graph | None, edit: Editor, *, backward: bool = False) -> None:
        self._graph, self._edit, self._sign = graph, edit, -1 if backward else 1
        self._pending: list[tuple[list[float], int, ir.Node]] = []
        self._added: set[ir.Node] = set()

    def add(self, nodes: Iterable[ir.Node | None]) -> None:
        """Add those that are in the graph."""
        for node in nodes:
            if node is not None and node.graph is self._graph and node not in self._added:
                self._added.add(node)
                place = [self._sign * x for x in self._edit.position(node)]
                heapq.heappush(self._pending, (place, len(self._added), node))

    def __iter__(self) -> Iterator[ir.Node]:
        while self._pending:
            yield heapq.heappop(self._pending)[-1]
