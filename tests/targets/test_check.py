"""`check` as its user sees it. No back end is needed."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.graph.weights import StoredTensor
from tests.support import parse
from tests.targets.graphs import GELU, QUANTIZED_GELU, TWO_ISLANDS
from tests.targets.qnn_edges import plain, unit
from tests.targets.specimens import fed, model_of, stored

FLOAT_BIAS = unit("Conv").given(2, stored(4, codes="none"))


def checked(graph, target="qnn", **options):
    model = parse(graph) if isinstance(graph, str) else graph
    return qwright.check(model, target=target, **options).check


def problems(found):
    return [(p.effect, p.operator, len(p.nodes)) for p in (*found.findings, *found.fallbacks)]


def command(model, folder, *options):
    onnx.save(model, path := folder / "model.onnx")
    return CliRunner().invoke(app, ["check", str(path), *options])


def test_contents():
    weight_only = plain("MatMul").given(1, stored(8, 8, codes="int8"))
    found = checked(model_of([unit("MatMul"), weight_only, plain("MatMul"), plain("Conv")]), "cpu")
    assert found.bytes_by_type == {"float32": 4 * (64 + 144 + 4), "int8": 130, "uint8": 2}
    assert found.multiply_adds == 3 * 4 * 8 * 8 + 4 * 6 * 6 * 36
    assert found.quantized_share == found.weight_only_share == 256 / found.multiply_adds


def test_equal_fallbacks_are_grouped_and_cut_the_model():
    found = checked(TWO_ISLANDS)
    assert (found.verdict, found.partitions) == ("split", [2, 1])
    assert [(p.operator, p.nodes) for p in found.fallbacks] == [("Acos", ["one", "two"])]
    assert checked(TWO_ISLANDS, "cpu").verdict == "whole"


def test_a_dynamic_dim_names_the_option_that_mends_it():
    graph = "g (float[batch,4] x) => (float[batch,4] y) { y = Relu(x) }"
    (problem,) = checked(graph).fallbacks
    assert problem.mend == "qwright optimize --target qnn --dim batch=N"
    assert checked(graph, dim={"batch": 1}).verdict == "whole"


def test_what_the_runtime_folds_does_not_fall_back():
    found = checked("""g (float[2,4] x) => (float[2,4] y) <float c = {0.5}> {
        a = Acos(x)  s = Shape(a)  k = Acos(c)  e = Expand(k, s)
        i = Identity(x)  y = Add(i, e) }""")
    assert (found.verdict, found.nodes) == ("whole", 1)


def test_erf_runs_only_within_a_gelu():
    assert problems(checked(GELU)) == []
    for graph in (QUANTIZED_GELU, GELU.replace("{0.5}", "{0.7}")):
        assert problems(checked(graph)) == [("falls-back", "Erf", 1)]


def test_a_unit_falls_back_with_its_quantizers():
    found = checked(model_of([unit("LayerNormalization").given(1, stored(8, codes="int8"))]))
    assert {operator: count for _, operator, count in problems(found)} == {
        "LayerNormalization": 1,
        "DequantizeLinear": 2,
        "QuantizeLinear": 1,
    }


def test_a_shared_dq_is_judged_for_the_reader_that_is_no_unit():
    graph = """g (uint8[4,2] x, float[4,2] v) => (uint8[4,2] y, float[4,2] t)
        <float s = {0.1}, uint8 z = {0}, int8[2,2] w = {1, 2, 3, 4}, float[2] ws = {0.1, 0.2}> {
        d = DequantizeLinear(x, s, z)  k = DequantizeLinear(w, ws)
        p = MatMul(d, k)  y = QuantizeLinear(p, s, z)  t = MatMul(v, OTHER) }"""
    assert problems(checked(graph.replace("MatMul(v, OTHER)", "Tanh(v)"))) == []
    assert problems(checked(graph.replace("OTHER", "k"))) == [("falls-back", "DequantizeLinear", 1)]


def test_subgraphs_and_functions_are_looked_into():
    found = checked("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] a) { a = local.f(x) },
                   else_branch = e () => (float[2] b) { b = Relu(x) }> }
        <domain: "local", opset_import: ["" : 21]> f (v) => (w) { w = Acos(v) }""")
    assert {problem.operator for problem in found.fallbacks} == {"If", "Acos"}


@pytest.mark.parametrize(("scale", "verdict"), [(0, "wrong"), (1e30, "wrong"), (1e-9, "whole")])
def test_scales(scale, verdict):
    assert checked(model_of([unit("Sigmoid").but(output_scale=scale)]), "cpu").verdict == verdict


@pytest.mark.parametrize(("constant", "effect"), [(2**31 - 1, "risky"), (2**31, "wrong")])
def test_int64_arithmetic(constant, effect):
    graph = f"g (int64[2] x) => (int64[2] y) <int64 c = {{{constant}}}> {{ y = Add(x, c) }}"
    assert checked(graph).findings[0].effect == effect
    assert checked(graph, "cpu").findings == []


def test_a_broken_unit_is_slow():
    model = model_of([unit("Add").given(1, fed(8, codes="none")), unit("Add")])
    assert problems(checked(model)) == [("slow", "Add", 1)]


def test_a_custom_operator_is_flagged():
    graph = "g (float[2] x) => (float[2] y) { y = custom.Op(x) }"
    assert problems(checked(graph, "cpu")) == [("risky", "custom.Op", 1)]


def test_no_big_weight_is_read(tmp_path, monkeypatch):
    weights = {"w": np.ones((512, 512), np.float32)}
    model = parse("g (float[1,512] x) => (float[1,512] y) { y = MatMul(x, w) }", weights=weights)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    for way in ("numpy", "tobytes", "__array__"):
        monkeypatch.setattr(StoredTensor, way, lambda *_: pytest.fail("a weight was read"))
    assert checked(path).bytes_by_type == {"float32": 2**20}


def test_exit_statuses(tmp_path):
    split, qnn = parse(TWO_ISLANDS), ("--target", "qnn")
    assert command(split, tmp_path, *qnn).exit_code == 0
    assert command(split, tmp_path, *qnn, "--strict").exit_code == 1
    assert command(split, tmp_path, "--strict").exit_code == 0
    assert command(split, tmp_path, "--target", "npu").exit_code == 2
    assert command(model_of([FLOAT_BIAS]), tmp_path, *qnn).exit_code == 1


def test_views(tmp_path):
    model = model_of([FLOAT_BIAS])
    model.graph.node[-2].name = "[red]\x1b"
    shown = command(model, tmp_path, "--target", "qnn").stdout
    assert "wrong: 1 Conv: a float bias" in shown and "([red]\\x1b)" in shown
    assert "mend: qwright optimize --target qnn" in shown
    report = json.loads(command(model, tmp_path, "--target", "qnn", "--json").stdout)
    assert (report["check"]["verdict"], report["verification"]["status"]) == ("wrong", "failed")
    quiet = command(parse(TWO_ISLANDS), tmp_path, "--target", "qnn", "-q")
    assert not quiet.stdout and "the CPU is left 2 nodes (Acos)" in quiet.stderr


def test_the_mending_command_mends():
    report = qwright.optimize(model_of([FLOAT_BIAS]), target="qnn").report
    assert (report.check.verdict, problems(report.check)) == ("whole", [])


def test_a_result_is_checked_for_a_target_that_partitions():
    report = qwright.optimize(parse(TWO_ISLANDS), target="qnn").report
    assert report.check.verdict == "split"
    assert any("the CPU is left 2 nodes" in warning for warning in report.warnings)
    assert qwright.optimize(parse(TWO_ISLANDS), target="cpu").report.check is None


def test_a_result_that_would_be_wrong_is_not_written(tmp_path):
    model = parse("g (int64[2] x) => (int64[2] y) <int64 c = {5000000000}> { y = Add(x, c) }")
    with pytest.raises(qwright.VerificationError, match="would be wrong on qnn"):
        qwright.optimize(model, out := tmp_path / "out.onnx", target="qnn")
    assert not out.exists()
    assert qwright.optimize(model, target="qnn", verify=False).report.check.verdict == "wrong"
