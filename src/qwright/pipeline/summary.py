"""What a report says of one model."""

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx

from qwright.graph.element_types import Types, schema_of, type_name, typed_nodes
from qwright.graph.load import Source
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import proto_graphs
from qwright.report import ModelSummary
from qwright.targets import releases


def summarize(skeleton: Skeleton, path: str | None, size: int) -> ModelSummary:
    """Nodes in subgraphs and functions count. Constant nodes are data, and do not."""
    proto = skeleton.proto
    bodies = [graph.node for graph, _ in proto_graphs(proto)] + [f.node for f in proto.functions]
    counts = Counter(_operator(node) for body in bodies for node in body)
    del counts["Constant"]
    operators = dict(counts.most_common())
    return ModelSummary(path, size, counts.total(), operators, min_onnxruntime=_oldest(proto))


def summary_of(source: Source) -> ModelSummary:
    """Of a model that has a file."""
    assert source.file is not None
    size = sum(path.stat().st_size for path in (source.file, *source.sidecars))
    return summarize(source.skeleton, source.name, size)


def total_of(models: Sequence[ModelSummary]) -> ModelSummary:
    operators = sum((Counter(model.operators) for model in models), Counter[str]())
    known = [model.min_onnxruntime for model in models if model.min_onnxruntime]
    newest = max(known, key=lambda x: int(x.split(".")[1])) if len(known) == len(models) else None
    size, counts = sum(model.bytes for model in models), dict(operators.most_common())
    return ModelSummary(None, size, operators.total(), counts, min_onnxruntime=newest)


def _operator(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")


def _oldest(model: onnx.ModelProto) -> str | None:
    """Return the oldest ONNX Runtime that runs the model, unless the table lacks a part of it."""
    newest = releases.OLDEST
    for release in _releases_needed(model):
        if release is None:
            return None
        newest = max(newest, release)
    return f"1.{newest}"


def _releases_needed(model: onnx.ModelProto) -> Iterator[int | None]:
    yield None if model.functions else releases.IR_VERSIONS.get(model.ir_version)
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
    for domain in opsets.keys() & releases.OPSETS.keys():  # even if no node is from it
        yield releases.OPSETS[domain].get(opsets[domain])
    stored = (tensor for graph, _ in proto_graphs(model) for tensor in graph.initializer)
    is_even = {tensor.name: tensor.dims[-1] % 2 == 0 for tensor in stored if tensor.dims}
    seen = set()
    for node, inputs, outputs in typed_nodes(model):
        if (operator := _operator(node)) == "Constant":
            continue
        settings = tuple(map(_setting, node.attribute))
        if node.op_type == "GatherBlockQuantized" and not any(map(is_even.get, node.input[2:3])):
            settings += ("odd_blocks",)
        if (kind := (operator, inputs, outputs, settings)) not in seen:
            seen.add(kind)
            schema = None if node.domain else schema_of(operator, opsets.get("", 0))
            features = {*_slots("in", inputs), *_slots("out", outputs), *settings}
            features.update(attribute.name for attribute in node.attribute)
            yield releases.first_release(operator, schema.since_version if schema else 1, features)


def _setting(attribute: onnx.AttributeProto) -> str:
    if attribute.type == onnx.AttributeProto.INT:
        return f"{attribute.name}={attribute.i}"
    if attribute.type == onnx.AttributeProto.STRING:
        return f"{attribute.name}={attribute.s.decode(errors='replace')}"
    return attribute.name


def _slots(side: str, types: Types) -> Iterator[str]:
    for index, dtype in enumerate(types):
        if dtype is not None:
            yield from (f"{side}{index}", f"{side}{index}:{type_name(dtype)}")
