"""The cpu table against ONNX Runtime itself."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import qwright
from qwright.targets import TARGETS
from tests import support
from tests.targets.catalog import PLAIN, in_codes, in_type, is_valid
from tests.targets.specimens import FAILS, bias, model_of, predicted

ROWS = TARGETS["cpu"].operators
FUSED = [name for name, row in ROWS.items() if row.codes]
TYPES = "float32 float16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"


def load(model, saved=None):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(saved or "")
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def loads(model):
    try:
        load(model)
    except Exception:
        return False
    return True


def kernels(model, folder):
    load(model, saved := folder / "optimized.onnx")
    return [node.op_type for node in onnx.load(saved).graph.node]


def effects(model):
    return [(p.effect, p.operator) for p in qwright.check(model).check.findings]


@pytest.mark.parametrize("name", sorted(ROWS.keys() & PLAIN.keys()))
def test_types(name):
    specimens = list(filter(is_valid, (in_type(PLAIN[name], dtype) for dtype in TYPES.split())))
    said = {
        s.dtype: f != FAILS for s, f in zip(specimens, predicted(specimens, "cpu"), strict=True)
    }
    assert said == {specimen.dtype: loads(model_of([specimen])) for specimen in specimens}


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("codes", ["uint8", "uint16"])
def test_a_unit_is_slow_where_it_stays_in_float(name, codes, tmp_path):
    model = model_of([in_codes(PLAIN[name], codes)])
    assert (("slow", name) in effects(model)) == (name in kernels(model, tmp_path))


@pytest.mark.parametrize("other", ["x", "d"])
def test_signed_activations_block_fusion_only_when_shared(other, tmp_path):
    graph = f"""g (float[1,2,4,4] x) => (float[1,2,4,4] y, float[1,2,4,4] t)
        <float s = {{0.1}}, int8 z = {{0}}, int8[2,2,1,1] w = {{1, 2, 3, 4}}> {{
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  k = DequantizeLinear(w, s, z)
        c = Conv(d, k)  o = QuantizeLinear(c, s, z)  y = DequantizeLinear(o, s, z)
        t = Tanh({other}) }}"""
    model = support.parse(graph, opset=19)
    assert ("Conv" in kernels(model, tmp_path)) == (other == "d")
    assert effects(model) == [("slow", "Conv")] * (other == "d")


@pytest.mark.parametrize(("name", "size"), [("Gemm", 8), ("Conv", 4)])
@pytest.mark.parametrize("scale", [1 / 256, 1.0])
def test_a_bias_is_called_wrong_where_the_runtime_gets_it_wrong(name, size, scale):
    specimen = in_codes(PLAIN[name], "uint8").given(2, bias(size, scale=scale))
    model, feed = model_of([specimen]), {"case0_in0": np.ones(specimen.inputs[0].shape, np.uint8)}
    (plain,), (fused,) = (support.run(model, feed, optimized=on).values() for on in (False, True))
    assert (np.abs(fused.astype(int) - plain).max() > 1) == (("wrong", name) in effects(model))
    assert bool(effects(model)) == (scale == 1)


@pytest.mark.parametrize("past", [0, 1])
def test_the_newest_opset(past):
    opset = TARGETS["cpu"].newest_opset + past
    model = support.parse("g (float[2] x) => (float[2] y) { y = Tanh(x) }", opset=opset)
    assert loads(model) == (qwright.check(model).check.verdict == "whole") == (not past)
