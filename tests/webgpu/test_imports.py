"""The warning that names an import of onnxruntime-web, and both imports in Chromium."""

import re

import numpy as np
import onnx_ir as ir
import pytest

import qwright
from qwright.pipeline.capacity import size_warnings
from qwright.targets import TARGETS
from tests.support import as_proto, parse, random_feed, run, sqnr
from tests.web_runtime import imported

PLAIN, NATIVE = "onnxruntime-web", "onnxruntime-web/webgpu"


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f")


def product(width, target="webgpu", **options):
    graph = f"g (float[3,{width}] x) => (float[3,32] y) {{ y = MatMul(x, w) }}"
    model = parse(graph, weights={"w": normal(width, 32)})
    return qwright.quantize(model, target=target, verify=False, **options)


def table():
    graph = "g (int32[1] i) => (float[1,64] y) { y = Gather(t, i) }"
    model = parse(graph, weights={"t": normal(40, 64)})
    return qwright.quantize(model, target="webgpu", to="int4", verify=False)


def nodes(body, shape=(1, 4, 32), opset=21):
    weights = {"gain": normal(32), "w": normal(32, 96) / 6, "b": normal(96), "two": np.int64(2)}
    weights |= {"mask": np.int32([[1, 1, 1, 0]]), "last": np.int32([3]), "total": np.int32(4)}
    weights |= {"past": normal(1, 2, 4, 16), "c": normal(8, 8), "kernel": normal(2, 2, 2, 2, 2)}
    used = {name: x for name, x in weights.items() if name in re.split(r"\W", body)}
    graph = f"g (float{list(shape)} x) => (float[{','.join('?' * len(shape))}] y) {{ {body} }}"
    return parse(graph, weights=used, opset=opset)


def grouped(options, more=""):
    call = f"<num_heads=2, kv_num_heads=2, {options}>(x, x, x, past, past, last, total {more})"
    return nodes(f"y, k, v = com.microsoft.GroupQueryAttention{call}")


def attention(options="", more=""):
    return nodes(f"y = com.microsoft.Attention<num_heads=2 {options}>(x, w, b {more})")


CUBE = 1, 2, 3, 3, 3
# By what the warning says of each.
BROKEN = {
    "MatMulNBits with 8 bits": lambda: product(64),
    "blocks of over 32": lambda: product(256, to="int4", block_size=64),
    "a last block that is not full": lambda: product(80, to="int4"),
    "do not fill 32-bit words": lambda: product(384, to="int4"),
    "Attention with unidirectional": lambda: attention(", unidirectional=1"),
    "Attention with a scale": lambda: attention(", scale=0.1"),
    "Attention with a mask": lambda: attention(more=", mask"),
    "local_window_size": lambda: grouped("local_window_size=2"),
    "smooth_softmax": lambda: grouped("smooth_softmax=1"),
    "rotary_interleaved": lambda: grouped("do_rotary=1, rotary_interleaved=1", ", c, c"),
    "ceil_mode": lambda: nodes("y = MaxPool<kernel_shape=[2,2], ceil_mode=1>(x)", CUBE[:4]),
    "Conv with three spatial axes": lambda: nodes("y = Conv(x, kernel)", CUBE),
    "an int64 exponent": lambda: nodes("y = Pow(x, two)"),
    "both kinds": lambda: nodes(
        "h = com.microsoft.SkipLayerNormalization(x, x, gain)"
        " y = com.microsoft.SkipSimplifiedLayerNormalization(h, x, gain)"
    ),
}
SLOW = {
    "GatherBlockQuantized": table,
    "RMSNormalization": lambda: nodes("y = RMSNormalization(x, gain)", opset=23),
    "Transpose": lambda: nodes("y = Transpose(x)", opset=23),
    "AveragePool": lambda: nodes("y = AveragePool<kernel_shape=[2,2]>(x)", CUBE[:4], opset=22),
}
SOUND = {
    "int4": lambda: product(256, to="int4"),
    "int4, symmetric": lambda: product(384, to="int4", symmetric=True),
    "int2": lambda: product(64, to="int2", block_size=16),
    "Transpose": lambda: nodes("y = Transpose(x)", opset=22),
    "GroupQueryAttention": lambda: grouped("do_rotary=1", ", c, c"),
}


def warnings_of(model):
    return list(size_warnings(ir.from_proto(as_proto(model)), 0, TARGETS["webgpu"]))


def test_the_default_result_names_its_import():
    (warning,) = product(64).report.warnings
    assert f"import '{NATIVE}'" in warning
    assert not product(64, target="cpu", weight_only=True).report.warnings


@pytest.mark.parametrize("cause", BROKEN)
def test_a_fault_of_the_plain_import_is_named(cause):
    (warning,) = warnings_of(BROKEN[cause]())
    assert "fails or miscomputes" in warning and cause in warning


@pytest.mark.parametrize("operator", SLOW)
def test_an_operator_that_the_plain_import_leaves_to_the_cpu_is_named(operator):
    (warning,) = warnings_of(SLOW[operator]())
    assert warning.endswith(f"leaves {operator} to the CPU.")


@pytest.mark.parametrize("name", SOUND)
def test_nothing_is_said_if_both_imports_do(name):
    assert not warnings_of(SOUND[name]())


def test_a_node_that_is_folded_does_not_count():
    assert not warnings_of(nodes("t = Max(gain, gain) y = Add(x, t)"))


def is_right(in_browser, model, **options):
    feed = random_feed(model, spread=1)
    expected = run(model, feed)["y"].ravel()
    try:
        return sqnr(expected, in_browser(model, feed, **options)) > 100
    except RuntimeError:
        return False


@pytest.mark.backend
@pytest.mark.parametrize("name", [PLAIN, NATIVE])
def test_the_imports_differ_where_the_warning_says(name):
    with imported(name) as in_browser:
        sound = {key for key in SOUND if is_right(in_browser, SOUND[key](), only_gpu=True)}
        fast = {key for key in SLOW if is_right(in_browser, SLOW[key](), only_gpu=True)}
        right = {key for key in BROKEN if is_right(in_browser, BROKEN[key]())}
    assert sound == set(SOUND)
    assert (fast, right) == ((set(SLOW), set(BROKEN)) if name == NATIVE else (set(), set()))
