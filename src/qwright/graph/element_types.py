"""The element types at each node of a proto, found in microseconds a node and without any shape."""

import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping

import onnx
from onnx import TensorProto

from qwright.graph.walk import proto_subgraphs

UNKNOWN = TensorProto.UNDEFINED

Types = tuple[int | None, ...]
"""One for each input or output: None if it is omitted, `UNKNOWN` also for most sequences."""

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_CONSTANTS = {
    "value_int": TensorProto.INT64,
    "value_ints": TensorProto.INT64,
    "value_float": TensorProto.FLOAT,
    "value_floats": TensorProto.FLOAT,
}
# Where no schema of onnx's decides, an output has the type of the first input, or of this one.
_TYPED_BY = {
    "DequantizeLinear": 1,
    "QuantizeLinear": 2,
    "GatherBlockQuantized": 2,
    "EmbedLayerNormalization": 2,
    "QAttention": 2,
    "QGemm": 8,
    "ConstantOfShape": 1,
    "SequenceEmpty": 0,  # a sequence that is built up from this has its tensors' type
    "ConcatFromSequence": 0,
}
_DEFAULTS = {"QuantizeLinear": TensorProto.UINT8}


@functools.cache
def type_name(dtype: int) -> str:
    """Return onnx's name for the type, such as "float" or "uint4"."""
    known = dtype in TensorProto.DataType.values()
    return TensorProto.DataType.Name(dtype).lower() if known else "undefined"


def typed_nodes(model: onnx.ModelProto) -> Iterator[tuple[onnx.NodeProto, Types, Types]]:
    """Yield each node of the main graph and its subgraphs, with its input and output types."""
    opset = next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)
    return _typed(model.graph, {}, opset)


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


def _typed(
    graph: onnx.GraphProto, types: MutableMapping[str, int], opset: int, *, is_body: bool = False
) -> Iterator[tuple[onnx.NodeProto, Types, Types]]:
    for value in graph.input:
        declared = value.type.sequence_type.elem_type if is_body else value.type
        types[value.name] = value.type.tensor_type.elem_type or declared.tensor_type.elem_type
    types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
    for node in graph.node:
        inputs = tuple(types.get(name, UNKNOWN) if name else None for name in node.input)
        results = None
        for body in proto_subgraphs(node):
            inner = ChainMap({}, types)
            yield from _typed(body, inner, opset, is_body=True)
            # A Loop's body gives its condition first.
            results = [inner.get(value.name, UNKNOWN) for value in body.output][-len(node.output) :]
        results = results or _output_types(node, inputs, opset)
        types.update(zip(node.output, results, strict=False))
        yield node, inputs, tuple(types.get(n, UNKNOWN) if n else None for n in node.output)


def _output_types(node: onnx.NodeProto, inputs: Types, opset: int) -> list[int]:
    stated: Mapping[int, int] = {}
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i:
            stated = {0: attribute.i}
        elif attribute.name == "value" or attribute.name in _CONSTANTS:
            stated = {0: _CONSTANTS.get(attribute.name, attribute.t.data_type)}
    schema_opset = 0 if node.domain else opset
    return [
        stated.get(index) or _output_type(node.op_type, schema_opset, index, inputs)
        for index in range(len(node.output))
    ]


@functools.lru_cache(4096)
def _output_type(op_type: str, opset: int, index: int, inputs: Types) -> int:
    if (op_type, index) == ("EmbedLayerNormalization", 1):
        return TensorProto.INT32
    if op_type in _TYPED_BY:
        source = dict(enumerate(inputs)).get(_TYPED_BY[op_type])
        return _DEFAULTS.get(op_type, TensorProto.FLOAT) if source is None else source
    if (schema := schema_of(op_type, opset)) is None:
        return (inputs and inputs[0]) or UNKNOWN
    output = schema.outputs[min(index, len(schema.outputs) - 1)]
    for formal, given in zip(schema.inputs, inputs, strict=False):
        if formal.type_str == output.type_str and given is not None:
            return given
    only, *others = output.types
    if others or not only.startswith("tensor("):
        return UNKNOWN
    return TensorProto.DataType.Value(only[len("tensor(") : -1].upper())
