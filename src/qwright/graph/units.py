"""`NodeUnit`: an operator with the DQ nodes before it and the Q node after it."""

from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.operators import DQ, Q, attribute, operator, producer, reader_count


@dataclass(frozen=True)
class NodeUnit:
    node: ir.Node
    inputs: tuple[ir.Node | None, ...]  # each input's DQ, if it has one
    clamps: tuple[ir.Node, ...]  # the Relu and Clip nodes between the operator and its Q
    output: ir.Node | None  # None if a branch, a graph output or another operator comes first

    @staticmethod
    def around(node: ir.Node) -> "NodeUnit":
        clamps: list[ir.Node] = []
        reader = _next(node)
        while reader is not None and operator(reader) in ("Relu", "Clip"):
            clamps.append(reader)
            reader = _next(reader)
        inputs = tuple(producer(value, DQ) for value in node.inputs)
        return NodeUnit(node, inputs, tuple(clamps), reader if operator(reader) == Q else None)


def _next(node: ir.Node) -> ir.Node | None:
    value = node.outputs[0]
    if value.is_graph_output() or reader_count(value) != 1:
        return None
    ((reader, index),) = value.uses()
    return reader if index == 0 and reader.graph is node.graph else None


def weight_channel_axis(node: ir.Node) -> int:
    """The axis of a convolution's weight or a matrix along which the output channels lie."""
    if node.op_type in ("Conv", "QLinearConv"):
        return 0
    return 0 if attribute(node, "transB") else 1
