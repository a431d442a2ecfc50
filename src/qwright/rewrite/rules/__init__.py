"""The rules, one module for each family."""

from collections.abc import Collection

from qwright.report import InputError, unknown_name
from qwright.rewrite.rule import REGISTRY, Rule

# isort: off
# Rules are tried on a node in the order in which they are defined.
from qwright.rewrite.rules import cleanup, qdq_pairs, clamps, quantized_constants, signedness  # noqa: F401

# isort: on


def all_rules() -> list[Rule]:
    return list(REGISTRY.values())


def select(allow: Collection[str] = (), skip: Collection[str] = ()) -> list[Rule]:
    """The default rules, with those allowed and without those skipped."""
    for name in (*allow, *skip):
        if name not in REGISTRY:
            raise unknown_name("rule", name, REGISTRY, "`qwright rules` lists them.")
        if name in allow and name in skip:
            raise InputError(f"The rule '{name}' is both allowed and skipped. Choose one.")
    return [
        rule
        for name, rule in REGISTRY.items()
        if name not in skip and (name in allow or not rule.on_request)
    ]
