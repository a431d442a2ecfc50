"""Passes that stand for other tools in Olive, and what is said of those without a counterpart."""

import onnx
import pytest

import qwright
from qwright.pipeline.recipes.olive import passes, unsupported
from tests.olive.test_passes import decibels, float32_weights, of_type
from tests.olive.workflows import (
    OUT,
    execute,
    feed,
    network,
    normal,
    notes,
    of,
    on,
    refusal,
    saved,
    steps,
    workflow,
)
from tests.support import assert_same_outputs, operators, parse

PEEPHOLE, QNN = of("OnnxPeepholeOptimizer"), on("QNNExecutionProvider")
COMPILE = of("EPContextBinaryGenerator", provider_options={"soc_model": "60", "vtcm_mb": "8"})


def blocks():
    nodes = [node for node in onnx.load(OUT).graph.node if node.op_type == "MatMulNBits"]
    found = [{attribute.name: attribute.i for attribute in node.attribute} for node in nodes]
    return [(each["bits"], each["block_size"]) for each in found]


def surgery(name, **parameters):
    return of("GraphSurgeries", surgeries=[{"surgeon": name, **parameters}])


def test_a_model_without_the_microsoft_import_runs_with_a_note():
    model = parse(
        "g (float[2,4] x) => (float[2,4] y) { a = Identity(x) y = com.microsoft.Gelu(a) }"
    )
    model.ClearField("opset_import")
    model.opset_import.add(domain="", version=17)
    onnx.save(model, "m.onnx")
    report = qwright.run(saved(workflow(PEEPHOLE | {"fix_com_microsoft_opset": True}))).report
    assert "fix_com_microsoft_opset=true: no import is added" in " ".join(report.notes)
    assert (operators(OUT), report.verification.status) == (["Gelu"], "verified")


def test_keys_that_do_not_shape_the_model():
    said = notes(PEEPHOLE, packaging_config={"type": "Zipfile"}, verbose=True, **{"$schema": "s"})
    assert ("and no package" in said, "verbose" in said, "schema" in said) == (True, True, False)


def test_tuning_a_session_changes_neither_the_model_nor_how_it_is_saved():
    tuning = of("OrtSessionParamsTuning", io_bind=True)
    assert "tunes no session" in " ".join(execute(tuning).notes)
    assert_same_outputs(network(), OUT, [feed()])
    execute(PEEPHOLE | {"save_as_external_data": True}, tuning)
    assert OUT.with_name("model.onnx.data").exists()


@pytest.mark.parametrize(
    ("given", "is_fused"),
    [
        (of("QNNPreprocess"), False),
        (of("QnnPreprocess", fuse_layernorm=True), True),
        (of("OrtTransformersOptimization", model_type="bert"), True),
        (of("OnnxScriptFusion"), True),
    ],
)
def test_fusing(given, is_fused):
    model = parse(
        """g (float[2,8] x) => (float[2,8] y) <float two = {2}, float tiny = {0.00001}> {
        mean = ReduceMean<axes = [-1]>(x)  d = Sub(x, mean)  square = Pow(d, two)
        variance = ReduceMean<axes = [-1]>(square)  v = Add(variance, tiny)  s = Sqrt(v)
        n = Div(d, s)  y = Identity(n)
    }""",
        opset=17,
    )
    onnx.save(model, "m.onnx")
    assert execute(given).verification.status == "verified"
    assert ("LayerNormalization" in operators(OUT)) == is_fused


def test_a_transformer_in_float16_with_int32_inputs():
    options = {"float16": True, "input_int32": True, "force_fp32_nodes": ["fc(1)"]}
    report = execute(of("OrtTransformersOptimization", **options), data="d.npz")
    assert (of_type(6), of_type(10), float32_weights()) == ({"ids"}, set(), {"w1"})
    assert report.verification.outputs[0].sqnr_db > 50
    assert "attention only for the CPU" in " ".join(report.notes)


def test_mixed_precision_keeps_the_logits_and_their_product():
    execute(of("OrtMixedPrecision"), data="d.npz")
    assert (of_type(1), of_type(10), float32_weights()) == ({"logits"}, {"x", "hidden"}, {"w2"})
    assert decibels() > 50


@pytest.mark.parametrize(
    ("own", "formats"),
    [
        ({"fc(1)": {"bits": 8}}, [(8, 32), (4, 32)]),
        ({"fc(1)": {"bits": 4}}, [(4, 32), (4, 32)]),
        (
            {"fc(1)": {"group_size": 16}, "fc(1)0": {"bits": 8, "group_size": 64}},
            [(4, 16), (8, 64)],
        ),
    ],
)
def test_single_nodes_get_their_own_blocks(own, formats):
    execute(of("OnnxKQuantQuantization", customized_weight_config=own))
    assert (blocks(), float32_weights()) == (formats, {"table"})
    assert decibels() > 12


@pytest.mark.parametrize(
    ("given", "operator"),
    [
        (of("IncDynamicQuantization"), "DynamicQuantizeLinear"),
        (of("IncStaticQuantization", recipes={"smooth_quant": True}), "QuantizeLinear"),
        (of("IncQuantization", approach="weight_only"), "MatMulNBits"),
    ],
)
def test_neural_compressor(given, operator):
    execute(given, data="d.npz" if operator == "QuantizeLinear" else None)
    assert operator in operators(OUT)
    assert decibels() > 12


def test_neural_compressors_blocks():
    config = {"bits": 8, "group_size": 64, "scheme": "sym"}
    execute(of("IncQuantization", approach="weight_only", weight_only_config=config))
    assert blocks() == [(8, 64)] * 2


@pytest.mark.parametrize(("opset", "raised"), [(17, 21), (23, 23)])
def test_blocked_products_become_qdq(opset, raised):
    model = network()
    model.opset_import[0].version = opset
    onnx.save(model, "m.onnx")
    execute(of("OnnxMatMul4Quantizer"), of("MatMulNBitsToQDQ"))
    assert (blocks(), operators(OUT).count("DequantizeLinear")) == ([], 2)
    assert onnx.load(OUT).opset_import[0].version == raised
    assert decibels() > 12


def test_surgeons():
    graph = """g (float[2,4] x, float[4,4] w) => (float[2,4] y) <float s = {0.01}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  p = MatMul(d, w)  y = Add(p, b)
    }"""
    onnx.save(parse(graph, weights={"w": normal(4, 4), "b": normal(4)}), "m.onnx")
    execute(surgery("inferShapes"), surgery("GemmToMatMulAdd"))
    graph = onnx.load(OUT).graph
    assert ("p" in {value.name for value in graph.value_info}, len(graph.input)) == (True, 2)
    execute(surgery("RemoveInitializerFromInputs"), surgery("RemoveQDQ"))
    assert (operators(OUT), len(onnx.load(OUT).graph.input)) == (["Gemm"], 1)


@pytest.mark.backend
def test_a_context_binary():
    fixed = of("DynamicToFixedShape", dim_param=["N"], dim_value=[1])
    report = qwright.run(saved(workflow(fixed, COMPILE, **QNN))).report
    assert "EPContext" in operators(OUT)
    assert "provider_options.vtcm_mb" in " ".join(report.notes)


def test_a_model_is_prepared_for_the_compiler_unless_it_was_made_for_it():
    assert steps(COMPILE, **QNN) == [{"command": "optimize", "target": "qnn"}]
    static = of("OnnxStaticQuantization")
    assert [s["command"] for s in steps(static, COMPILE, has_data=True, **QNN)] == ["quantize"]


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (workflow(COMPILE), "compiles only for QNN"),
        (workflow(of("EPContextBinaryGenerator"), **QNN), "no provider_options.soc_model"),
        (workflow(COMPILE, PEEPHOLE, **QNN), "a compiled model is final"),
        (workflow(of("splitmodel")), "neither splits nor joins"),
        (workflow(of("SNPEConversion")), "writes only ONNX"),
        (workflow(surgery("RenameInputs")), 'surgeon="RenameInputs": qwright has no counterpart'),
        (workflow(of("QNNPreprocess", inputs_to_make_channel_last=["x"])), "does not transpose"),
        (workflow(of("OrtTransformersOptimization", use_gqa=True)), "use_gqa=true"),
        (workflow(of("IncStaticQuantization")), "--data"),
        (workflow(PEEPHOLE, input_model=of("CompositeModel")), "each component its own"),
        (
            workflow(of("OnnxKQuantQuantization", customized_weight_config={"a": {"bits": 3}})),
            'node "a", bits=3',
        ),
    ],
)
def test_what_has_no_counterpart_is_refused_with_the_reason(given, said):
    assert said in refusal(given)


def test_no_pass_is_both_taken_and_refused():
    assert not [n for known in passes.PASSES for n in known.names if unsupported.reason_for(n)]
