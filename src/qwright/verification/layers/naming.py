"""Which of the original's nodes a twin speaks for, and a `--keep` that names it."""

import re
from collections import Counter, deque
from collections.abc import Iterable

import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import operator
from qwright.graph.walk import known_names, label, nodes_under
from qwright.verification.layers.twins import Twins

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN")


def has_weight(node: ir.Node) -> bool:
    inputs = node.inputs[:1] if node.op_type == "Gather" else node.inputs
    return node.op_type in (*_PRODUCTS, "Gather") and any(v and is_weight(v) for v in inputs)


def principals(twins: Twins) -> dict[str, ir.Node]:
    """Where the result has fused several nodes, the nearest that has a weight stands for all."""
    seen: set[ir.Node] = set()
    found = {}
    for name, twin in twins.items():
        region, pending = [], deque([twin.original.node])
        while pending:
            region.append(node := pending.popleft())
            for value in node.inputs:
                before = None if value is None or value.name in twins else value.producer()
                if before and before not in seen and operator(before) not in ("Shape", "Size"):
                    seen.add(before)
                    pending.append(before)
        found[name] = next(filter(has_weight, region), twin.original.node)
    return found


class KeepPatterns:
    """`--keep` looks at a node's name, its output's, its weights' and its operator."""

    def __init__(self, model: ir.Model) -> None:
        self._bearers = Counter(
            name for node in nodes_under(model.graph) for name in {node.op_type, *known_names(node)}
        )

    def of(self, nodes: Iterable[ir.Node]) -> str:
        names = list(dict.fromkeys(re.escape(self._own_name(node)) for node in nodes))
        return f"^{names[0]}$" if len(names) == 1 else f"^({'|'.join(names)})$"

    def _own_name(self, node: ir.Node) -> str:
        return next((name for name in known_names(node) if self._bearers[name] == 1), label(node))
