"""Nodes and initializers that contribute nothing."""

import onnx_ir as ir

from qwright.graph.constants import is_overridable
from qwright.graph.operators import is_read, is_understood, required
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.patterns import guards_packing
from qwright.rewrite.rule import ANY_NODE, INITIALIZER, Declined, Outcome, rule


@rule(ANY_NODE, Fidelity.EXACT)
def remove_dead_node(node: ir.Node, edit: Editor) -> Outcome:
    """Remove a node whose outputs nothing reads."""
    if any(map(is_read, node.outputs)):
        return None
    if not is_understood(node, edit.model.functions):
        return Declined("a custom operator may do more than compute its outputs")
    edit.erase(node)
    return None


@rule(INITIALIZER, Fidelity.EXACT)
def remove_unused_initializer(value: ir.Value, edit: Editor) -> None:
    """Remove an initializer that nothing reads and no caller can override."""
    edit.release(value)


@rule(INITIALIZER, Fidelity.EXACT, on_request=True)
def freeze_default_input(value: ir.Value, edit: Editor) -> None:
    """Turn an input that has a default value into a constant, which other rules can use."""
    if is_overridable(value) and value.graph is edit.model.graph:
        edit.freeze(value)


@rule("Identity", Fidelity.EXACT)
def remove_identity(identity: ir.Node, edit: Editor) -> None:
    """Remove an Identity, unless it is what gives an output its name."""
    source, copy = required(identity), identity.outputs[0]
    assert identity.graph is not None
    if guards_packing(identity):
        return
    if not copy.is_graph_output() or edit.can_be_output(source, identity.graph):
        edit.replace(copy, source)
