"""An encoder and a decoder as one graph, which reads a whole text at once (teacher forcing).

A causal decoder's layers see the same rows there as they do token by token. So one plan can be
fitted to all the graphs, by the loss at the very end.
"""

import numpy as np
import onnx_ir as ir

from qwright.graph.names import Names
from qwright.graph.operators import is_read
from qwright.graph.opset import opset_of
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import all_graphs, values_of
from qwright.runtime.generation import Generation
from qwright.runtime.signature import InputRole
from qwright.shapes import with_opset

ENCODER = "encoder/"  # before the names of its inner tensors


def teacher_forced(generation: Generation, decoder: Skeleton, encoder: Skeleton | None) -> ir.Model:
    """Return a model from a text to its logits. A merged decoder's If gets a constant condition."""
    model, first = decoder.inlined_model(), generation.first
    if encoder is None:
        return _for_the_prompt(model, generation)
    before = encoder.inlined_model()
    opset = max(opset_of(model), opset_of(before))
    model, before = with_opset(model, opset), with_opset(before, opset)
    model, graph = _for_the_prompt(model, generation), model.graph
    for domain, version in before.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    model.ir_version = max(model.ir_version, before.ir_version)
    for value in [x for each in all_graphs(before) for x in values_of(each)]:
        if value.name and value not in before.graph.inputs:
            value.name = ENCODER + value.name
    (states, *_), inputs, nodes = (
        before.graph.outputs,
        list(before.graph.inputs),
        list(before.graph),
    )
    weights = list(before.graph.initializers.values())
    for collection in (before.graph.outputs, before.graph.inputs, before.graph.initializers):
        collection.clear()
    before.graph.remove(nodes)
    masks = generation.encoder.inputs_in(InputRole.MASK) if generation.encoder else []
    for value in [x for x in graph.inputs if x.name in first.inputs]:
        if not first.is_of_encoder(name := str(value.name)):
            value.name = generation.prefix + name
            continue
        source = states
        if first.role(name) is InputRole.MASK:
            source = next((x for x in inputs if x.name in masks), None) or _ones(states, nodes)
            nodes.append(cast := ir.node("Cast", [source], {"to": value.dtype}))
            source = cast.outputs[0]
        value.replace_all_uses_with(source)
        graph.inputs.remove(value)
    graph.inputs.extend(inputs)
    for weight in weights:
        graph.register_initializer(weight)
    graph.insert_before(graph[0], nodes)
    _make_node_names_unique(model)
    return model


def without_unread_inputs(model: ir.Model) -> None:
    for value in [value for value in model.graph.inputs if not is_read(value)]:
        model.graph.inputs.remove(value)


def _for_the_prompt(model: ir.Model, generation: Generation) -> ir.Model:
    graph, first = model.graph, generation.first
    logits = next(value for value in graph.outputs if value.name == first.logits)
    graph.outputs.clear()
    graph.outputs.append(logits)
    for value in [x for x in graph.inputs if x.name in first.signature.inputs_in(InputRole.FLAG)]:
        graph.inputs.remove(value)
        shape = [size or 1 for size in first.signature.inputs[str(value.name)].sizes]
        value.const_value = ir.tensor(first.typed(str(value.name), np.zeros(shape)))
        graph.register_initializer(value)
    return model


def _ones(states: ir.Value, nodes: list[ir.Node]) -> ir.Value:
    """Return a mask that keeps every position, for an encoder that takes none."""
    nodes.append(shape := ir.node("Shape", [states], {"end": 2}))
    one = ir.tensor(np.ones(1, np.int64))
    nodes.append(mask := ir.node("ConstantOfShape", shape.outputs, {"value": one}))
    return mask.outputs[0]


def _make_node_names_unique(model: ir.Model) -> None:
    names, seen = Names(model), set[str | None]()
    for node in model.graph:
        if node.name and node.name in seen:
            node.name = names.fresh_for_node(node.name)
        seen.add(node.name)
