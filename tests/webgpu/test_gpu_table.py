"""The table beside the real provider: a small model for each row, type and limit."""

from importlib import metadata

import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from packaging.version import Version

from qwright.targets import TARGETS
from qwright.targets.rows import Effect
from tests import backends
from tests.support import parse, random_feed

pytestmark = pytest.mark.backend

TABLE = TARGETS["webgpu"].operators
TYPES = ("float32", "float16", "float64", "int32", "uint32", "int64", "int8", "uint8", "bool")
INPUTS = """{T}[2,2] x, {T}[2] v, {T} s, {T}[1,4,2,2] image, {T}[4,4,1,1] kernel, {T}[4] gain,
    {T}[1,2,16] tokens, {T}[16] row, {T}[16,48] qkv, {T}[48] bias,
    {T}[1,2,8] cache, {T}[2,8] angles,
    {T}[1,64,16] lstm, {T}[1,48,16] gru, {T}[1,4,1] signal,
    {T}[2,2,2,2,2] cube, {T}[2,1,2,2,2] slim, bool[2,2] flags, bool flag, int32[1] n"""
CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[2] pair = {2, 2}, int64 axis = {0},
    int64[4] pads = {0, 1, 0, 1}, int64[1,2] place = {0, 1}, int32[1,2] mask = {1, 1},
    float[2] twice = {2, 2},
    uint8[1,1,8] codes = {1,2,3,4,5,6,7,8}, float[2,1] scales = {1, 1}, float step = {1}"""
BRANCH = "b () => (float z) { z = Neg(step) }"
# The call of each operator that is not `Operator(x)`.
CALLS = {
    "Add Sub Mul Div Pow Max Min And PRelu MatMul Gemm": "(x, x)",
    "Equal Greater GreaterOrEqual Less LessOrEqual": "(x, x)",
    "Einsum": '<equation="ij,jk->ik">(x, x)',
    "Conv ConvTranspose": "(image, kernel)",
    "com.microsoft.FusedConv": '<activation="Relu">(image, kernel)',
    "AveragePool MaxPool": "<kernel_shape=[2,2]>(image)",
    "GlobalAveragePool GlobalMaxPool": "(image)",
    "BatchNormalization": "(image, gain, gain, gain, gain)",
    "InstanceNormalization": "(image, gain, gain)",
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": "(x, v)",
    "DepthToSpace": "<blocksize=2>(image)",
    "DFT": "(signal)",
    "Slice": "(x, zero, one)",
    "Gather GatherElements GatherND": "(x, place)",
    "ScatterND": "(x, zero, v)",
    "ScatterElements": "(v, pair, v)",
    "TopK Unsqueeze": "(x, one)",
    "CumSum": "(x, axis)",
    "Concat": "<axis=0>(x, x)",
    "Split": "<num_outputs=2>(x)",
    "Tile Reshape Expand": "(x, pair)",
    "Pad": "(x, pads)",
    "Resize": "(x, , twice)",
    "Where": "(flags, x, x)",
    "Cast": "<to=6>(x)",
    "Range": "(s, s, s)",
    "If": f"<then_branch = {BRANCH}, else_branch = {BRANCH}>(s)",
    "LSTM": "<hidden_size=16>(tokens, lstm, lstm)",
    "GRU": "<hidden_size=16>(tokens, gru, gru)",
    "RotaryEmbedding": "<num_heads=1>(tokens, cache, cache)",
    "DequantizeLinear": "(x, step)",
    "com.microsoft.GatherBlockQuantized": "<block_size=16>(x, one, scales)",
    "com.microsoft.MatMulNBits": "<K=16, N=1, block_size=16>(tokens, codes, s)",
    "com.microsoft.BiasGelu com.microsoft.BiasSplitGelu": "(tokens, row)",
    "com.microsoft.BiasAdd": "(tokens, row, tokens)",
    "com.microsoft.SkipLayerNormalization": "(tokens, tokens, row)",
    "com.microsoft.SkipSimplifiedLayerNormalization": "(tokens, tokens, row)",
    "com.microsoft.Attention": "<num_heads=1>(tokens, qkv, bias)",
    "com.microsoft.MultiHeadAttention": "<num_heads=1>(tokens, tokens, tokens)",
    "com.microsoft.GroupQueryAttention": (
        "<num_heads=1, kv_num_heads=1>(tokens, tokens, tokens, , , n, n)"
    ),
    "com.microsoft.RotaryEmbedding": "(tokens, place, angles, angles)",
}
OUTPUTS = {"TopK": "y, z", "Split": "y, z", "com.microsoft.GroupQueryAttention": "y, k, z"}
NO_KERNEL = {"IsNaN": "(x)", "Round": "(x)", "Sign": "(x)", "Or": "(x, x)", "Mod": "(x, x)"}
# For each row with a limit: a call within it, and one past it.
LIMITS = {
    "Conv": ("(cube, cube)", "<group=2>(cube, slim)"),
    "ConvTranspose": ("(image, kernel)", "(cube, cube)"),
    "MaxPool": ("<kernel_shape=[2,2]>(image)", "<kernel_shape=[2,2], storage_order=1>(image)"),
    "Resize": ('<mode="linear">(x, , twice)', '<mode="linear", antialias=1>(x, , twice)'),
    "Pow": ("(x, mask)", "(x, one)"),
    "Cast": ("<to=7>(x)", "<to=3>(x)"),
    "com.microsoft.Attention": (
        "<num_heads=1>(tokens, qkv, bias)",
        "<num_heads=1>(tokens, qkv, bias, mask)",
    ),
    "com.microsoft.MultiHeadAttention": (
        "<num_heads=1>(tokens, tokens, tokens)",
        "<num_heads=1>(tokens, tokens, tokens, , mask)",
    ),
}
# The table keeps these limits for the older releases that qwright supports.
LIFTED_IN = {"ConvTranspose": Version("0.5")}


def one_node(operator, call, dtype, opset):
    name = {"float32": "float", "float64": "double"}.get(dtype, dtype)
    body = f"{OUTPUTS.get(operator, 'y')} = {operator}{call}"
    model = parse(f"g ({INPUTS.format(T=name)}) => () <{CONSTANTS}> {{ {body} }}", opset=opset)
    model.graph.output.append(onnx.ValueInfoProto(name="y"))
    return model


def is_taken(operator, call, dtype, opset):
    model = one_node(operator, call, dtype, opset)
    try:
        session = backends.session(model, "webgpu", optimized=False)
    except (errors.InvalidGraph, errors.NotImplemented, errors.Fail):
        return False  # the operator has no such type, or no provider has a kernel
    name = operator.rpartition(".")[2].removeprefix("Fused")  # the change of layout renames it
    return any(name in part.operators and not part.on_cpu for part in backends.assignment(session))


@pytest.mark.parametrize("operator", TABLE)
def test_a_row_has_the_types_that_the_provider_takes(operator):
    call = next((call for names, call in CALLS.items() if operator in names.split()), "(x)")
    is_new = operator in ("RMSNormalization", "RotaryEmbedding")
    taken = {dtype for dtype in TYPES if is_taken(operator, call, dtype, 23 if is_new else 21)}
    assert taken == TABLE[operator].types.intersection(TYPES)


@pytest.mark.parametrize("operator", NO_KERNEL)
def test_an_operator_without_a_row_is_left_to_the_cpu(operator):
    assert operator not in TABLE
    assert not any(is_taken(operator, NO_KERNEL[operator], dtype, 21) for dtype in TYPES)


def outcome(model):
    session = backends.session(model, "webgpu", optimized=False)
    try:
        session.run(None, random_feed(model))
    except (errors.Fail, errors.NotImplemented, errors.RuntimeException, errors.InvalidArgument):
        return Effect.FAILS
    return Effect.FALLS_BACK if backends.on_cpu(session) else None


@pytest.mark.parametrize("operator", [name for name, row in TABLE.items() if row.limits])
def test_a_limit_is_where_the_table_says(operator):
    (limit,) = TABLE[operator].limits
    within, past = (one_node(operator, call, "float32", 21) for call in LIMITS[operator])
    installed = Version(metadata.version("onnxruntime-ep-webgpu"))
    is_lifted = operator in LIFTED_IN and installed >= LIFTED_IN[operator]
    assert (outcome(within), outcome(past)) == (None, None if is_lifted else limit.effect)
