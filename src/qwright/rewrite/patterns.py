"""Small questions that rules ask of a graph."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import (
    attribute,
    is_understood,
    operand,
    producer,
    reader_count,
    required,
)
from qwright.graph.randomness import is_random
from qwright.graph.walk import subgraphs
from qwright.graph.weights import BIG
from qwright.rewrite.editor import Editor


def is_pure(node: ir.Node) -> bool:
    """Whether its inputs and plain attributes alone decide its outputs."""
    return not subgraphs(node) and is_understood(node, {}) and not is_random(node, {})


def is_private(value: ir.Value) -> bool:
    """Whether one node reads it once, so that a rule which absorbs that node removes it too."""
    return reader_count(value) == 1 and not value.is_graph_output()


def private_producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    node = producer(value, *operators)
    return node if value is not None and node is not None and is_private(value) else None


def feeder(node: ir.Node, *operators: str, index: int = 0) -> ir.Node | None:
    """The producer of an input that only `node` reads, if it is in the same graph.

    Merging across a graph's edge would move work into a loop.
    """
    found = private_producer(operand(node, index), *operators)
    return found if found is not None and found.graph is node.graph else None


def is_shared_weight(value: ir.Value) -> bool:
    """Whether a changed copy of this constant would add to the file's size."""
    tensor = constant_tensor(value)
    return tensor is not None and tensor.nbytes >= BIG and not is_private(value)


def guards_packing(identity: ir.Node) -> bool:
    """Whether it stands before the weight of a MatMulNBits whose scales are computed.

    With its optimizer off, ONNX Runtime packs a constant weight without such scales, and the
    product is then all zeros. With it on, the Identity and the scales' Cast both go.
    """
    return any(
        slot == 1 and node.op_type == "MatMulNBits" and constant_tensor(operand(node, 2)) is None
        for node, slot in identity.outputs[0].uses()
    )


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    yield required(node, 0), required(node, 1)
    yield required(node, 1), required(node, 0)


def scalar(value: ir.Value | None) -> float | None:
    tensor = constant_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(tensor.numpy().item().real)


def integers(node: ir.Node, index: int, name: str = "", default: Any = None) -> list[int] | None:
    """A constant input, which older opsets may give as the attribute `name`."""
    stated = attribute(node, name)
    if stated is None and operand(node, index) is None:
        stated = default
    if stated is not None:
        return list(stated)
    array = constant(operand(node, index))
    return None if array is None else list(array.ravel().tolist())


def integer_constant(edit: Editor, reader: ir.Node, items: Sequence[int], stem: str) -> ir.Value:
    return edit.constant(reader, np.array(items, np.int64), stem)


def op_with_list(
    edit: Editor,
    before: ir.Node,
    op_type: str,
    source: ir.Value,
    name: str,
    items: Sequence[int],
    **options: Any,
) -> ir.Node:
    """Squeeze, Unsqueeze or Split, whose list moved from an attribute to an input in opset 13."""
    if edit.opset < 13:
        options[name] = list(items)
        return edit.add(before, op_type, [source], **options)
    return edit.add(
        before, op_type, [source, integer_constant(edit, before, items, name)], **options
    )


def permutation(transpose: ir.Node, edit: Editor) -> list[int] | None:
    if (order := attribute(transpose, "perm")) is not None:
        return list(order) if sorted(order) == list(range(len(order))) else None
    rank = edit.shapes[required(transpose)].rank
    return None if rank is None else list(reversed(range(rank)))


def exceeds_rank(value: ir.Value, edit: Editor) -> bool:
    """Whether it has more axes than the target takes."""
    limit = edit.target.max_rank
    return limit is not None and (edit.shapes[value].rank or 0) > limit


def is_never_negative(value: ir.Value) -> bool:
    if producer(value, "Relu", "Abs", "Sigmoid", "HardSigmoid", "Softmax", "Exp"):
        return True
    if (clip := producer(value, "Clip")) is None:
        return False
    low = attribute(clip, "min", scalar(operand(clip, 1)))
    high = attribute(clip, "max", 0.0 if operand(clip, 2) is None else scalar(operand(clip, 2)))
    return low is not None and high is not None and min(low, high) >= 0
