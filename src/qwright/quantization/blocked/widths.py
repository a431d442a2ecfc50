"""Give twice the bits to the few weights where they buy the most."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from qwright.quantization.plan import Choice, Plan

GROWTH = 0.04  # of the quantized weights' bytes: what wider layers may add, tables aside
# A weight's share of the error, over the share of the bytes that widening it would add. A table
# may hold half of a model, so it has to make a stronger case.
_WORTHWHILE, _WORTHWHILE_TABLE = 1.5, 2.0
_SMALL_TABLE = 0.02  # of those bytes. Tables of positions and token types are small, and sensitive.


def choose_widths(plan: Plan, harm: Mapping[Hashable, float] | None = None) -> Plan:
    """`harm` is the error that each weight's rounding was measured to cause at the outputs."""
    readers: dict[Hashable, list[Choice]] = defaultdict(list)
    for choice in plan.converted():
        readers[choice.layer.weight_key].append(choice)
    total = sum(sharing[0].nbytes for sharing in readers.values())
    all_harm, spent, widened = sum((harm or {}).values()), 0.0, set()

    def cost(key: Hashable) -> float:
        return (_widened(readers[key][0]).nbytes - readers[key][0].nbytes) / total

    for key in sorted(readers, key=lambda key: -(harm or {}).get(key, 0) / (cost(key) or 1)):
        is_table = _has(readers[key], lookup=True)
        if not (harm and key in harm):
            is_tied = is_table and _has(readers[key], lookup=False)
            if is_tied or (is_table and cost(key) < _SMALL_TABLE):
                widened.add(key)
        elif is_table:
            if harm[key] > _WORTHWHILE_TABLE * cost(key) * all_harm:
                widened.add(key)
        elif harm[key] > _WORTHWHILE * cost(key) * all_harm and spent + cost(key) <= GROWTH:
            widened.add(key)
            spent += cost(key)
    choices = [
        _widened(c) if c.refusal is None and c.layer.weight_key in widened else c
        for c in plan.choices
    ]
    return replace(plan, choices=choices)


def _has(readers: Sequence[Choice], *, lookup: bool) -> bool:
    return any((choice.layer.node.op_type == "Gather") == lookup for choice in readers)


def _widened(choice: Choice) -> Choice:
    return replace(choice, blocks=choice.blocks and choice.blocks.wider())
