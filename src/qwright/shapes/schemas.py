"""What onnx itself knows about a standard operator: its outputs' types, and its own inference."""

import functools
from typing import Any

import onnx
import onnx_ir as ir
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from qwright.report import brief
from qwright.shapes.call import Call, Contradiction, Unknown
from qwright.shapes.declared import fact_of, type_proto
from qwright.shapes.dim import Size
from qwright.shapes.facts import Fact
from qwright.shapes.registry import TypeSource


@functools.cache
def schema_of(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def output_types(name: str, opset: int) -> list[TypeSource]:
    """Each output has the type of an input with the same constraint, or the only type allowed."""
    schema = schema_of("", name, opset) or schema_of("", name, onnx.defs.onnx_opset_version())
    if schema is None:
        return [0]
    inputs = [formal.type_str for formal in schema.inputs]
    sources: list[TypeSource] = []
    for formal in schema.outputs:
        if len(formal.types) == 1:
            sources.append(ir.DataType[next(iter(formal.types))[len("tensor(") : -1].upper()])
        elif formal.type_str in inputs:
            sources.append(inputs.index(formal.type_str))
        else:
            sources.append(lambda _: None)
    return sources


def infer_with_onnx(call: Call) -> list[Fact]:
    """onnx passes a dim's name along, so each `Dim` travels through it under a number."""
    schema = schema_of(call.node.domain, call.node.op_type, call.opset)
    if schema is None or not schema.has_type_and_shape_inference_function:
        raise Unknown("qwright does not know this operator")
    dims: dict[Size, str] = {}
    names = [f"i{index}" if fact else "" for index, fact in enumerate(call.inputs)]
    given = {name: fact for name, fact in zip(names, call.inputs, strict=True) if fact}
    types = {
        n: type_proto(f, lambda dim: dims.setdefault(dim, f"d{len(dims)}"))
        for n, f in given.items()
    }
    if not all(declared.ByteSize() for declared in types.values()):
        raise Unknown
    arrays = {name: fact.static_values() for name, fact in given.items()}
    data = {n: onnx.numpy_helper.from_array(a) for n, a in arrays.items() if a is not None}
    outputs = [f"o{index}" if value.name else "" for index, value in enumerate(call.node.outputs)]
    node = onnx.NodeProto(op_type=schema.name, domain=schema.domain, input=names, output=outputs)
    node.attribute.extend(_renamed(name, attribute) for name, attribute in call.attributes.items())
    opsets = [onnx.helper.make_opsetid(*entry) for entry in call.scope.opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
    except (InferenceError, ValidationError) as error:
        if "ShapeInferenceError" in str(error) and all(f.shape is not None for f in given.values()):
            raise Contradiction(brief(error).removeprefix("[ShapeInferenceError] ")) from None
        raise Unknown(brief(error)) from None
    by_name = {name: dim for dim, name in dims.items()}
    results = [found.get(name, onnx.TypeProto()) for name in outputs]
    return [
        fact_of(
            ir.serde.deserialize_type_proto_for_type(result),
            ir.serde.deserialize_type_proto_for_shape(result),
            by_name.get,
        )
        if "map_type" not in str(result.sequence_type) and not result.HasField("map_type")
        else Fact()
        for result in results
    ]


def _renamed(name: str, attribute: ir.Attr) -> Any:
    """An attribute that a function's caller gave has the caller's name for it."""
    proto = ir.serde.serialize_attribute(attribute)
    proto.name = name
    return proto
