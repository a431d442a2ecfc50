"""From a seed to a small valid model, with the options and inputs to check it on."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from tests.fuzz import (
    attention_motifs,
    float_motifs,
    gpu_motifs,
    layout_motifs,
    lossy_motifs,
    npu_motifs,
    plain_motifs,
    qdq_motifs,
)
from tests.fuzz.builder import BOOL, F16, F32, MOTIFS, Builder, Value
from tests.fuzz.wrappers import WRAPPERS, all_nodes, opset_imports

FAMILIES = (
    attention_motifs,
    float_motifs,
    gpu_motifs,
    layout_motifs,
    lossy_motifs,
    npu_motifs,
    plain_motifs,
    qdq_motifs,
)  # fill MOTIFS
REQUESTS = sorted({rule for motif in MOTIFS for rule in motif.bounds})
EXACT_REQUESTS = ("freeze-default-input", "integer-io", *gpu_motifs.RULES)
SYMBOL_SIZES = ({"n": 1, "m": 3}, {"n": 4, "m": 2})
MOST_ELEMENTS = 300


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    outputs: list[Value]
    feeds: list[dict]
    target: str
    request: str | None  # the one on-request rule to allow
    motifs: list[str]


def generate(seed):
    g = Builder(seed)
    request = REQUESTS[seed // 4 % len(REQUESTS)] if seed % 4 == 3 else None
    is_lossy = request is not None and request not in EXACT_REQUESTS
    # A lossy rule must only meet the quantizers whose motif has a bound for it.
    choices = [motif for motif in MOTIFS if not (motif.fits or (is_lossy and motif.quantizes))]
    choices.sort(key=lambda motif: motif.append.__name__)
    count = g.one_of(0, 1) if request else g.one_of(1, 1, 2, 2, 3)
    motifs = g.random.choices(choices, [m.weight for m in choices], k=count)
    motifs += [motif for motif in MOTIFS if request in motif.bounds]
    if for_npu := seed % 8 == 2:
        motifs += g.shuffled([motif for motif in MOTIFS if motif.fits])[:2]
    g.opset = max([g.opset, *(motif.opset for motif in motifs)])

    nodes, outputs, results = [], [], []
    for motif in g.shuffled(motifs):
        made, inner = _append(g, motif)
        nodes += g.nodes
        g.initializers += g.own_initializers
        results += made
        if is_lossy and motif.quantizes:
            inner = [replace(v, slack=made[0].slack) for v in inner if v.dtype.kind == "f"]
        else:
            shared = [value for value in inner if not motif.rounds and g.chance(0.2)]
            g.pool += filter(_is_readable, shared + made)
        outputs += [value for value in inner if value.dtype.kind in "fiub" and g.chance(0.06)]
    read = {name for node in all_nodes(nodes) for name in node.input}
    outputs += [value for value in results if value.name not in read or g.chance(0.3)]
    if not is_lossy:
        outputs = [replace(value, slack=0.0) for value in outputs]

    graph = helper.make_graph(
        nodes,
        f"seed{seed}",
        [value.info() for value in g.inputs],
        [value.info(sizes=g.chance(0.7)) for value in outputs],
        g.initializers,
    )
    model = helper.make_model(
        graph, opset_imports=opset_imports(g), functions=g.functions, ir_version=11
    )
    if for_npu:
        _fix_symbols(model.graph, SYMBOL_SIZES[0])
    sizes = [SYMBOL_SIZES[0]] * 2 if for_npu else SYMBOL_SIZES
    feeds = [_feed(g, turn, sizes[turn], request) for turn in range(len(sizes))]
    names = [motif.append.__name__ for motif in motifs]
    return Case(
        model, outputs, feeds, "qnn" if for_npu else g.one_of("onnx", "cpu"), request, names
    )


def _append(g, motif):
    """The motif's results, and its other values that the main graph can see."""
    g.begin(motif)
    results = motif.append(g)
    inner = [value for value in g.made if value.name not in {r.name for r in results}]
    for _ in range(g.random.choices((0, 1, 2), (14, 5, 1))[0]):
        results, inner = g.one_of(*WRAPPERS)(g, results), []
    return results, inner


def _is_readable(value):
    if value.dtype not in (F16, F32) or None in value.shape:
        return False
    return 0 < math.prod(4 if isinstance(s, str) else s for s in value.shape) <= MOST_ELEMENTS


def _fix_symbols(graph, sizes):
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in sizes:
                dim.dim_value = sizes[dim.dim_param]


def _feed(g, turn, sizes, request):
    defaults, feed = {tensor.name for tensor in g.initializers}, {}
    for value in g.inputs:
        if value.name in defaults and (turn == 0 or request == "freeze-default-input"):
            continue
        shape = [sizes.get(size, size) for size in value.shape]
        numbers = turn if value.dtype == BOOL else 1.5 * g.numbers.standard_normal(shape)
        feed[value.name] = np.asarray(numbers, value.dtype)
    return feed
