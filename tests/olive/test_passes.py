"""Each pass, from the workflow's file to the model that it writes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.pipeline.recipes.olive.steps import NEWEST_OPSET
from tests.olive.workflows import OUT, decoder, execute, feed, network, of, on, saved, workflow
from tests.support import assert_same_outputs, operators, parse, random_feed, run, sqnr


def interface():
    graph = onnx.load(OUT).graph
    return {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}


def of_type(code):
    return {name for name, declared in interface().items() if declared.elem_type == code}


def shapes():
    return {
        name: [dim.dim_param or dim.dim_value for dim in declared.shape.dim]
        for name, declared in interface().items()
    }


def float32_weights():
    weights = onnx.load(OUT).graph.initializer
    return {w.name for w in weights if w.data_type == 1 and list(w.dims) == [64, 64]}


def decibels():
    given = feed()
    if "x" in of_type(10):
        given["x"] = given["x"].astype(np.float16)
    return sqnr(run(network(), feed())["logits"], run(OUT, given)["logits"])


@pytest.mark.parametrize("kind", ["OnnxIOFloat16ToFloat32", "onnxiodatatypeconverter"])
def test_logits_become_float32_and_the_cache_stays(kind):
    report = execute(of(kind), model="half.onnx", **on("WebGpuExecutionProvider"))
    assert (of_type(1), of_type(10)) == ({"lm_logits"}, {"x", "past", "now"})
    given = random_feed(decoder())
    before, after = (run(model, given)["lm_logits"] for model in (decoder(), OUT))
    np.testing.assert_allclose(after, before, rtol=2**-10)
    assert report.verification.status == "verified"


@pytest.mark.parametrize("pattern", [None, ""])
def test_no_pattern_means_every_name(pattern):
    execute(of("OnnxIODataTypeConverter", name_pattern=pattern), model="half.onnx")
    assert not of_type(10)


def test_other_types_are_cast():
    cast = of("OnnxIODataTypeConverter", name_pattern="ds$", source_dtype="7", target_dtype=6)
    execute(cast, data="d.npz")
    assert of_type(6) == {"ids"}


@pytest.mark.parametrize(
    ("options", "said"), [({}, "did nothing"), ({"target_dtype": 10}, "nothing is cast")]
)
def test_nothing_to_cast_still_writes_the_model(options, said):
    report = execute(of("OnnxIODataTypeConverter", **options))
    assert said in " ".join(report.warnings + report.notes)
    assert_same_outputs(network(), OUT, [feed()])


@pytest.mark.parametrize(
    ("options", "halved"),
    [
        ({}, {"x", "logits", "hidden"}),
        ({"keep_io_types": True}, set()),
        ({"keep_io_types": ["logits", "hid"]}, {"x", "hidden"}),
    ],
)
def test_float16_changes_the_interface_unless_it_is_kept(options, halved):
    execute(of("OnnxFloatToFloat16", **options), data="d.npz")
    assert (of_type(10), float32_weights()) == (halved, set())
    assert decibels() > 50


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"op_block_list": ["MatMul", "Softmax"]}, {"w1", "w2"}),
        ({"node_block_list": ["fc(1)"]}, {"w1"}),
        ({"op_include_list": ["MatMul"]}, {"table"}),
        ({"node_include_list": ["fc(1)"]}, {"table", "w2"}),
    ],
)
def test_float16_lists(options, kept):
    report = execute(of("OnnxFloatToFloat16", keep_io_types=True, **options), data="d.npz")
    assert float32_weights() == kept
    assert not [warning for warning in report.warnings if "--keep" in warning]


@pytest.mark.parametrize(
    ("given", "left"),
    [
        (of("OnnxPeepholeOptimizer"), ["Reshape"]),
        (of("OnnxModelOptimizer"), ["Reshape"]),
        (of("OnnxQuantizationPreprocess"), ["Reshape"]),
        (of("OnnxPeepholeOptimizer", fuse_reshape_operations=False), ["Reshape"] * 2),
        (of("OnnxQuantizationPreprocess", skip_optimization=True), ["Identity", *["Reshape"] * 2]),
    ],
)
def test_simplifying(given, left):
    model = parse("""g (float[2,6] x) => (float[12] y) <int64[2] s = {3,4}, int64[1] t = {-1}> {
        a = Identity(x)  b = Reshape(a, s)  y = Reshape(b, t)
    }""")
    onnx.save(model, "m.onnx")
    execute(given)
    assert operators(OUT) == left
    assert_same_outputs(model, OUT)


@pytest.mark.parametrize(("options", "opset"), [({"target_opset": 19}, 19), ({}, NEWEST_OPSET)])
def test_opset(options, opset):
    execute(of("OnnxOpVersionConversion", **options))
    assert onnx.load(OUT).opset_import[0].version == opset
    assert decibels() > 100


def test_named_dims_are_fixed_and_an_absent_one_is_a_warning():
    report = execute(of("DynamicToFixedShape", dim_param=["N", "seq"], dim_value=[5, 128]))
    assert shapes() == {"x": [5, 64], "ids": [5], "logits": [5, 64], "hidden": [5, 64]}
    assert "'seq'" in report.warnings[0]
    assert_same_outputs(network(), OUT, [feed()])


def test_an_input_gets_its_whole_shape():
    model = parse(
        "g (float[N,3,?,W,V] x, float[N,1,1,1,1] z) => (float[N,3,?,?,?] y) {y = Add(x, z)}"
    )
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[3].dim_value, dims[4].dim_param = -1, "?"
    onnx.save(model, "m.onnx")
    execute(of("DynamicToFixedShape", input_name=["x"], input_shape=[[2, 3, 4, 5, 6]]))
    assert shapes() == {"x": [2, 3, 4, 5, 6], "z": [2, 1, 1, 1, 1], "y": [2, 3, 4, 5, 6]}


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (of("OnnxDynamicQuantization"), set()),
        (of("OnnxQuantization", quant_mode="dynamic", weight_type="QUInt8"), set()),
        (of("OnnxDynamicQuantization", op_types_to_quantize=["MatMul"]), {"table"}),
        (of("OnnxDynamicQuantization", op_types_to_exclude=["Gather"]), {"table"}),
        (of("OnnxDynamicQuantization", nodes_to_exclude=["fc(1)"]), {"w1"}),
        (of("OnnxDynamicQuantization", nodes_to_quantize=["fc(1)"]), {"table", "w2"}),
    ],
)
def test_dynamic_int8(given, kept):
    report = execute(given)
    assert (float32_weights(), report.warnings) == (kept, [])
    assert "DynamicQuantizeLinear" in operators(OUT)
    assert decibels() > 30


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({}, np.uint8),
        ({"activation_type": "QInt8"}, np.int8),
        ({"activation_type": "uint16"}, np.uint16),
    ],
)
def test_static_int8_takes_data_for_a_script_that_never_runs(options, codes):
    Path("loader.py").write_text("open('ran', 'w')")
    configs = [{"name": "calib", "user_script": "loader.py"}]
    given = of("OnnxQuantization", data_config="calib", **options)
    report = execute(given, data="d.npz", data_configs=configs)
    graph = onnx.load(OUT).graph
    points = {node.input[2] for node in graph.node if node.op_type == "QuantizeLinear"}
    found = {onnx.numpy_helper.to_array(t).dtype for t in graph.initializer if t.name in points}
    assert found == {np.dtype(codes)}
    assert "DynamicQuantizeLinear" not in operators(OUT)
    assert decibels() > 25
    assert 'data_config="calib": --data stands in' in " ".join(report.notes)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("given", "bits", "size", "is_symmetric", "kept"),
    [
        (of("OnnxMatMul4Quantizer"), 4, 32, True, {"table"}),
        (of("OnnxMatMul4Quantizer", nodes_to_include=["lookup"]), 4, 32, True, set()),
        (of("OnnxMatMul4Quantizer", op_types_to_quantize=["MatMul", "Gather"]), 4, 32, True, set()),
        (of("OnnxMatMul4Quantizer", block_size=16, is_symmetric=False), 4, 16, False, {"table"}),
        (of("OnnxBlockWiseRtnQuantization", block_size=64, bits=8), 8, 64, True, set()),
        (
            of("OnnxHqqQuantization", block_size=32, nodes_to_include=["fc(1)"]),
            4,
            32,
            False,
            {"table", "w2"},
        ),
        (of("OnnxKQuantQuantization", nodes_to_exclude=["fc(1)"]), 4, 32, False, {"table", "w1"}),
    ],
)
def test_blocked_weights(given, bits, size, is_symmetric, kept):
    report = execute(given, **on("CUDAExecutionProvider"))
    product = next(node for node in onnx.load(OUT).graph.node if node.op_type == "MatMulNBits")
    found = {attribute.name: attribute.i for attribute in product.attribute}
    assert (found["bits"], found["block_size"], found.get("accuracy_level", 0)) == (bits, size, 0)
    assert (len(product.input) == 3, float32_weights()) == (is_symmetric, kept)
    assert not [warning for warning in report.warnings if "--keep" in warning]
    assert decibels() > 3 * bits


def test_a_ruined_result_is_repaired_unless_verification_is_off():
    name = saved(workflow(of("OnnxBlockWiseRtnQuantization", block_size=16, bits=2)))
    report = qwright.run(name, data="d.npz").report
    assert "under 90%" in report.search.repairs and report.verification.task.loss < 0.01
    qwright.run(name, verify=False)
    assert (operators(OUT).count("MatMulNBits"), float32_weights()) == (2, {"table"})


def test_a_quantizing_pass_with_nothing_to_convert_is_an_error():
    with pytest.raises(qwright.InputError, match="nothing to quantize"):
        execute(of("OnnxDynamicQuantization"), model="half.onnx")
    assert not OUT.exists()


def test_a_chain_for_the_browser():
    chain = of("OnnxPeepholeOptimizer"), of("OnnxMatMul4Quantizer"), of("OnnxFloatToFloat16")
    execute(*chain, of("OnnxIOFloat16ToFloat32"))
    assert (of_type(1), of_type(10), float32_weights()) == ({"logits"}, {"x", "hidden"}, set())
    assert operators(OUT).count("MatMulNBits") == 2
    assert decibels() > 12


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ({}, []),
        ({"external_data_name": "w.bin"}, []),
        ({"save_as_external_data": True}, ["model.onnx.data"]),
        ({"save_as_external_data": True, "external_data_name": "w.bin"}, ["w.bin"]),
        ({"save_as_external_data": True, "size_threshold": 20_000}, []),
        (
            {"save_as_external_data": True, "all_tensors_to_one_file": False},
            [f"model.onnx.data.{number}" for number in range(3)],
        ),
    ],
)
def test_the_last_pass_says_how_weights_are_saved(options, files):
    onnx.save(network(), "m.onnx", save_as_external_data=True, location="weights")
    first = of("OnnxPeepholeOptimizer", save_as_external_data=True, external_data_name="first")
    report = execute(first, of("OnnxPeepholeOptimizer", **options))
    assert sorted(path.name for path in OUT.parent.iterdir()) == ["model.onnx", *files]
    assert "only the last pass's way of saving counts" in " ".join(report.notes)
    assert_same_outputs(network(), OUT, [feed()])


def test_the_command_line():
    name = saved(workflow(of("OnnxStaticQuantization", data_config="calib", per_channel=False)))
    refused = CliRunner().invoke(app, ["run", name])
    assert (refused.exit_code, refused.stderr.count("\n")) == (2, 1)
    assert "give samples with --data" in refused.stderr
    assert not OUT.parent.exists()
    done = CliRunner().invoke(app, ["run", name, "--data", "d.npz", "--json"])
    assert done.exit_code == 0
    assert "per_channel=false" in " ".join(json.loads(done.stdout)["notes"])
    assert decibels() > 25
