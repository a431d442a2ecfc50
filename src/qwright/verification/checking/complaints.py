"""What a target has against one node, and how equal complaints become one `Problem`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.operators import operator
from qwright.graph.walk import label
from qwright.report import Problem
from qwright.targets import Target
from qwright.targets.rows import Effect

_WORST_FIRST = (Effect.FAILS, Effect.WRONG, Effect.RISKY, Effect.SLOW, Effect.FALLS_BACK)


@dataclass(frozen=True)
class Complaint:
    effect: Effect
    reason: str
    mend: str | None = None
    everywhere: bool = False


def grouped(complaints: Iterable[tuple[ir.Node, Complaint]], target: Target) -> list[Problem]:
    groups: dict[tuple[str, Complaint], list[str]] = defaultdict(list)
    for node, complaint in complaints:
        groups[operator(node) or node.op_type, complaint].append(label(node))
    problems = [
        Problem(
            complaint.effect.value,
            name,
            complaint.reason,
            complaint.mend and complaint.mend.replace("{target}", target.name),
            nodes,
            complaint.everywhere,
        )
        for (name, complaint), nodes in groups.items()
    ]
    return sorted(problems, key=lambda p: (_WORST_FIRST.index(Effect(p.effect)), -len(p.nodes)))
