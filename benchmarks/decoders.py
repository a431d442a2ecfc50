"""Making and running decoders in Optimum's two forms: with a KV cache, and merged."""

import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

PAST, PRESENT = "past_key_values", "present"
PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}


def export_with_cache(repository, path, **config):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    network = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32, **config)

    def flatten(cache):
        return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]

    class FlatCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, input_ids, attention_mask, position_ids, past):
            cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
            text = {"attention_mask": attention_mask, "position_ids": position_ids}
            result = self.network(input_ids, past_key_values=cache, use_cache=True, **text)
            return result.logits, *flatten(result.past_key_values)

    def ones(length):
        return torch.ones(2, length, dtype=torch.int64)

    with torch.no_grad():
        past = flatten(network(ones(5), use_cache=True).past_key_values)
    slots = [f"{layer}.{part}" for layer in range(len(past) // 2) for part in ("key", "value")]
    new = {0: "batch_size", 1: "sequence_length"}
    total = {0: "batch_size", 1: "total_sequence_length"}
    old = {0: "batch_size", 2: "past_sequence_length"}
    torch.onnx.export(
        FlatCache().eval(),
        (ones(9), ones(14), ones(9), [tensor.contiguous() for tensor in past]),
        path,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"{PAST}.{slot}" for slot in slots],
        output_names=["logits"] + [f"{PRESENT}.{slot}" for slot in slots],
        dynamic_shapes=(new, total, new, [old] * len(past)),
        external_data=False,
        verbose=False,
    )


def merged(model):
    """Put two copies of a cached decoder behind an If. They share the outer graph's weights."""
    graph = model.graph
    branches = {
        name: helper.make_graph(nodes, name, [], graph.output)
        for name, nodes in (("then_branch", graph.node), ("else_branch", without_past(graph)))
    }
    names = [value.name for value in graph.output]
    choice = helper.make_node("If", ["use_cache_branch"], names, "choose_branch", **branches)
    del graph.node[:], graph.value_info[:]
    graph.node.append(choice)
    graph.input.append(helper.make_tensor_value_info(choice.input[0], onnx.TensorProto.BOOL, [1]))
    return model


def without_past(graph):
    """The graph's nodes, reading an empty cache of their own whatever the caller passes."""
    past = {value.name: value for value in graph.input if value.name.startswith(PAST)}
    _, heads, _, width = (d.dim_value for d in past[f"{PAST}.0.key"].type.tensor_type.shape.dim)
    tail = numpy_helper.from_array(np.array([heads, 0, width], np.int64))
    yield helper.make_node("Shape", ["input_ids"], ["no_past_batch"], end=1)
    yield helper.make_node("Constant", [], ["no_past_tail"], value=tail)
    yield helper.make_node("Concat", ["no_past_batch", "no_past_tail"], ["no_past_shape"], axis=0)
    yield helper.make_node("ConstantOfShape", ["no_past_shape"], ["no_past"])
    for original in graph.node:
        node = copy.deepcopy(original)
        node.input[:] = ["no_past" if name in past else name for name in node.input]
        yield node


def split_gemms(graph):
    """Write each plain Gemm as MatMul and Add. ONNX Runtime's 4-bit tool leaves Gemm in float."""
    nodes = []
    for node in graph.node:
        options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if (
            node.op_type == "Gemm"
            and len(node.input) == 3
            and options.items() <= PLAIN_GEMM.items()
        ):
            product = f"{node.output[0]}_product"
            nodes.append(helper.make_node("MatMul", node.input[:2], [product], product))
            nodes.append(helper.make_node("Add", [product, node.input[2]], node.output, node.name))
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def untie(graph):
    """Give the output projection its own copy of the embedding table, already transposed."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    (node,) = (n for n in graph.node if n.op_type == "Transpose" and n.input[0] in weights)
    table = numpy_helper.to_array(weights[node.input[0]])
    graph.initializer.append(numpy_helper.from_array(table.T, node.output[0]))
    graph.node.remove(node)


def empty_cache(shapes):
    """From the shape of each of a model's inputs, by name. GenAI leaves a head's size open."""
    return {
        name: np.zeros((1, shape[1], 0, shape[3] if isinstance(shape[3], int) else 64), np.float32)
        for name, shape in shapes.items()
        if name.startswith(PAST)
    }


def feed(ids, cache):
    past = cache[f"{PAST}.0.key"].shape[2]
    return {
        "input_ids": np.array([ids], np.int64),
        "attention_mask": np.ones((1, past + len(ids)), np.int64),
        "position_ids": np.arange(past, past + len(ids), dtype=np.int64)[None],
        **cache,
    }


class Decoder:
    """Runs one sequence through a session of `export_with_cache`'s model."""

    def __init__(self, session):
        self.session = session
        self.empty = empty_cache({value.name: value.shape for value in session.get_inputs()})
        self.inputs = [value.name for value in session.get_inputs()]
        self.outputs = ["logits", *(name.replace(PAST, PRESENT) for name in self.empty)]

    def step(self, ids, cache=None):
        """The logits of `ids`, which follow what the cache holds, and the longer cache."""
        given = feed(ids, cache or self.empty)
        logits, *present = self.session.run(self.outputs, {x: given[x] for x in self.inputs})
        return logits[0], dict(zip(self.empty, present, strict=True))
