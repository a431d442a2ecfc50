"""Give twice the bits to the few weights where they buy the most."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from qwright.quantization.plan import Choice, Plan

GROWTH = 0.04  # of the quantized weights' bytes. Layers get what wider tables leave of it.
# A weight's share of the error, over the share of the bytes that widening it would add. A probe
# meets few of a table's rows, and so understates its error.
_WORTHWHILE, _WORTHWHILE_TABLE = 1.5, 0.5
_SMALL_TABLE = 0.02  # of those bytes. Tables of positions and token types are small, and sensitive.


def choose_widths(plan: Plan, harm: Mapping[Hashable, float] | None = None) -> Plan:
    """`harm` is the error that each weight's rounding was measured to cause at the outputs."""
    readers, harm = readers_by_weight(plan), harm or {}
    total, all_harm = sum(sharing[0].nbytes for sharing in readers.values()), sum(harm.values())
    cost = {
        key: (widened(first).nbytes - first.nbytes) / total for key, (first, *_) in readers.items()
    }

    def is_worthwhile(key: Hashable, bar: float) -> bool:
        return key in harm and harm[key] > bar * cost[key] * all_harm

    tables = {key for key, sharing in readers.items() if _has(sharing, lookup=True)}
    wide = {
        key
        for key in tables
        if is_worthwhile(key, _WORTHWHILE_TABLE)
        or (key not in harm and (_has(readers[key], lookup=False) or cost[key] < _SMALL_TABLE))
    }
    spent = sum(cost[key] for key in readers if key in wide)
    for key in sorted(harm, key=lambda key: -harm[key] / (cost[key] or 1)):
        if key not in tables and is_worthwhile(key, _WORTHWHILE) and spent + cost[key] <= GROWTH:
            wide.add(key)
            spent += cost[key]
    choices = [
        widened(c) if c.refusal is None and c.layer.weight_key in wide else c for c in plan.choices
    ]
    return replace(plan, choices=choices)


def readers_by_weight(plan: Plan) -> dict[Hashable, list[Choice]]:
    readers: dict[Hashable, list[Choice]] = defaultdict(list)
    for choice in plan.converted():
        readers[choice.layer.weight_key].append(choice)
    return readers


def _has(readers: Sequence[Choice], *, lookup: bool) -> bool:
    return any((choice.layer.node.op_type == "Gather") == lookup for choice in readers)


def widened(choice: Choice) -> Choice:
    return replace(choice, blocks=choice.blocks and choice.blocks.wider())
