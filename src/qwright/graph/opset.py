"""Move a model to another version of the standard operators."""

import re

import onnx
import onnx_ir as ir
from onnx import inliner, version_converter

from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_nodes, label, proto_bodies
from qwright.report import InputError, brief, listed

OLDEST = 7
BATCHED_GEMM = 29  # the opset from which a Gemm's first input may have any rank
_ASIDE = "qwright.unconverted"


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def set_aside(node: ir.Node | None) -> None:
    """Mark a node as right for the new opset already, so that `convert_opset` leaves it alone."""
    assert node is not None
    node.domain = _ASIDE


def convert_opset(model: ir.Model, version: int) -> ir.Model:
    if version == opset_of(model):
        return model
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST <= version <= newest:
        raise InputError(f"There is no opset {version} to convert to. Choose {OLDEST} to {newest}.")
    if not opset_of(model):  # it has no standard operator yet, and the converter needs an import
        model.opset_imports[""] = version
    skeleton = Skeleton.of(model)
    result = skeleton.copy_of_proto()
    try:
        if result.functions:  # the converter would leave their bodies at the old version
            result = inliner.inline_local_functions(result)
        converted = _convert(result, version)
    except (
        version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        RuntimeError,
    ) as error:
        raise InputError(
            f"Cannot convert the model from opset {opset_of(model)} to {version}:"
            f" {_obstacle(model, version, error)}. Export it with opset {version}."
        ) from error
    # The converter rebuilds the graph and forgets the rest, so take nothing else from it.
    result.graph.ClearField("node")
    result.graph.node.extend(converted.graph.node)
    for field in ("initializer", "value_info"):
        entries = getattr(result.graph, field)
        known = {entry.name for entry in entries}
        entries.extend(e for e in getattr(converted.graph, field) if e.name not in known)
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


def _convert(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """Hide from the converter the operators that ONNX Runtime adds to the standard domain."""
    for node in (node for body in proto_bodies(model) for node in body.node):
        if not node.domain and not onnx.defs.has(node.op_type):
            node.domain = _ASIDE
    model.opset_import.add(domain=_ASIDE, version=1)
    converted = version_converter.convert_version(model, version)
    model.opset_import.pop()
    for node in (node for body in proto_bodies(converted) for node in body.node):
        if node.domain == _ASIDE:
            node.ClearField("domain")
    return converted


def _obstacle(model: ir.Model, version: int, error: Exception) -> str:
    """The converter's messages name C++ source lines, and not always the operator."""
    standard = [node for node in all_nodes(model) if not node.domain]
    for node in standard:
        if onnx.defs.has(node.op_type) and not onnx.defs.has(node.op_type, version):
            return f"it has no {node.op_type}, which node '{label(node)}' is"
    cause = brief(error).rpartition("failed: ")[2]
    between = range(min(version, opset_of(model)) + 1, max(version, opset_of(model)) + 1)
    names = {node.op_type for node in standard}
    changed = {
        s.name for s in onnx.defs.get_all_schemas_with_history() if s.since_version in between
    }
    suspects = sorted(names & changed)
    if not suspects or any(re.search(rf"\b{name}\b", cause) for name in suspects):
        return cause
    return f"one of {listed(suspects)} does not convert ({cause})"
