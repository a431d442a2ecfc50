"""The rules, one module for each family."""

import importlib
from collections.abc import Collection

from qwright.report import InputError, unknown_name
from qwright.rewrite.rule import REGISTRY, Rule
from qwright.targets import Target

# Rules are tried on a node in this order, and within a family in the order of definition.
FAMILIES = (
    "cleanup",
    "folding",
    "duplicates",
    "no_ops",
    "reshapes",
    "transposes",
    "slices",
    "casts",
    "narrowing",
    "normalizations",
    "activations",
    "affine",
    "attention",
    "read_tokens",
    "hidden_tokens",
    "padding",
    "plain_pads",
    "ranks",
    "qdq_pairs",
    "clamps",
    "quantized_constants",
    "propagation",
    "signedness",
    "whole_units",
    "quantized_fusions",
    "unit_weights",
    "unit_constants",
    "lossy_pairs",
    "boundaries",
    "lowering",
    "raising",
)
_OPPOSITES = {"lower-qdq", "raise-qoperators"}

for _family in FAMILIES:
    importlib.import_module(f"{__name__}.{_family}")


def all_rules() -> list[Rule]:
    def family(rule: Rule) -> int:
        name = rule.apply.__module__.rpartition(".")[2]
        return FAMILIES.index(name) if name in FAMILIES else len(FAMILIES)

    return sorted(REGISTRY.values(), key=family)


def select(
    allow: Collection[str] = (), skip: Collection[str] = (), target: Target | None = None
) -> list[Rule]:
    """The default rules, with those allowed or needed by the target, and without those skipped."""
    for name in (*allow, *skip):
        if name not in REGISTRY:
            raise unknown_name("rule", name, REGISTRY, "`qwright rules` lists them.")
        if name in allow and name in skip:
            raise InputError(f"The rule '{name}' is both allowed and skipped. Choose one.")
    if _OPPOSITES.issubset(allow):
        raise InputError(f"{' and '.join(sorted(_OPPOSITES))} undo each other. Allow only one.")
    allow = {*allow, *(base for name in allow for base in REGISTRY[name].builds_on)}

    def is_wanted(rule: Rule) -> bool:
        is_needed = bool(target and rule.is_needed_by and rule.is_needed_by(target))
        return rule.name in allow or is_needed or not rule.on_request

    return [rule for rule in all_rules() if rule.name not in skip and is_wanted(rule)]
