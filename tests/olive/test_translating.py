"""The spellings of a workflow, its paths, and what is noted or refused."""

import copy
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qwright
from qwright.pipeline.recipes.olive import translate
from qwright.pipeline.recipes.olive.outline import outline_of
from qwright.pipeline.recipes.olive.passes import EXTERNAL_DATA, PASSES
from qwright.pipeline.recipes.olive.paths import INPUT_MODEL
from qwright.pipeline.recipes.olive.steps import LAYERS
from qwright.pipeline.recipes.olive.systems import TARGET_FOR
from qwright.pipeline.recipes.olive.workflow import WORKFLOW
from qwright.quantization.operators import SPECS
from qwright.targets import TARGETS
from tests.olive.workflows import OUT, network, notes, of, on, refusal, saved, steps, workflow
from tests.support import operators, parse

PEEPHOLE, DYNAMIC = of("OnnxPeepholeOptimizer"), of("OnnxDynamicQuantization")


def recipe(given):
    return translate(given, Path(), has_data=False)[0]


def test_an_old_workflow_means_what_a_new_one_does():
    old = {
        "input_model": {"type": "onnxmodel", "config": {"model_path": "m.onnx"}},
        "systems": {"s": {"type": "LocalSystem", "config": {"accelerators": ["CPU"]}}},
        "passes": {
            "q": {
                "type": "ONNXQUANTIZATION",
                "disable_search": True,
                "config": {"quant_mode": "dynamic", "weight_type": "QInt8", "reduce_range": "true"},
            },
            "unused": {"type": "OrtPerfTuning"},
            "o": {"type": "OnnxModelOptimizer", "config": None},
        },
        "pass_flows": [["o", "q"]],
        "engine": {
            "target": "s",
            "search_strategy": False,
            "output_dir": "out",
            "output_name": "x",
        },
    }
    unchanged = copy.deepcopy(old)
    new = workflow(
        [PEEPHOLE, DYNAMIC], DYNAMIC | {"reduce_range": True, "precision": "DEFAULT_VALUE"}
    )
    assert recipe(old) == recipe(new)
    assert old == unchanged
    said = " ".join(qwright.run(saved(old)).report.notes)
    assert 'output_name="x": only the last model' in said
    assert 'pass "unused": this is in no flow' in said
    assert "MatMulInteger" in operators(OUT)


@pytest.mark.parametrize(
    "keys",
    [
        {"model_path": "one"},
        {"model_path": "one", "onnx_file_name": "a.onnx"},
        {"model_path": {"type": "file", "config": {"path": "one/a.onnx"}}},
        {"model_path": {"type": "Folder", "path": "one"}},
    ],
)
def test_ways_to_name_the_model(keys, folder):
    (folder / "one").mkdir()
    onnx.save(network(), "one/a.onnx")
    found = recipe(workflow(PEEPHOLE, input_model=of("ONNXModel", **keys)))
    assert Path(found["model"]) == folder / "one/a.onnx"


@pytest.mark.parametrize(
    ("output_dir", "file"),
    [(None, "model.onnx"), ("a.onnx", "a.onnx"), ("v1.5", "v1.5/model.onnx")],
)
def test_the_output(output_dir, file, folder):
    assert Path(recipe(workflow(PEEPHOLE, output_dir=output_dir))["output"]) == folder / file


def test_the_input_is_not_replaced_unasked():
    Path("m.onnx").rename("model.onnx")
    name = saved(workflow(DYNAMIC, model="model.onnx", output_dir=None))
    with pytest.raises(qwright.InputError, match="Add output_dir, or give -o"):
        qwright.run(name)
    qwright.run(name, OUT)
    assert ("MatMul" in operators(Path("model.onnx")), "MatMul" in operators(OUT)) == (True, False)


def test_paths_start_from_the_working_folder():
    name = saved(workflow(PEEPHOLE), "configs/w.json")
    Path("configs/m.onnx").write_bytes(Path("half.onnx").read_bytes())
    qwright.run(name)
    assert "MatMul" in operators(OUT)


def test_paths_start_from_the_workflow_if_the_model_is_only_there():
    name = saved(workflow(PEEPHOLE), "configs/w.json")
    Path("m.onnx").rename("configs/m.onnx")
    assert "paths start there" in qwright.run(name).report.notes[0]
    assert (("configs" / OUT).exists(), OUT.exists()) == (True, False)


@pytest.mark.parametrize("provider", [name for name in TARGET_FOR if name.endswith("Provider")])
def test_a_provider_gives_its_target_or_is_refused(provider):
    if TARGET_FOR[provider] in TARGETS:
        assert steps(DYNAMIC, **on([provider, "library.so"]))[0]["target"] == TARGET_FOR[provider]
    else:
        assert f"{provider}: qwright has no target" in refusal(workflow(DYNAMIC, **on(provider)))


def test_a_config_for_qnn_chooses_that_target():
    for_qnn = of("OnnxStaticQuantization", prepare_qnn_config=True)
    (step,) = steps(for_qnn, has_data=True)
    assert (step["target"], step["activations"]) == ("qnn", "int8")


def test_an_algorithms_own_settings_win():
    inner = {"algorithm": "HQQ", "weight_only_quant_configs": {"block_size": 64, "bits": 8}}
    given = of("OnnxMatMul4Quantizer", block_size=16, accuracy_level=4, **inner)
    (step,) = steps(given)
    assert [step[key] for key in ("to", "block-size", "accuracy-level")] == ["int8", 64, 4]
    assert "block_size: weight_only_quant_configs.block_size overrides it" in notes(given)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "per_channel=false: each output channel"),
        ({"quant_format": "QOperator"}, 'quant_format="QOperator": qwright writes QDQ'),
        ({"calibrate_method": "Entropy"}, 'calibrate_method="Entropy"'),
        ({"precision": "uint8"}, 'precision="uint8": weights are symmetric int8'),
        ({"extra_options": {"WeightSymmetric": False}}, "extra_options.WeightSymmetric=false"),
        ({"op_types_to_quantize": ["MatMul", "Softmax"]}, 'op_types_to_quantize "Softmax"'),
        ({"nodes_to_quantize": ["fc(1)", "gone"]}, '"gone": the model has no such node'),
        ({"min_real_range": 0.1}, "min_real_range=0.1: qwright sets no least range"),
        ({"extra_options": {"DedicatedQDQPair": True}}, "DedicatedQDQPair=true: qwright places"),
        ({"extra_options": {"SmoothQuant": True}}, "SmoothQuant=true: qwright decides"),
        ({"extra.Sigmoid.nnapi": True}, "extra.Sigmoid.nnapi=true"),
        ({"qnn_extra_options": {"add_qtype_converts": True}}, "qnn_extra_options: the qnn"),
        ({"user_script": "s.py"}, 'user_script="s.py": no script is run'),
        ({"quant_mode": "dynamic", "activation_type": "int16"}, "has no use for this"),
    ],
)
def test_what_is_met_in_another_way_is_noted(options, said):
    assert said in notes(of("OnnxQuantization", **options), has_data=True)


def test_what_is_met_as_asked_is_not_noted():
    assert notes(PEEPHOLE, of("OnnxIODataTypeConverter"), **on("CPUExecutionProvider")) == ""
    assert "per_channel" not in notes(DYNAMIC | {"per_channel": True})


def test_evaluators_and_other_machines_are_noted():
    keys = {"evaluator": "e", "evaluators": {"e": {}}, "host": {"type": "Docker", "hf_token": "T0"}}
    said = notes(PEEPHOLE, **keys)
    assert 'evaluator="e", evaluators: no metric is computed' in said
    assert 'host of type "Docker"' in said
    assert "T0" not in said


def fixed(**options):
    return workflow(of("DynamicToFixedShape", **options))


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, "input_model: this is missing"),
        (workflow(), "no passes"),
        (workflow(PEEPHOLE, input_model=of("HfModel")), 'type="HfModel": qwright needs an ONNX'),
        (workflow(PEEPHOLE, model="gone.onnx"), 'model_path="gone.onnx": there is no such path'),
        (workflow(PEEPHOLE, model="."), "the folder has 2 models"),
        (workflow(PEEPHOLE, model={"type": "azureml_model"}), "has to name a local file"),
        (workflow(PEEPHOLE, output_dri="o"), "did you mean output_dir?"),
        (workflow(PEEPHOLE, search_strategy={"sampler": "tpe"}), "search_strategy"),
        (workflow(PEEPHOLE, pass_flows=[["p1"], ["p1"]]), "leave one flow"),
        (workflow(PEEPHOLE, pass_flows=[["p2"]]), 'pass_flows "p2"'),
        (workflow(PEEPHOLE, target="gone"), 'target="gone"'),
        (workflow(PEEPHOLE, **on("CudaExecutionProvider")), "no target for this"),
        (
            workflow(
                PEEPHOLE, execution_providers=["CPUExecutionProvider", "DmlExecutionProvider"]
            ),
            "choose one",
        ),
        (workflow(of("OnnxFloatToFloat1")), "did you mean OnnxFloatToFloat16?"),
        (workflow(DYNAMIC | {"per_chanel": True}), "did you mean per_channel?"),
        (workflow(DYNAMIC | {"per_channel": "SEARCHABLE_VALUES"}), "does not search"),
        (workflow(DYNAMIC | {"reduce_range": 7}), "reduce_range=7: this should be a valid boolean"),
        (workflow(DYNAMIC | {"precision": "int4"}), 'precision="int4": qwright has only "int8"'),
        (workflow(DYNAMIC | {"quant_mode": "qat"}), 'quant_mode="qat"'),
        (workflow(DYNAMIC | {"extra_options": {"Smooth": 1}}), "extra_options.Smooth"),
        (workflow(DYNAMIC | {"ActivationSymmetric": True}), "ActivationSymmetric=true"),
        (workflow(DYNAMIC | {"external_data_name": "../w"}), 'external_data_name="../w"'),
        (workflow(PEEPHOLE, DYNAMIC | {"nodes_to_quantize": ["add"]}), "list those to exclude"),
        (workflow(of("OnnxMatMul4Quantizer", block_size=48)), "block_size=48"),
        (workflow(of("OnnxMatMul4Quantizer", algorithm="GPTQ")), "--data"),
        (workflow(of("OnnxIODataTypeConverter", name_pattern="(")), 'name_pattern="("'),
        (workflow(of("OnnxIODataTypeConverter", target_dtype=8)), "target_dtype=8"),
        (workflow(of("OnnxOpVersionConversion", target_opset=99)), "target_opset=99"),
        (
            workflow(of("OnnxFloatToFloat16", op_include_list=["Add"], op_block_list=[])),
            "give only one",
        ),
        (fixed(), "give one of the two"),
        (fixed(dim_param=["N"], dim_value=[1, 2]), "of one length"),
        (fixed(input_name=["z"], input_shape=[[1]]), 'inputs are "x", "ids"'),
        (fixed(input_name=["x"], input_shape=[[1]]), "input_shape [1]"),
        (fixed(input_name=["x"], input_shape=[[1, 32]]), '"x" is [1, 64]'),
        (fixed(input_name=["x", "ids"], input_shape=[[1, 64], [2]]), '"ids" is [1]'),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(given, said):
    assert said in refusal(given)


def test_all_refusals_come_at_once_and_before_any_work():
    Path("m.onnx").write_text("no model")
    given = workflow(of("SplitModel"), of("OnnxQuantization", activation_symmetric=True))
    with pytest.raises(qwright.InputError) as raised:
        qwright.run(saved(given | {"search_strategy": True}))
    for name in ("search_strategy", "SplitModel", "activation_symmetric", "--data"):
        assert name in str(raised.value)
    assert not OUT.parent.exists()


def test_the_outline_has_the_nodes_of_bodies_and_functions():
    model = parse("""g (bool c, float[2] x) => (float[2] y) {
        [choice] y = If(c) <then_branch = t () => (float[2] a) { [inner] a = Neg(x) },
                            else_branch = e () => (float[2] b) { b = local.f(x) }>
    }
    <domain: "local", opset_import: ["" : 21]> f (p) => (q) { q = Elu<alpha = 0.5>(p) }""")
    onnx.save(model, "m.onnx")
    outline = outline_of(Path("m.onnx"))
    found = [(node.name or node.output, node.operator) for node in outline.nodes]
    assert found == [("choice", "If"), ("inner", "Neg"), ("b", "f"), ("q", "Elu")]
    assert outline.inputs == {"c": [], "x": [2]}


@pytest.mark.parametrize("length", [0, 1, 300])
def test_a_damaged_model_has_no_outline(length):
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes()[:length])
    assert "binary format" in refusal(fixed(input_name=["x"], input_shape=[[1, 64]]))


def test_translating_imports_nothing_heavy():
    given = fixed(input_name=["x"], input_shape=[[1, 64]])
    code = f"""import pathlib, sys
import qwright.pipeline.recipes.running
from qwright.pipeline.recipes.olive import translate
assert translate({given}, pathlib.Path(), has_data=False)[0]["steps"][0]["dim"] == {{"N": 1}}
print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"onnx", "onnx_ir", "onnxruntime", "numpy", "yaml"} & set(modules)


WORDS = st.sampled_from(["type", "config", "accelerators", "device", "path", "file", "x", "\0", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 40) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def scrambled(options):
    return st.dictionaries(st.sampled_from([o.name for o in options]), VALUES, max_size=2)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(PASSES), st.data())
def test_any_values_give_a_recipe_or_a_refusal(known, data):
    given = workflow(of(known.names[0], **data.draw(scrambled([*known.options, *EXTERNAL_DATA]))))
    given["input_model"] |= data.draw(scrambled(INPUT_MODEL))
    try:
        assert recipe(given | data.draw(scrambled(WORKFLOW)))["version"] == 1
    except qwright.InputError as error:
        assert str(error).startswith("In ")


def test_a_pass_can_leave_out_every_operator_that_quantize_converts():
    assert set(LAYERS) == {name.rpartition(".")[2] for name in SPECS}
