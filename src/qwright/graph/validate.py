"""Refuse a graph that has no meaning, and sort one that is merely out of order."""

import functools
import graphlib
import math
from collections.abc import Iterable, Iterator, MutableSequence

import onnx
import onnx_ir as ir
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from qwright.graph.walk import proto_bodies, proto_graphs, proto_subgraphs
from qwright.report import InputError, listed

MAX_NESTING = 24  # subgraphs within subgraphs, or calls within calls; protobuf ends at about 32
MAX_EXPANDED_NODES = 200_000  # that the calls of functions stand for
_REEXPORT = "Export the model again, or mend the tool that last edited it."


def too_deep() -> InputError:
    return InputError(
        f"The model nests subgraphs or function calls more than {MAX_NESTING} deep, which is"
        " qwright's limit. Flatten it when you export it."
    )


def invalid(fault: str) -> InputError:
    return InputError(f"The model is not valid: {fault}. {_REEXPORT}")


def validate(model: onnx.ModelProto) -> None:
    """Afterwards every name is defined once in its graph, and before it is read."""
    if not model.HasField("graph") or not model.graph.output:
        raise invalid("it has no outputs")
    if not model.opset_import:
        raise invalid("it names no opset, so it may be cut off")
    if any(depth > MAX_NESTING for _, depth in proto_graphs(model)):
        raise too_deep()
    _check_fields(model)
    _check_calls(model)
    undefined = _sort_graph(model.graph)
    for function in model.functions:
        undefined += _sort(function.node, function.input, function.output)
    if undefined:
        names = listed(f"'{name}'" for name in undefined)
        raise invalid(f"it reads the undefined tensor {names}, which no node or input gives")


def stored_size(tensor: onnx.TensorProto) -> int:
    """The bytes that a tensor's type and shape call for."""
    try:
        bits = ir.DataType(tensor.data_type).bitwidth
    except (TypeError, ValueError) as error:
        raise invalid(f"tensor '{tensor.name}' has the unknown type {tensor.data_type}") from error
    if min(tensor.dims, default=0) < 0:
        raise invalid(f"tensor '{tensor.name}' has the shape {list(tensor.dims)}")
    return -(-bits * math.prod(tensor.dims) // 8)


def check_length(tensor: onnx.TensorProto, length: int) -> None:
    if length != (wanted := stored_size(tensor)):
        raise invalid(
            f"tensor '{tensor.name}' has {length:,} bytes, but its shape needs {wanted:,}"
        )


def check_inline_data(tensor: onnx.TensorProto) -> None:
    if tensor.HasField("raw_data"):
        check_length(tensor, len(tensor.raw_data))
        return
    if tensor.data_type == onnx.TensorProto.STRING:
        filled = len(tensor.string_data) == math.prod(tensor.dims)
    else:
        stored_size(tensor)
        try:
            filled = onnx.numpy_helper.to_array(tensor).shape == tuple(tensor.dims)
        except ValueError:
            filled = False
    if not filled:
        raise invalid(f"the values of tensor '{tensor.name}' do not fill its shape")


def _check_fields(model: onnx.ModelProto) -> None:
    """Protobuf reads these faults without a word, but they cannot be written back."""
    try:
        _strict_model().FromString(model.SerializeToString())
    except DecodeError as error:
        raise invalid("a name or a note in it is not UTF-8 text") from error
    for body in proto_bodies(model):
        for node in body.node:
            for attribute in node.attribute:
                if not attribute.type:
                    raise invalid(f"attribute {attribute.name!r} has no type")


@functools.cache
def _strict_model() -> type[Message]:
    """ModelProto under proto3's rules, by which the parser itself checks that text is UTF-8."""
    schema = descriptor_pb2.FileDescriptorProto.FromString(
        onnx.ModelProto.DESCRIPTOR.file.serialized_pb
    )
    schema.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("onnx.ModelProto"))


def _sort_graph(graph: onnx.GraphProto) -> list[str]:
    given = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    given += [sparse.values.name for sparse in graph.sparse_initializer]
    return _sort(graph.node, given, [value.name for value in graph.output])


def _sort(
    nodes: MutableSequence[onnx.NodeProto], given: Iterable[str], results: Iterable[str]
) -> list[str]:
    """Put the nodes in order, and return the names that they need from an outer scope."""
    producer = dict.fromkeys(given, -1)
    needs = []
    for index, node in enumerate(nodes):
        needs.append([*node.input, *(n for g in proto_subgraphs(node) for n in _sort_graph(g))])
        for name in filter(None, node.output):
            if name in producer:
                raise invalid(f"tensor '{name}' is defined twice")
            producer[name] = index
    if any(producer.get(n, -1) >= index for index, names in enumerate(needs) for n in names):
        before = {
            index: [producer[name] for name in names if producer.get(name, -1) >= 0]
            for index, names in enumerate(needs)
        }
        try:
            ordered = [nodes[index] for index in graphlib.TopologicalSorter(before).static_order()]
        except graphlib.CycleError as error:
            cycle = listed(f"'{nodes[index].output[0]}'" for index in error.args[1][1:])
            raise invalid(f"it has a cycle through {cycle}") from error
        del nodes[:]
        nodes.extend(ordered)
    read = dict.fromkeys(name for names in (*needs, results) for name in names)
    return [name for name in read if name and name not in producer]


def _check_calls(model: onnx.ModelProto) -> None:
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    def calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, str, str]]:
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in bodies:
                yield key
            for graph in proto_subgraphs(node):
                yield from calls(graph.node)

    callees = {key: set(calls(body)) for key, body in bodies.items()}
    depth: dict[tuple[str, str, str], int] = {}
    size: dict[tuple[str, str, str], int] = {}  # in nodes, with every call expanded
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            depth[key] = 1 + max((depth[callee] for callee in callees[key]), default=0)
            size[key] = _count(bodies[key]) + sum(size[callee] for callee in calls(bodies[key]))
    except graphlib.CycleError as error:
        raise invalid(f"its function '{error.args[1][0][1]}' calls itself") from error
    if max(depth.values(), default=0) > MAX_NESTING:
        raise too_deep()
    # A function that nothing calls is still inferred and rewritten.
    expanded = max([sum(size[key] for key in calls(model.graph.node)), *size.values()])
    if expanded > MAX_EXPANDED_NODES:
        raise InputError(
            f"The model's functions expand to {expanded:,} nodes, past qwright's limit of"
            f" {MAX_EXPANDED_NODES:,}. Export repeated work as a Loop."
        )


def _count(nodes: Iterable[onnx.NodeProto]) -> int:
    return sum(1 + sum(_count(graph.node) for graph in proto_subgraphs(node)) for node in nodes)
