"""A name in the user's model selects its layer, whatever the rules have made of the node."""

import json
import re

import numpy as np
import onnx
import pytest

import qwright
from tests.support import as_proto, operators, parse

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.standard_normal((32, 32), "f") / 4 for name in ("w1", "w2")}
WEIGHTS |= {name: RNG.uniform(1, 2, 32).astype("f") for name in ("b1", "gain")}
FUNCTION = """<domain: "local", opset_import: ["" : 21]>
    dense (v, w) => (u) { [inner] u = MatMul(v, w) }"""
FIRST_LAYERS = {
    "fused": "[fc1] p = MatMul(x, w1)  [bias] h = Add(p, b1)",
    "fused twice": "[fc1] p = MatMul(x, w1)  [bias] s = Add(p, b1)  [scale] h = Mul(s, gain)",
    "normalized": "[fc1] p = Gemm(x, w1)  [bias] h = BatchNormalization(p, gain, b1, b1, gain)",
    "transposed": "t = Transpose(w1)  [fc1] p = MatMul(x, t)  h = Identity(p)",
    "merged": "o = MatMul(x, w1)  [fc1] p = MatMul(x, w1)  h = Add(o, p)",
    "inlined": """yes = Constant<value = bool {1}>()
        h = If(yes) <then_branch = t () => (float[N,32] p) { [fc1] p = MatMul(x, w1) },
                     else_branch = e () => (float[N,32] o) { o = Neg(x) }>""",
    "called": "[fc1] p = local.dense(x, w1)  h = Neg(p)",
}


def network(kind):
    graph = f"""g (float[N,32] x) => (float[N,32] y) {{
        {FIRST_LAYERS[kind]}  r = Tanh(h)  [fc2] y = MatMul(r, w2) }}"""
    return parse(graph + FUNCTION * (kind == "called"), weights=WEIGHTS)


def products(model):
    return [name for name in operators(model) if name in ("Gemm", "MatMul", "MatMulInteger")]


def assert_only_the_first_is_kept(result):
    assert [name == "MatMulInteger" for name in products(result)] == [False, True]


@pytest.mark.parametrize("name", ["fc1", "p", "w1"])
@pytest.mark.parametrize("kind", FIRST_LAYERS)
def test_after_optimize_and_a_file(kind, name, tmp_path):
    qwright.optimize(network(kind), path := tmp_path / "optimized.onnx", verify=False)
    result = qwright.quantize(path, keep=f"^{name}$", verify=False)
    assert_only_the_first_is_kept(result)
    assert not any("matches no layer" in warning for warning in result.report.warnings)


@pytest.mark.parametrize("name", ["fc1", "bias", "gain"])
def test_within_quantize(name):
    data = [{"x": RNG.standard_normal((4, 32), "f")} for _ in range(4)]
    options = {"data": data, "ranges": "dynamic", "verify": False}
    result = qwright.quantize(network("normalized"), keep=f"^{name}$", **options)
    assert "BatchNormalization" not in operators(result)
    assert_only_the_first_is_kept(result)


def test_a_call_that_a_change_of_opset_has_inlined():
    converted = qwright.optimize(network("called"), opset=23, verify=False).model
    for name in ("fc1", "inner"):
        assert_only_the_first_is_kept(qwright.quantize(converted, keep=f"^{name}$", verify=False))


def test_a_product_keeps_its_operator_and_takes_no_other():
    fused = as_proto(qwright.optimize(network("fused"), verify=False))
    with pytest.raises(qwright.InputError, match="In 2 layers"):
        qwright.quantize(fused, keep="^MatMul$", verify=False)
    result = qwright.quantize(fused, keep="^Add$", verify=False)
    assert products(result) == ["MatMulInteger"] * 2


def test_the_output_that_a_step_has_renamed():
    halves = qwright.quantize(network("fused"), to="fp16", verify=False).model
    for model in (halves, qwright.cast_io(network("fused"), source="float32", to="float16").model):
        result = qwright.quantize(model, keep="^y$", verify=False)
        assert products(result) == ["MatMulInteger", "MatMul"]


@pytest.mark.parametrize("kind", ["fused", "fused twice"])
def test_an_olive_workflow(kind, tmp_path):
    onnx.save(network(kind), model := tmp_path / "m.onnx")
    workflow = {
        "input_model": {"type": "ONNXModel", "model_path": str(model)},
        "passes": {
            "simplify": {"type": "OnnxPeepholeOptimizer"},
            "quantize": {"type": "OnnxDynamicQuantization", "nodes_to_exclude": ["fc1"]},
        },
        "output_dir": str(tmp_path / "out"),
    }
    (path := tmp_path / "workflow.json").write_text(json.dumps(workflow))
    report = qwright.run(path).report
    assert "fuse-gemm" in {change.rule for change in report.changes}
    assert products(tmp_path / "out" / "model.onnx") == ["Gemm", "MatMulInteger"]
    assert not re.search("matches no layer", " ".join(report.warnings))
