"""Small models for `benchmarks.releases`. Each generator yields a name, a model and its inputs."""

import itertools
import warnings

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

import qwright
from qwright.graph.randomness import is_random
from tests.quantization.test_operators import CASES, normal
from tests.rewrite.encoders import PADDINGS, encoder, padded
from tests.support import as_proto, parse, random_feed

FORMATS = {
    "int8": {},
    "int8 with data": {"data": True},
    "int8, static": {"data": True, "ranges": "static"},
    "int8, signed": {"data": True, "activations": "int8"},
    "int8, 16-bit activations": {"data": True, "activations": "uint16"},
    "int8 for onnx": {"target": "onnx"},
    "int8 for qnn": {"data": True, "target": "qnn"},
    "fp16": {"to": "fp16"},
    **{
        f"{name}{variant}": {"to": to, "weight_only": to == "int8"} | options
        for name, to in {"8-bit blocks": "int8", "int4": "int4", "int2": "int2"}.items()
        for variant, options in {
            "": {},
            ", symmetric": {"symmetric": True},
            ", blocks of 128": {"block_size": 128},
            ", fp16": {"to": f"{to},fp16"},
            " for webgpu": {"target": "webgpu"},
            ", fp16 for webgpu": {"to": f"{to},fp16", "target": "webgpu"},
            " for onnx": {"target": "onnx"},
            ", symmetric for onnx": {"target": "onnx", "symmetric": True},
        }.items()
    },
}


def _layers():
    def graph(inputs, output, body, **weights):
        return parse(f"g ({inputs}) => ({output} y) {{ {body} }}", weights=weights, opset=17)

    for rows, width in (9, 256), (1, 72):  # a prompt, and decoding with a last block part empty
        x, y = f"float[{rows},{width}] x", f"float[{rows},64]"
        body = "h = MatMul(x, w) y = Add(h, b)"
        yield f"MatMul {width}", graph(x, y, body, w=normal(width, 64), b=normal(64))
        ids, table = "int64[9] ids", normal(64, width)
        yield f"table {width}", graph(ids, f"float[9,{width}]", "y = Gather(t, ids)", t=table)
    body = "h = Gather(t, ids) w = Transpose(t) y = MatMul(h, w)"
    yield "tied table", graph("int64[9] ids", "float[9,64]", body, t=normal(64, 128))
    yield from ((name, CASES[name][0]) for name in ("shared Conv", "LSTM", "Attention"))


def results():
    """Each kind of layer in each of qwright's formats."""
    for (layer, model), (name, options) in itertools.product(_layers(), FORMATS.items()):
        model.ir_version = 8
        spread = 15 if "table" in layer else 1  # a fault may spare a table's first row
        feeds = [random_feed(model, seed=seed, spread=spread) for seed in range(8)]
        data = {"data": feeds if options.get("data") else None}
        try:
            result = qwright.quantize(model, verify=False, cache=False, **options | data)
        except qwright.InputError:  # the format has nothing for this layer
            continue
        yield f"{layer}: {name}", as_proto(result), feeds[0]


def transformers():
    """What the rules make of attention, on a padding for each way in which it then runs."""
    spellings, endings = ("added", "sdpa, -inf", "by head", "causal"), ("first", "mean", "tokens")
    for spelling, ending in itertools.product(spellings, endings):
        model = encoder(spelling, ending)
        model.ir_version, model.opset_import[0].version = 8, 17
        result = as_proto(qwright.optimize(model, target="cpu", verify=False))
        for padding in ("none", "right", "left"):
            yield f"{spelling}, {ending}, {padding}", result, padded(PADDINGS[padding])


def versions():
    """Each IR version and opset."""
    stamps = [(ir_version, "", 17) for ir_version in range(4, onnx.IR_VERSION + 1)]
    stamps += [(8, "", opset) for opset in range(7, onnx.defs.onnx_opset_version() + 1)]
    stamps += [(8, "ai.onnx.ml", opset) for opset in range(1, 6)]
    for ir_version, domain, opset in stamps:
        imports = ", ".join(f'"{d}" : {v}' for d, v in ({"": 17} | {domain: opset}).items())
        model = onnx.parser.parse_model(
            f"<ir_version: {ir_version}, opset_import: [{imports}]>"
            " g (float[2] x) => (float[2] y) { y = Neg(x) }"
        )
        yield f"IR {ir_version}, opset {domain}{opset}", model, random_feed(model)


_QKV = "x, k, v"
_PAST = "past, past, last, total"
_CACHE = f"{_QKV}, {_PAST}"
_HEADS = "num_heads=2, kv_num_heads=2"
_BLOCKS = "K=32, N=32, block_size=16, bits=4"
_CODES = "u, step, zero"
CONTRIB_CALLS = [
    *(f"y = {name}(x)" for name in ("Gelu", "FastGelu", "QuickGelu<alpha=1.5>")),
    *(f"y = {name}(x, row)" for name in ("BiasGelu", "FastGelu")),
    "y = FusedMatMul<alpha=0.5, transA=0, transB=1, transBatchA=0, transBatchB=0>(x, k)",
    "y = SkipLayerNormalization<epsilon=1e-5>(x, k, row)",
    'y, "", "", z = SkipLayerNormalization<epsilon=1e-5>(x, k, row, row, row)',
    "y = SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, k, row)",
    'y, "", "", z = SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, k, row, row)',
    "y, z = EmbedLayerNormalization<epsilon=1e-5>(ids, ids, w, w, w, row, row, mask)",
    "y = Attention<num_heads=2, scale=0.1, mask_filter_value=-100.0>(x, qkv, bias, mask)",
    "y = Attention<num_heads=2, qkv_hidden_sizes=[32,32,32]>(x, qkv, bias)",
    f"y = MultiHeadAttention<num_heads=2, scale=0.1>({_QKV})",
    f"y = MultiHeadAttention<num_heads=2, mask_filter_value=-100.0>({_QKV}, bias, mask)",
    f"y = MultiHeadAttention<num_heads=2, unidirectional=1>({_QKV})",
    f"y = MultiHeadAttention<num_heads=2>({_QKV}, , , scores)",
    f"y, z, t = MultiHeadAttention<num_heads=2>({_QKV}, , , , past, past)",
    f"y, z, t = MultiHeadAttention<num_heads=2, unidirectional=1>({_QKV}, , , , past, past)",
    f"y, z, t = GroupQueryAttention<{_HEADS}, scale=0.1>({_CACHE})",
    f"y, z, t = GroupQueryAttention<{_HEADS}, softcap=1.0>({_CACHE})",
    f"y, z, t = GroupQueryAttention<{_HEADS}, local_window_size=2>({_CACHE})",
    f"y, z, t = GroupQueryAttention<{_HEADS}, local_window_size=-1, softcap=0.0>({_CACHE})",
    f"y, z, t = GroupQueryAttention<{_HEADS}, do_rotary=1, rotary_interleaved=1>({_CACHE}, c, c)",
    f"y, z, t = GroupQueryAttention<{_HEADS}, do_rotary=1>(packed, , , {_PAST}, c, c)",
    "y = RotaryEmbedding<interleaved=1>(x, places, c, c)",
    "y = RotaryEmbedding<num_heads=2, rotary_embedding_dim=16>(x, places, c, c)",
    f"y = MatMulNBits<{_BLOCKS}>(x, blocks, scales)",
    *(f"y = MatMulNBits<{_BLOCKS}, accuracy_level={n}>(x, blocks, scales)" for n in range(5)),
    f"y = MatMulNBits<{_BLOCKS}>(x, blocks, scales, scales)",
    f"y = MatMulNBits<{_BLOCKS}>(x, blocks, scales, , , row)",
    f"y = QLinearAdd({_CODES}, {_CODES}, step, zero)",
    f"y = QLinearMul({_CODES}, {_CODES}, step, zero)",
    f"y = QLinearSigmoid({_CODES}, step, zero)",
    f"y = QLinearLeakyRelu<alpha=0.1>({_CODES}, step, zero)",
    f"y = QLinearGlobalAveragePool<channels_last=0>({_CODES}, step, zero)",
    "y = QGemm<alpha=1.0, transA=0, transB=1>(m, step, zero, m, step, zero, sums, step, zero)",
]


def contrib_model(call, dtype="float32"):
    """One call of a com.microsoft operator, and its inputs."""
    floats = {name: normal(1, 4, 32, seed=seed) for seed, name in enumerate("xkv")}
    floats |= {"packed": normal(1, 4, 96), "past": normal(1, 2, 4, 16)}
    floats |= {"scores": normal(1, 2, 4, 4)}
    stored = {"row": normal(32), "w": normal(8, 32), "c": normal(8, 8), "scales": normal(64)}
    stored |= {"qkv": normal(32, 96, fan=32), "bias": normal(96)}
    feed = {name: array.astype(dtype) for name, array in floats.items()}
    stored = {name: array.astype(dtype) for name, array in stored.items()}
    codes = np.random.default_rng(0).integers(0, 256, (32, 2, 8), np.uint8)
    feed |= {"u": codes, "m": codes[:2, 0], "ids": np.int32([[0, 3, 7, 1]])}
    feed |= {"mask": np.int32([[1, 1, 1, 0]]), "last": np.int32([3])}
    stored |= {"blocks": codes, "step": np.float32(0.0137), "zero": np.uint8(120)}
    stored |= {"total": np.int32(4), "places": np.int64([[0, 1, 2, 3]]), "sums": np.int32([5, 9])}
    body = call.replace(" = ", " = com.microsoft.", 1)
    model = parse(f"g () => () {{ {body} }}", opset=17, ir_version=8)
    (node,) = model.graph.node
    feed = {name: array for name, array in feed.items() if name in node.input}
    for name, array in feed.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    for name in sorted(stored.keys() & set(node.input)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(stored[name]), name))
    model.graph.output.append(onnx.ValueInfoProto(name="y"))
    return model, feed


def contrib():
    """The com.microsoft operators that a result may have kept from its original."""
    for call, dtype in itertools.product(CONTRIB_CALLS, ("float32", "float16")):
        yield f"{call} in {dtype}", *contrib_model(call, dtype)


# Old releases mishandle these values of an input, of which the node tells nothing.
_VALUE_DEPENDENT = ("empty_set", "negative_pads")


def standard():
    """onnx's own operator cases, also stamped with older opsets."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        arrays = all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *outputs))
        if "expanded" in case.name or not arrays or not _has_plain_types((*inputs, *outputs)):
            continue
        if any(part in case.name for part in _VALUE_DEPENDENT):
            continue
        if any(is_random(node, {}) for node in ir.from_proto(case.model).graph):
            continue
        feed = {value.name: np.asarray(x) for value, x in zip(graph.input, inputs, strict=True)}
        newest = case.model.opset_import[0].version
        for opset in sorted({min(newest, opset) for opset in (13, 19, 21, newest)}):
            model = onnx.ModelProto()
            model.CopyFrom(case.model)
            model.ir_version, model.opset_import[0].version = 8, opset
            yield f"{case.name} at {opset}", model, feed


def _has_plain_types(arrays):
    return all(x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1 for x in arrays)
