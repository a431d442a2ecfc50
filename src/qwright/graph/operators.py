"""What a node is, and the traits that several parts of qwright ask about."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from qwright.graph.walk import label, subgraphs
from qwright.report import InputError

MICROSOFT = "com.microsoft"
Q, DQ = "QuantizeLinear", "DequantizeLinear"
Functions: TypeAlias = Mapping[ir.OperatorIdentifier, ir.Function]

MULTI_HEAD_ATTENTION = f"{MICROSOFT}.MultiHeadAttention"
# The names of the subgraphs in which qwright's rules choose how one attention runs.
UNMASKED_BRANCH, MASKED_BRANCH = "qwright_unmasked_attention", "qwright_masked_attention"

RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
MOVES_DATA = RESHAPES | {
    "DepthToSpace",
    "Expand",
    "Gather",
    "Identity",
    "Slice",
    "SpaceToDepth",
    "Split",
    "Tile",
    "Transpose",
}
"""Each element of their outputs is a copy of an element of their first input."""


def operator(node: ir.Node | None) -> str:
    """`Relu`, or `com.microsoft.Gelu`: the name that rules match on.

    Contrib Q and DQ mean the same as the standard ones, and go by their names. A node whose
    attributes come from its function's caller has no name, because its meaning is not yet known.
    """
    if node is None:
        return ""
    for stated in node.attributes.data.values():
        if stated.ref_attr_name:
            return ""
    domain, name = node.domain, node.op_type
    return name if not domain or (domain == MICROSOFT and name in (Q, DQ)) else f"{domain}.{name}"


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the operator cannot do without."""
    value = operand(node, index)
    if value is None:
        raise InputError(
            f"The model is not valid: {node.op_type} node '{label(node)}' lacks its input {index}."
            " Export the model again."
        )
    return value


def producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that computes `value`, if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if operator(node) in operators else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    return default if found is None else found.value


def is_read(value: ir.Value) -> bool:
    """A graph output, or a read from a subgraph, counts as a consumer."""
    return value.is_graph_output() or reader_count(value) > 0


def reader_count(value: ir.Value) -> int:
    return len(value._uses)  # `uses()` copies them all, which is quadratic on a shared value


def nodes_run_by(node: ir.Node, functions: Functions) -> Iterator[ir.Node]:
    """The node, and those in its subgraphs and in the functions called, each function once."""
    pending, called = [node], set()
    while pending:
        node = pending.pop()
        yield node
        pending += (inner for graph in subgraphs(node) for inner in graph)
        if (name := node.op_identifier()) in functions and name not in called:
            called.add(name)
            pending += functions[name].graph


def is_understood(node: ir.Node, functions: Functions) -> bool:
    """Whether the node is known to do nothing but compute its outputs."""
    return all(
        n.domain == MICROSOFT
        or onnx.defs.has(n.op_type, n.domain)
        or n.op_identifier() in functions
        for n in nodes_run_by(node, functions)
    )
