from dataclasses import replace

import numpy as np
import onnx
import pytest

import qwright
from qwright.targets import TARGETS
from tests import backends
from tests.support import as_proto, fired, operators, parse, random_feed, reasons, run, sqnr

FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
# Each operator, with the shapes of its input and weight for a sum of n terms.
PRODUCTS = {
    "MatMul": lambda n: ((4, n), (n, 32)),
    "Gemm<transB=1>": lambda n: ((4, n), (32, n)),
    "Conv": lambda n: ((1, n // 4, 3, 3), (32, n // 4, 2, 2)),
    "ConvTranspose": lambda n: ((1, n // 4, 3, 3), (n // 4, 32, 2, 2)),
    'Einsum<equation="...k,kn->...n">': lambda n: ((4, n), (n, 32)),
}
NORMS = {"LayerNormalization": "c = Sub(h, mean)", "RMSNormalization": "c = Identity(h)"}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f")


def product(operator, terms):
    x, w = PRODUCTS[operator](terms)
    sizes = ",".join("?" * len(x))
    graph = f"g (float{list(x)} x) => (float[{sizes}] y) {{ y = {operator}(x, w) }}"
    return parse(graph, weights={"w": normal(*w)})


def tied(width):
    graph = """g (int64[1,4] ids) => (float[1,4,40] y) {
        rows = Gather(table, ids)
        w = Transpose(table)
        y = MatMul(rows, w)
    }"""
    return parse(graph, weights={"table": normal(40, width)})


def normalized(centring):
    graph = f"""g (float[4,64] x) => (float[4,64] y) <float two = {{2}}, float eps = {{1e-12}}> {{
        h = MatMul(x, w)
        mean = ReduceMean<axes=[-1]>(h)
        {centring}
        squares = Pow(c, two)
        variance = ReduceMean<axes=[-1]>(squares)
        padded = Add(variance, eps)
        deviation = Sqrt(padded)
        unit = Div(c, deviation)
        y = Mul(unit, gain)
    }}"""
    return parse(graph, opset=11, weights={"w": normal(64, 64), "gain": normal(64)})


def for_gpu(model, to, **options):
    return qwright.quantize(model, target="webgpu", to=to, **{"verify": False} | options)


def type_read_by(result, op_type):
    graph = onnx.shape_inference.infer_shapes(as_proto(result), strict_mode=True).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    return next(types[node.input[0]] for node in graph.node if node.op_type == op_type)


def on_gpu(model, result, feed):
    return sqnr(run(model, feed)["y"], backends.run(result, feed, "webgpu")["y"])


@pytest.mark.parametrize("operator", PRODUCTS)
@pytest.mark.parametrize(("terms", "dtype"), [(256, HALF), (260, FLOAT)])
def test_a_long_sum_runs_in_float32_on_a_halved_weight(operator, terms, dtype):
    result = for_gpu(model := product(operator, terms), "fp16")
    assert type_read_by(result, operator.partition("<")[0]) == dtype
    assert [tensor.data_type for tensor in as_proto(result).graph.initializer] == [HALF]
    assert ("long sum" in reasons(result, "fp16")) == (dtype == FLOAT)
    feed = random_feed(model)
    assert sqnr(run(model, feed)["y"], run(result, feed)["y"]) > 60


def test_a_cpu_keeps_long_sums_in_float16():
    result = qwright.quantize(product("MatMul", 1024), to="fp16", verify=False)
    assert type_read_by(result, "MatMul") == HALF


@pytest.mark.parametrize(("width", "dtype"), [(64, HALF), (512, FLOAT)])
def test_a_tied_table_is_stored_once(width, dtype):
    result = for_gpu(tied(width), "fp16", verify=True)
    assert type_read_by(result, "MatMul") == dtype
    assert [tensor.data_type for tensor in as_proto(result).graph.initializer] == [HALF]


def test_an_operator_that_the_gpu_has_only_in_float32_stays_so():
    model = parse(
        """g (float[2,1,8] x) => (float[2,1,1,8] y) {
        h = MatMul(x, m)
        y = LSTM<hidden_size=8>(h, w, w)
    }""",
        weights={"m": normal(8, 8), "w": normal(1, 32, 8) / 8},
    )
    assert type_read_by(result := for_gpu(model, "fp16"), "LSTM") == FLOAT
    assert "LSTM has no float16 form" in reasons(result, "fp16")
    assert type_read_by(qwright.quantize(model, to="fp16", verify=False), "LSTM") == HALF


@pytest.mark.parametrize("fused", NORMS)
def test_norms_are_fused(fused):
    result = for_gpu(normalized(NORMS[fused]), "fp16", verify=True)
    assert [name for name in operators(result) if name != "Cast"] == ["MatMul", fused]
    assert any("opset was raised" in note for note in result.report.notes)


def test_the_default_format_is_8_bit_blocks():
    result = qwright.quantize(product("MatMul", 64), target="webgpu")
    assert fired(result) == {"int8-blocked": 1}
    assert result.model.graph[0].attributes["accuracy_level"].value == 0


def test_convolutions_get_narrow_weights():
    model = parse(
        """g (float[1,64,1,32] x) => (float[1,64,1,4] y) {
        h = Conv(x, w)
        y = MatMul(h, m)
    }""",
        weights={"w": normal(64, 64, 1, 1), "m": normal(32, 4)},
    )
    report = for_gpu(model, "int8").report
    assert {change.rule for change in report.changes} == {"int8-weight", "int8-blocked"}
    assert report.after.bytes < 0.35 * report.before.bytes
    assert all("onnxruntime-web" in text for text in report.warnings)


@pytest.mark.parametrize(("rows", "warns"), [(2**15, False), (2**15 + 1, True)])
def test_a_tensor_over_the_largest_buffer_is_named(rows, warns):
    model = parse(f"g (float[{rows},1024] x) => (float[{rows},1024] y) {{ y = Relu(x) }}")
    found = qwright.optimize(model, target="webgpu", verify=False).report.warnings
    assert any("buffer over 128 MiB" in text and "'x'" in text for text in found) == warns


@pytest.mark.parametrize(("limit", "warns"), [(20_000, False), (10_000, True)])
def test_a_file_over_the_limit_gets_a_warning(limit, warns, monkeypatch):
    monkeypatch.setitem(TARGETS, "webgpu", replace(TARGETS["webgpu"], largest_file=limit))
    found = for_gpu(product("MatMul", 256), "fp16").report.warnings
    assert any("refuse a file" in text for text in found) == warns


@pytest.mark.backend
@pytest.mark.parametrize("operator", PRODUCTS)
def test_the_gpu_rounds_a_running_sum(operator):
    feed = random_feed(model := product(operator, 1024), spread=1)
    assert on_gpu(model, qwright.quantize(model, to="fp16", verify=False), feed) < 60
    assert on_gpu(model, for_gpu(model, "fp16"), feed) > 65


@pytest.mark.backend
@pytest.mark.parametrize("fused", NORMS)
def test_norms_run_on_the_gpu(fused):
    model = normalized(NORMS[fused])
    assert on_gpu(model, for_gpu(model, "fp16"), random_feed(model)) > 50


@pytest.mark.backend
@pytest.mark.parametrize("width", [64, 72])  # two blocks, and three with the last part empty
@pytest.mark.parametrize("tie", [True, False])
@pytest.mark.parametrize("to", ["int8", "int4", "int2", "int4,fp16"])
def test_blocks_give_the_same_numbers_on_the_gpu(to, tie, width):
    model = tied(width)
    if not tie:
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(40, width), "own"))
        model.graph.node[1].input[0] = "own"
    result = for_gpu(model, to)
    assert {"MatMulNBits", "GatherBlockQuantized"} <= set(operators(result))
    assert not backends.on_cpu(backends.session(result, "webgpu"))
    assert on_gpu(result, result, {"ids": np.array([[0, 7, 39, -2]])}) > (50 if "," in to else 100)
