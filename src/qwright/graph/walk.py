"""Every graph, node and value of a model, through subgraphs and local functions."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():
        if attribute.value is None:  # a reference to an attribute of the enclosing function
            continue
        if attribute.type is ir.AttributeType.GRAPH:
            found.append(attribute.value)
        elif attribute.type is ir.AttributeType.GRAPHS:
            found.extend(attribute.value)
    return found


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each local function: the graphs that share no values."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def nodes_under(graph: ir.Graph) -> Iterator[ir.Node]:
    """In order, each node followed by those of its subgraphs."""
    for node in graph:
        yield node
        for subgraph in subgraphs(node):
            yield from nodes_under(subgraph)


def graphs_under(graph: ir.Graph) -> list[ir.Graph]:
    return [graph, *(subgraph for node in nodes_under(graph) for subgraph in subgraphs(node))]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for root in roots(model):
        yield from nodes_under(root)


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    return [graph for root in roots(model) for graph in graphs_under(root)]


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that this graph itself defines."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    for node in graph:
        yield from (value for value in node.outputs if value.name)


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and all that its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for subgraph in subgraphs(node):
        for inner in subgraph:
            yield from reads(inner)


def captured(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and what its subgraphs read from outside themselves."""
    yield from (value for value in node.inputs if value is not None)
    for subgraph in subgraphs(node):
        yield from (v for inner in subgraph for v in captured(inner) if v.graph is not subgraph)


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def label(node: ir.Node) -> str:
    """What a report calls a node. Many exporters name only the outputs."""
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def first_output(node: ir.Node) -> str:
    """Return the name of the first output that has one, which tells a node from all others."""
    return next((value.name for value in node.outputs if value.name), "")


def known_names(node: ir.Node) -> Iterator[str]:
    """Users know a node by its name, its output's or its weights'."""
    weights = (value for value in node.inputs if value and value.is_initializer())
    return filter(None, (node.name, *(value.name for value in (*node.outputs[:1], *weights))))


def proto_graphs(model: onnx.ModelProto) -> Iterator[tuple[onnx.GraphProto, int]]:
    """Each graph with the depth at which it is nested. The caller may edit it before the next."""
    pending = [(model.graph, 0)]
    pending += [(g, 1) for f in model.functions for n in f.node for g in proto_subgraphs(n)]
    while pending:
        graph, depth = pending.pop()
        yield graph, depth
        pending += [(g, depth + 1) for node in graph.node for g in proto_subgraphs(node)]


def proto_bodies(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """All that holds nodes. The caller may edit each before the next."""
    yield from model.functions
    yield from (graph for graph, _ in proto_graphs(model))


def proto_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [graph for graph, _ in proto_graphs(model)]
    for graph in graphs:
        yield from graph.initializer
    for nodes in [g.node for g in graphs] + [f.node for f in model.functions]:
        for node in nodes:
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.TENSOR and not attribute.ref_attr_name:
                    yield attribute.t
                elif attribute.type == onnx.AttributeProto.TENSORS:
                    yield from attribute.tensors


def inline_only_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The parts of sparse tensors and functions' defaults, which `proto_tensors` leaves out."""
    graphs = [graph for graph, _ in proto_graphs(model)]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    defaults = [attribute for function in model.functions for attribute in function.attribute_proto]
    attributes = [a for body in proto_bodies(model) for node in body.node for a in node.attribute]
    for attribute in (*defaults, *attributes):
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        sparse += attribute.sparse_tensors
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))
    yield from (tensor for default in defaults for tensor in (default.t, *default.tensors))


def proto_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs
