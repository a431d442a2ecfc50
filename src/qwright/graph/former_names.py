"""The names that a node had before it was fused, replaced or inlined, which `--keep` still finds.

Each is a key in the node's metadata, so that it lasts through copies and files.
"""

from collections.abc import Iterable, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qwright.graph.operators import DQ, MOVES_DATA, Q
from qwright.graph.walk import all_nodes

_NAME, _OPERATOR = "qwright.was:", "qwright.was_op:"
# Of the nodes fused into one, these give it their operator: a BatchNormalization does not.
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
# Rules copy these by the thousand, and none is a layer. Their names would only fill the file.
_NO_ARITHMETIC = (MOVES_DATA - {"Gather"}) | {Q, DQ, "Cast", "Concat", "Constant", "Shape"}


def former_names(node: ir.Node) -> list[str]:
    return _recorded(node, _NAME)


def former_operators(node: ir.Node) -> list[str]:
    return _recorded(node, _OPERATOR)


def computes(node: ir.Node) -> bool:
    return node.op_type not in _NO_ARITHMETIC


def is_parameter(value: ir.Value | None) -> bool:
    """Return whether a value is a stored weight or bias, as opposed to a scalar or a shape."""
    tensor = value.const_value if value is not None and value.is_initializer() else None
    return tensor is not None and tensor.size > 1 and tensor.dtype.is_floating_point()


def own_names(node: ir.Node) -> list[str]:
    """Return the node's name, its first output's and its parameters'."""
    values = (*node.outputs[:1], *(x for x in node.inputs if x and is_parameter(x)))
    return list(filter(None, (node.name, *(value.name for value in values))))


def remember(node: ir.Node, names: Iterable[str | None]) -> None:
    present = own_names(node)
    node.metadata_props.update((_NAME + name, "") for name in names if name and name not in present)


def inherit(heir: ir.Node, node: ir.Node, names: Iterable[str]) -> None:
    """Make `heir` answer to `names`, and to all that `node` has inherited."""
    remember(heir, [*names, *former_names(node)])
    operators = [*former_operators(node), *[node.op_type] * (node.op_type in _PRODUCTS)]
    heir.metadata_props.update((_OPERATOR + op, "") for op in operators if op != heir.op_type)


def note_renaming(value: ir.Value) -> None:
    """Record a value's name on the layers that it selects, before the value loses it."""
    for node in _layers_named_by(value):
        node.metadata_props[f"{_NAME}{value.name}"] = ""


def inline_functions(model: ir.Model) -> ir.Model:
    """Inline local functions in place. A call's name then selects all that came of it."""
    calls = [node for node in all_nodes(model) if node.op_identifier() in model.functions]
    for call in calls:  # the pass copies a call's metadata to the nodes that replace it
        names = (call.name, *(value.name for value in call.outputs[:1]))
        call.metadata_props.update((_NAME + name, "") for name in names if name)
    for function in model.functions.values():
        # The standard lets the two differ only where the operators mean the same in both.
        shared = function.opset_imports.keys() & model.opset_imports.keys()
        function.opset_imports.update({domain: model.opset_imports[domain] for domain in shared})
        for node in function.all_nodes():
            node.metadata_props.update((_NAME + name, "") for name in own_names(node))
    outer = set(all_nodes(model)).difference(*(f.all_nodes() for f in model.functions.values()))
    InlinePass(lambda function: not _takes_a_graph(function))(model)
    for node in all_nodes(model):
        if node not in outer:
            for name in own_names(node) if computes(node) else former_names(node):
                node.metadata_props.pop(_NAME + name, None)
    return model


def _takes_a_graph(function: ir.Function) -> bool:
    """The pass cannot inline such a function."""
    attributes = (each for node in function.all_nodes() for each in node.attributes.values())
    return any(each.is_ref() and each.type is ir.AttributeType.GRAPH for each in attributes)


def _layers_named_by(value: ir.Value) -> Iterator[ir.Node]:
    if is_parameter(value):
        yield from value.consumers()
    elif (node := value.producer()) is not None and value.index() == 0 and computes(node):
        yield node


def _recorded(node: ir.Node, prefix: str) -> list[str]:
    return [key.removeprefix(prefix) for key in node.metadata_props if key.startswith(prefix)]
