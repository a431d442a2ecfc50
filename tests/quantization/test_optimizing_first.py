import numpy as np
import onnx
import pytest

import qwright
from tests.rewrite.encoders import PADDINGS, encoder, padded
from tests.support import as_proto, fired, operators, run, sqnr

WIDTH = 64
DATA = [padded(rows, WIDTH, seed) for seed in range(6) for rows in list(PADDINGS.values())[:2]]
TOKEN_RULES = {"fuse-attention", "compute-only-read-tokens", "skip-padding"}


def assert_close(model, result):
    for rows in PADDINGS.values():
        feed = padded(rows, WIDTH, 99)
        assert sqnr(run(model, feed)["y"], run(result, feed, optimized=True)["y"]) > 25


@pytest.mark.parametrize("options", [{}, {"data": DATA}, {"data": DATA, "min_sqnr": 35}], ids=len)
def test_a_classifier_is_packed_and_quantized(options):
    result = qwright.quantize(model := encoder(width=WIDTH), **options)
    assert fired(result).keys() > TOKEN_RULES
    assert_close(model, result)
    kinds = [change.fidelity for change in result.report.changes]
    assert kinds == sorted(kinds, key=["lossy", "rounding", "exact"].index)


@pytest.mark.parametrize(
    "options", [{"to": "fp16"}, {"target": "onnx"}, {"target": "webgpu"}], ids=str
)
def test_the_kernel_is_only_for_float32_on_a_cpu(options):
    result = qwright.quantize(encoder(width=WIDTH), **options)
    assert fired(result).keys() & TOKEN_RULES == {"compute-only-read-tokens"}


def test_skip_leaves_a_rule_out():
    result = qwright.quantize(encoder(width=WIDTH), skip="fuse-attention")
    assert {"Softmax"} == {"Softmax", "If"} & set(operators(result))


def test_unpad_tokens_is_offered_and_then_allowed():
    model, feed = encoder(ending="tokens", width=WIDTH), DATA[1]
    plain, allowed = (qwright.quantize(model, data=DATA, allow=x) for x in ((), "unpad-tokens"))
    offers = [any("--allow unpad-tokens" in n for n in x.report.notes) for x in (plain, allowed)]
    assert offers == [True, False]
    assert run(plain, feed)["y"][feed["mask"] == 0].all()
    assert not run(allowed, feed)["y"][feed["mask"] == 0].any()


def test_a_rule_that_was_allowed_in_vain_says_why():
    result = qwright.quantize(encoder(ending="unmasked mean", width=WIDTH), allow="skip-padding")
    assert any("ReduceMean reads the padded" in text for text in result.report.warnings)


def at_opset_11(text):
    text = text.replace("Unsqueeze(mask, middle)", "Unsqueeze<axes = [1, 2]>(mask)")
    return text.replace("LayerNormalization", "Mul")


def test_the_opset_is_raised_for_the_loop_over_rows():
    model = encoder(ending="tokens", width=WIDTH, edit=at_opset_11)
    model.opset_import[0].version = 11
    for result in (qwright.quantize(model), qwright.optimize(model, allow="unpad-tokens")):
        assert as_proto(result).opset_import[0].version == 13
        assert "Loop" in operators(result)
        assert any("from 11 to 13" in note for note in result.report.notes)


@pytest.mark.parametrize("ending", ["first", "tokens"])
def test_layers_are_compared_on_the_tokens_that_are_computed(ending, tmp_path):
    onnx.save(encoder(ending=ending, width=WIDTH), original := tmp_path / "a.onnx")
    qwright.quantize(original, result := tmp_path / "b.onnx", allow="unpad-tokens")
    found = qwright.compare(original, result, data=DATA[::-1], layers=True).layers
    products = [layer for layer in found.layers if layer.operator == "MatMul"]
    assert len(products) == 8
    assert all(np.isfinite(layer.own_db) for layer in products)
