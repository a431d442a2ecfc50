"""Names that collide with nothing in a model."""

from collections import Counter

import onnx_ir as ir

from qwright.graph.former_names import note_renaming
from qwright.graph.walk import graphs_under, roots, values_of


class _Pool:
    def __init__(self) -> None:
        self.taken: set[str | None] = set()
        self._suffixes: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self.taken.add(name)
        return name


class Names:
    """Subgraphs may reuse each other's names. Making a `Names` renames those values, so that
    moving one between scopes, or renaming one, can never capture a reader of another.
    """

    def __init__(self, model: ir.Model) -> None:
        values, nodes = _Pool(), _Pool()
        repeats = []
        for root in roots(model):
            seen: set[str | None] = set()
            for graph in graphs_under(root):
                nodes.taken.update(node.name for node in graph)
                for value in values_of(graph):
                    if value.name in seen:
                        repeats.append(value)
                    seen.add(value.name)
            values.taken |= seen
        for value in repeats:
            note_renaming(value)
            value.name = values.fresh(str(value.name))
        self.fresh, self.fresh_for_node = values.fresh, nodes.fresh
