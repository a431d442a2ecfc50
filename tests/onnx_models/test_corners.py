"""Valid models that are unlike what exporters write. Each must be right without verification."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import qwright
from qwright.report import NothingToDo
from qwright.runtime.session import Session
from qwright.verification.checking import loading
from tests import support
from tests.support import as_proto, assert_same_outputs, operators, parse

NORMAL = np.random.default_rng(0).standard_normal


def assert_close_by_reference(before, after, tolerance):
    """ONNX Runtime does not have opset 29 yet."""
    onnx.checker.check_model(as_proto(after), full_check=True)
    feed = support.random_feed(before)
    (wanted,), (found,) = (ReferenceEvaluator(as_proto(m)).run(None, feed) for m in (before, after))
    assert found.shape == wanted.shape and support.sqnr(wanted, found) > tolerance


@pytest.mark.parametrize(("a", "y"), [("2,8,3", "2,3,4"), ("8,3", "3,4"), ("2,2,8,3", "2,2,3,4")])
def test_a_batched_gemm_is_quantized(a, y):
    graph = f"g (float[{a}] a) => (float[{y}] y) {{ y = Gemm<transA = 1>(a, b) }}"
    model = parse(graph, opset=29, ir_version=14, weights={"b": NORMAL((8, 4), "f")})
    result = qwright.quantize(model, verify=False)
    assert "MatMulInteger" in operators(result)
    assert_close_by_reference(model, result, 30)


@pytest.mark.parametrize(
    ("tail", "shape", "left"),
    [
        ("Mul(p, s)", (4,), ["Gemm"]),
        ("Mul(p, s)", (4, 1), ["Gemm", "Mul"]),
        ("BatchNormalization(p, s, s, s, s)", (4,), ["Gemm", "BatchNormalization"]),
    ],
)
def test_a_batched_gemm_has_its_channels_last(tail, shape, left):
    graph = f"g (float[2,4,8] a) => (float[2,4,4] y) {{ p = Gemm(a, b) y = {tail} }}"
    weights = {"b": NORMAL((8, 4), "f"), "s": np.arange(1, 5, dtype="f").reshape(shape)}
    model = parse(graph, opset=29, ir_version=14, weights=weights)
    result = qwright.optimize(model, verify=False)
    assert operators(result) == left
    assert_close_by_reference(model, result, 100)


def outputs(model):
    found = Session(as_proto(model).SerializeToString(), optimized=False).run({})
    return {name: value.tolist() for name, value in found.items()}


@pytest.mark.parametrize(("name", "number"), [("int4", 22), ("uint4", 21), ("int2", 26)])
def test_a_folded_output_of_a_type_without_identity(name, number):
    graph = f"g () => ({name}[2] y) <float[2] x = {{0, 1}}> {{ y = Cast<to = {number}>(x) }}"
    result = qwright.optimize(model := parse(graph, opset=25, ir_version=13), verify=False)
    assert operators(result) == []
    assert outputs(result) == outputs(model) == {"y": [0, 1]}


def test_equal_outputs_of_a_type_without_identity_stay_apart():
    graph = "g (float[2] x) => (T[2] y, T[2] z) { y = Cast<to = N>(x) z = Cast<to = N>(x) }"
    for name, number, second in (("int4", "22", "Cast"), ("int8", "3", "Identity")):
        model = parse(graph.replace("T", name).replace("N", number))
        assert operators(qwright.optimize(model)) == ["Cast", second]


def test_a_model_without_standard_operators_gains_their_import():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["ai.onnx.ml" : 1]>
        g () => (float[2] y) <float[2] x = {0, 2}> {
        y = ai.onnx.ml.Binarizer<threshold=1.0>(x) }""")
    result = qwright.optimize(model, verify=False)
    assert operators(result) == ["Identity"]
    assert qwright.optimize(model, opset=21).model.opset_imports[""] == 21
    assert_same_outputs(model, result)


@pytest.mark.parametrize(("width", "first"), [(2, "DequantizeLinear"), (3, "MaxPool")])
def test_a_dq_does_not_cross_a_window_of_padding(width, first):
    graph = f"""g (uint8[1,1,{width}] x) => (float[1,1,?] y) <float s = {{0.1}}, uint8 z = {{5}}> {{
        a = DequantizeLinear(x, s, z)
        y = MaxPool<kernel_shape=[2], dilations=[3], pads=[1,1]>(a) }}"""
    result = qwright.optimize(model := parse(graph, opset=17), verify=False)
    assert operators(result)[0] == first
    assert ("only padding" in support.reasons(result, "sink-dequantize")) == (width == 2)
    assert_same_outputs(model, result)


CEILING = "kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1"


@pytest.mark.parametrize(
    ("body", "dtype", "old", "new"),
    [
        *(
            (f"{name}{axis}(x)", "float", old, new)
            for name in ("Softmax", "LogSoftmax", "Hardmax")
            for axis in ("", "<axis=1>", "<axis=-2>")
            for old, new in ((13, 12), (13, 9), (12, 13))
        ),
        ("GroupNormalization<num_groups=2>(x, pair, pair)", "float", 18, 21),
        ("Resize(x, smaller)", "float", 10, 13),
        ("Resize(x, mixed)", "float", 10, 19),
        ("Clip<min=0.5>(x)", "float16", 9, 13),
        ("Clip<max=0.5>(x)", "float16", 9, 13),
        ("Pad<pads=[0,0,1,1,0,0,1,1], value=2.0>(x)", "double", 9, 13),
        (f"MaxPool<{CEILING}>(x)", "float", 12, 22),
        (f"AveragePool<{CEILING}>(x)", "float", 11, 22),
    ],
)
def test_an_operator_keeps_its_meaning_at_another_opset(body, dtype, old, new):
    constants = {"pair": [1, 2], "smaller": [1, 1, 0.7, 0.6], "mixed": [1, 1, 1.7, 0.6]}
    weights = {name: np.array(x, "f") for name, x in constants.items() if name in body}
    graph = f"g ({dtype}[2,4,3,5] x) => ({dtype}[?,?,?,?] y) {{ y = {body} }}"
    model = parse(graph, opset=old, weights=weights)
    assert_same_outputs(model, qwright.optimize(model, opset=new, verify=False), min_sqnr=100)


def test_a_softmax_of_unknown_rank_is_not_converted():
    graph = "g (float[2] x) => (float[2] y) { a = custom.Op(x)  y = Softmax<axis=0>(a) }"
    with pytest.raises(qwright.InputError, match="Softmax node 'y' changes its meaning"):
        qwright.optimize(parse(graph, opset=13), opset=12)


MAX = "g (T[3] a, T[3] b) => (T[3] y) { y = Max(a, b) }"


def test_check_asks_the_runtime():
    report = qwright.check(parse(MAX.replace("T", "int16"), opset=13))
    assert report.check.verdict == "fails" and "Max" in report.verification.failure
    assert qwright.check(parse(MAX.replace("T", "int32"), opset=13)).check.verdict == "whole"
    assert qwright.check(parse(MAX.replace("T", "int16")), target="onnx").check.verdict == "whole"


def test_check_hands_the_runtime_no_big_weight(monkeypatch):
    sizes = []

    def session(path, **options):
        sizes.append(sum(file.stat().st_size for file in path.parent.iterdir()))
        return Session(path, **options)

    monkeypatch.setattr(loading, "Session", session)
    graph = "g (float[1,512] x) => (float[1,512] y) { y = MatMul(x, w) }"
    model = parse(graph, weights={"w": np.ones((512, 512), "f")})
    assert qwright.check(model).check.verdict == "whole"
    assert 0 < max(sizes) < 1000


@pytest.mark.parametrize("work", ["Tanh(x)", "local.f(x)"])
def test_qnn_says_why_the_work_inside_an_if_stays_in_float(work):
    graph = f"""g (float[2] x, bool c) => (float[2] y) {{
        y = If(c) <then_branch = t () => (float[2] a) {{ a = {work} }},
                   else_branch = e () => (float[2] b) {{ b = Relu(x) }}> }}
        <domain: "local", opset_import: ["" : 21]> f (v) => (w) {{ w = Tanh(v) }}"""
    data = [{"x": NORMAL(2, "f"), "c": np.array(True)} for _ in range(4)]
    with pytest.raises(NothingToDo, match=r"In 2 nodes, .* inside an If"):
        qwright.quantize(parse(graph), target="qnn", data=data)
