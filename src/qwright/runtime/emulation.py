"""True float16 on a CPU. ONNX Runtime computes it in float32 and skips the roundings between nodes,
which hides overflow. A float32 twin that rounds every tensor shows it, and runs bfloat16 too.
"""

import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.names import Names
from qwright.graph.operators import MOVES_DATA, operator
from qwright.graph.retyping import cast_after, retype_attributes, with_element
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import graphs_under, nodes_under, subgraphs, values_of
from qwright.shapes import Shapes
from qwright.shapes.facts import Kind

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
TRUE_HALVES_NOTE = "The error was measured with every 16-bit tensor rounded, as a GPU has it."
_FLOAT = ir.DataType.FLOAT
_DRIFT = 0.02  # by which other edits move the share of 16-bit tensors in a mixed model


def narrows(original: Skeleton, result: Skeleton) -> bool:
    """Whether the result computes in a 16-bit float what the original computes in float32."""
    if result.stated_types().isdisjoint(HALVES):
        return False
    if uses_bfloat16(result) and not uses_bfloat16(original):  # which a node may only read
        return True
    before = _share_of_halves(original)
    return _share_of_halves(result) > (before + _DRIFT if before else 0)


def uses_float16(skeleton: Skeleton) -> bool:
    return ir.DataType.FLOAT16 in skeleton.stated_types()


def uses_bfloat16(skeleton: Skeleton) -> bool:
    return ir.DataType.BFLOAT16 in skeleton.stated_types()


def _share_of_halves(skeleton: Skeleton) -> float:
    model = skeleton.inlined_model()
    types = [
        dtype
        for value, dtype in element_types(model).items()
        if dtype.is_floating_point() and operator(value.producer()) not in ("", "Cast", "Constant")
    ]
    return sum(dtype in HALVES for dtype in types) / max(1, len(types))


def element_types(model: ir.Model, shapes: Shapes | None = None) -> dict[ir.Value, ir.DataType]:
    """Of tensors, and of what sequences and optionals hold, as far as they are known."""
    shapes, found = shapes or Shapes(model), {}
    for value in (value for graph in graphs_under(model.graph) for value in values_of(graph)):
        fact = shapes[value]
        while fact.element is not None:
            fact = fact.element
        if dtype := fact.dtype or value.dtype:
            found[value] = dtype
    return found


def rounding_twin(skeleton: Skeleton) -> Skeleton:
    """Its inputs and outputs keep their types."""
    model = skeleton.inlined_model()
    shapes, names, main = Shapes(model), Names(model), model.graph
    halves = {v: dtype for v, dtype in element_types(model, shapes).items() if dtype in HALVES}
    tensors = {value for value in halves if shapes[value].kind is Kind.TENSOR}
    packers = _packers(main, halves.keys() - tensors)
    outer = {main, *(body for node in packers for body in subgraphs(node))}  # whose types stay
    for value, dtype in halves.items():
        if packers and value not in tensors:
            continue
        node, graph, uses = value.producer(), value.graph, value.uses()
        assert graph is not None
        narrow = value
        is_given = node in packers or (node is None and (graph in outer or value.is_initializer()))
        if not is_given and constant_tensor(value) is None:
            value.type = with_element(value.type, _FLOAT)
            if node is not None:
                retype_attributes(node, dtype, _FLOAT)
            only_moves = node is None or operator(node) in MOVES_DATA
            is_needed = value.is_graph_output() or not packers.isdisjoint(value.consumers())
            if value not in tensors or (only_moves and not is_needed):
                continue
            narrow = cast_after(value, dtype, names.fresh("rounded"))
        if value not in tensors:
            continue
        wide = cast_after(narrow, _FLOAT, names.fresh("widened"))
        for reader, index in uses:
            reader.replace_input_with(index, narrow if reader in packers else wide)
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = narrow if graph in outer else wide
        if graph is main and narrow is not value and narrow.is_graph_output():
            narrow.name, value.name = value.name, names.fresh("exact")
    # A merged decoder gives its empty cache and its full one the same symbol. The runtime trusts
    # that, and would have two of the new Casts share a buffer.
    for value in (value for node in nodes_under(main) for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    return Skeleton.of(model)


def _packers(main: ir.Graph, containers: set[ir.Value]) -> set[ir.Node]:
    """The nodes that fill and empty sequences and optionals, if these must stay in 16 bits.

    No Cast can widen one that is an input or an output. They only move data, so nothing is hidden.
    """
    if containers.isdisjoint((*main.inputs, *main.outputs)):
        return set()
    near = (node for value in containers for node in (value.producer(), *value.consumers()))
    return {node for node in near if node and operator(node) not in ("If", "Loop")}
