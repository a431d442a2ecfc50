"""Spoil one layer's scale on purpose, and see whether `compare --layers` names that layer first."""

import argparse
import re
import sys
import tempfile
import time
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import calibrated, harness, models, rivals, samples
from qwright.graph.load import open_model
from qwright.verification.layers import layer_errors

FACTORS = {"weight": (4, 1 / 4), "activation": (16, 1 / 16)}
PRODUCTS = ("MatMul", "Gemm", "Conv")
RECIPES = {
    "minilm": ("qwright", "ORT dynamic, 7-bit"),
    "distilbert": ("qwright", "ORT dynamic, 7-bit"),
    "resnet50": ("qwright", "ORT static, 7-bit, percentile"),
    "dinov2": ("qwright", "ORT dynamic, 7-bit"),
    "distilgpt2": ("qwright", "ORT dynamic, 7-bit"),
    "fashion_cnn": ("ORT static, 7-bit, percentile",),  # qwright gives it no integer kernel
    "smollm2_cached": ("qwright int4",),
}


class Graph:
    def __init__(self, path):
        self.proto = onnx.load(path)
        graph = self.proto.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.writer = {name: node for node in graph.node for name in node.output}
        self.readers = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.readers[name].append(node)


class Spoiler:
    """It knows the guilty layer from the graphs' names and edges, and runs nothing."""

    def __init__(self, original, result):
        self.original, self.result = Graph(original), Graph(result)

    def scales(self, kind):
        """Each as the inputs that hold it, and the names of the layers that it belongs to."""
        find = self._weight_scale if kind == "weight" else self._activation_scale
        return [found for node in self.result.proto.graph.node if (found := find(node))]

    def write(self, places, factor, path):
        graph, name = self.result.proto.graph, places[0][0].input[places[0][1]]
        scale = numpy_helper.to_array(self.result.stored[name])
        graph.initializer.append(
            numpy_helper.from_array(scale * scale.dtype.type(factor), "spoiled")
        )
        for node, index in places:
            node.input[index] = "spoiled"
        onnx.save(self.result.proto, path)
        for node, index in places:
            node.input[index] = name
        graph.initializer.pop()

    def _weight_scale(self, node):
        result = self.result
        if node.op_type == "MatMulNBits":
            cast = result.writer.get(node.input[2])  # of float16 scales
            holder, index = (cast, 0) if cast else (node, 2)
        elif node.op_type == "MatMulInteger":  # Cast, then Mul by the product of two scales
            (cast,) = result.readers[node.output[0]]
            holder, index = result.writer[result.readers[cast.output[0]][0].input[1]], 1
        elif node.op_type in PRODUCTS and node.input[1] in result.writer:
            holder, index = result.writer[node.input[1]], 1
            if holder.op_type != "DequantizeLinear" or holder.input[0] not in result.stored:
                return None
        else:
            return None
        if holder.input[index] not in result.stored:
            return None
        return [(holder, index)], {self._product_of(node)}

    def _activation_scale(self, node):
        """It is the writer's, or that of a layer that reads the codes."""
        result = self.result
        if node.op_type != "QuantizeLinear" or node.input[0] in result.stored:
            return None
        after = result.readers[node.output[0]]
        readers = [reader for dq in after for reader in result.readers[dq.output[0]]]
        guilty = {self._product_of(reader) for reader in readers if reader.op_type in PRODUCTS}
        names = (node.input[0], *(dq.output[0] for dq in after))
        if writer := next(filter(None, map(self._writer, names)), None):
            while writer.op_type in ("Relu", "Clip"):
                writer = self.original.writer[writer.input[0]]
            guilty.add(writer.name)
        return [(each, 1) for each in (node, *after)], guilty

    def _writer(self, name):
        """The original's node for a tensor, which may have fewer tokens in the result."""
        return self.original.writer.get(re.sub(r"(_rea[ld]_tokens(_\d+)?)+$", "", name))

    def _product_of(self, node):
        """Forward to a tensor that the original has, and back from there to its product."""
        pending = deque(node.output)
        while not (writer := self._writer(name := pending.popleft())):
            pending += (out for reader in self.result.readers[name] for out in reader.output)
        pending = deque([writer])
        while (node := pending.popleft()).op_type not in PRODUCTS:
            pending += filter(None, map(self.original.writer.get, node.input))
        return node.name


def feeds_for(name, model):
    inputs = harness.session(model).get_inputs()
    if name != "smollm2_cached":
        return calibrated.CASES[name][0]([value.name for value in inputs])[:32]
    texts = samples.texts(models.SMOLLM2, samples.TEXT_INPUTS, 8, seed=0, tokens=32)
    rest = {"position_ids": np.arange(32)[None]}
    rest |= {v.name: np.zeros((1, 3, 0, 64), np.float32) for v in inputs if "past" in v.name}
    return [{value.name: (text | rest)[value.name] for value in inputs} for text in texts]


def quantize(recipe, model, data, out):
    if recipe == "qwright int4":
        rivals.with_qwright(model, None, out, to="int4")
    else:
        calibrated.quantize(recipe, model, data, out)


def trials(model, quantized, feeds, count, folder):
    """For each: the kind of scale, the factor, the guilty layers, the report and its seconds."""
    spoiler, rng = Spoiler(model, quantized), np.random.default_rng(0)
    for kind, factors in FACTORS.items():
        scales = spoiler.scales(kind)
        for turn, index in enumerate(rng.permutation(len(scales))[:count]):
            places, guilty = scales[index]
            spoiler.write(places, factors[turn % 2], spoiled := folder / "spoiled.onnx")
            start = time.perf_counter()
            pair = (open_model(path).skeleton for path in (model, spoiled))
            found = layer_errors(*pair, feeds, folder)
            yield kind, factors[turn % 2], guilty, found, time.perf_counter() - start


def row(name, recipe, count, folder):
    model = models.ALL[name]()
    feeds = feeds_for(name, model)
    data, quantized = calibrated.stack(feeds, folder / "data.npz"), folder / "quantized.onnx"
    quantize(recipe, model, data, quantized)
    hits, seconds = defaultdict(list), []
    for kind, factor, guilty, found, took in trials(model, quantized, feeds, count, folder):
        worst = [found.layers[index] for index in found.worst]
        place = next((i for i, layer in enumerate(worst) if layer.node in guilty), None)
        hits[kind].append(place == 0)
        seconds.append(took)
        if place != 0:
            named = worst[0], *([] if place is None else [worst[place]])
            figures = [f"{x.node}: own {x.own_db:.1f} dB, outputs {x.output_db} dB" for x in named]
            print(f"Missed: {name}, {recipe}, {kind} scale of {sorted(guilty)} x {factor:g}")
            print(f"  place {place and place + 1}", *figures, sep="; ", flush=True)
    command = [sys.executable, "-m", "qwright", "compare", model, quantized, "--data", data]
    peaks = (harness.run_command(command + flag).peak_mb for flag in ([], ["--layers"]))
    named_first = (f"{sum(hits[k])} of {len(hits[k])}" if hits[k] else "" for k in FACTORS)
    return [name, recipe, *named_first, f"{np.median(seconds):.1f}", *(f"{p:.0f}" for p in peaks)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RECIPES))
    parser.add_argument("--trials", type=int, default=6, help="for each model and kind of scale")
    arguments = parser.parse_args()
    harness.print_setting()
    rows = []
    for name in arguments.models:
        for recipe in RECIPES[name]:
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(row(name, recipe, arguments.trials, Path(scratch)))
    headers = ["model", "quantized by", "weight scale named first", "activation scale named first"]
    harness.print_table([*headers, "seconds", "peak MB, compare", "with --layers"], rows)
