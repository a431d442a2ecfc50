"""Carry through onnx-ir what it cannot hold: map types, sparse tensors and training information.

`hide` disguises each as something that onnx-ir does hold and that no rule touches, and `reveal`
puts it back.
"""

import logging
from collections.abc import Iterator, Sequence

import onnx

from qwright.graph.walk import proto_bodies

DOMAIN = "qwright.opaque"
_SPARSE = (onnx.AttributeProto.SPARSE_TENSOR, onnx.AttributeProto.SPARSE_TENSORS)

# onnx-ir does carry bytes in a text attribute, as a compiled NPU model has them, but complains.
logging.getLogger("onnx_ir.serde").addFilter(lambda record: "UTF-8" not in str(record.msg))


def hide(model: onnx.ModelProto) -> None:
    for graph in proto_bodies(model):
        for declared in _types(graph):
            if declared.HasField("map_type"):
                name = declared.SerializeToString().hex()
                declared.opaque_type.CopyFrom(onnx.TypeProto.Opaque(domain=DOMAIN, name=name))
        for node in graph.node:
            if any(attribute.type in _SPARSE for attribute in node.attribute):
                node.CopyFrom(_disguise("Node", node, node.input, node.output))
        if isinstance(graph, onnx.GraphProto):
            for sparse in graph.sparse_initializer:
                disguise = _disguise("SparseInitializer", sparse, [], [sparse.values.name])
                graph.node.insert(0, disguise)
            graph.ClearField("sparse_initializer")
    if model.training_info:
        training = onnx.ModelProto(training_info=model.training_info).SerializeToString()
        model.metadata_props.add(key=DOMAIN, value=training.hex())


def reveal(model: onnx.ModelProto) -> None:
    for graph in proto_bodies(model):
        for declared in _types(graph):
            if declared.opaque_type.domain == DOMAIN:
                declared.ParseFromString(bytes.fromhex(declared.opaque_type.name))
        for index in reversed([i for i, node in enumerate(graph.node) if node.domain == DOMAIN]):
            disguise = graph.node[index]
            content = bytes.fromhex(disguise.attribute[0].s.decode())
            if disguise.op_type == "Node":
                node = onnx.NodeProto.FromString(content)
                node.input[:], node.output[:] = disguise.input, disguise.output
                disguise.CopyFrom(node)
            elif isinstance(graph, onnx.GraphProto):
                sparse = graph.sparse_initializer.add()
                sparse.ParseFromString(content)
                sparse.values.name = disguise.output[0]
                del graph.node[index]
    for index, entry in enumerate(model.metadata_props):
        if entry.key == DOMAIN:
            model.MergeFromString(bytes.fromhex(entry.value))
            del model.metadata_props[index]
            break


def _types(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TypeProto]:
    """Each declared type, inside any sequences and optionals."""
    interface = (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ()
    for info in (*interface, *graph.value_info):
        declared = info.type
        while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
            declared = getattr(declared, kind).elem_type
        yield declared


def _disguise(
    kind: str, content: onnx.NodeProto | onnx.SparseTensorProto, *names: Sequence[str]
) -> onnx.NodeProto:
    inputs, outputs = names
    text = content.SerializeToString().hex()
    return onnx.helper.make_node(kind, inputs, outputs, domain=DOMAIN, content=text)
