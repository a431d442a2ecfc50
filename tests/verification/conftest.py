import pytest

from qwright.report import Fidelity
from qwright.rewrite.rule import REGISTRY, Rule


@pytest.fixture
def inject(monkeypatch):
    """Register the rule `injected`, which replaces each `root` by `build(node, edit)`."""

    def register(root, fidelity, build, when=lambda node: True):
        def apply(node, edit):
            if when(node):
                edit.replace(node.outputs[0], build(node, edit))

        rule = Rule("injected", (root,), Fidelity(fidelity), "", apply, False)
        monkeypatch.setitem(REGISTRY, "injected", rule)

    return register
