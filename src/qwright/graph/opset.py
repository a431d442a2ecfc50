"""Move a model to another version of the standard operators."""

import onnx
import onnx_ir as ir
from onnx import inliner, version_converter

from qwright.graph.skeleton import Skeleton
from qwright.report import InputError, brief


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def convert_opset(model: ir.Model, version: int) -> ir.Model:
    skeleton = Skeleton.of(model)
    result = skeleton.copy_of_proto()
    try:
        if result.functions:  # the converter would leave their bodies at the old version
            result = inliner.inline_local_functions(result)
        converted = version_converter.convert_version(result, version)
    except (
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
    ) as error:
        raise InputError(
            f"Cannot convert the model from opset {opset_of(model)} to {version}: {brief(error)}."
            f" Export it with opset {version}."
        ) from error
    # The converter rebuilds the graph and forgets the rest, so take nothing else from it.
    for field in ("node", "initializer", "value_info"):
        result.graph.ClearField(field)
        getattr(result.graph, field).extend(getattr(converted.graph, field))
    for entry in result.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = version
    if result.ir_version <= 3:
        constants = {tensor.name for tensor in result.graph.initializer}
        inputs = [value for value in result.graph.input if value.name not in constants]
        result.graph.ClearField("input")
        result.graph.input.extend(inputs)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    result.ir_version = max(result.ir_version, needed, 4)
    return Skeleton(result, skeleton.weights).model()
