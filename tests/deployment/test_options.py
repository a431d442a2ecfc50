"""What `--verify-on` and `--precompile` do with no back end installed."""

import sys

import pytest

import qwright
from qwright.runtime.socs import soc_number
from tests.support import parse


@pytest.fixture(autouse=True)
def no_extras(monkeypatch):
    for module in ("onnxruntime_qnn", "onnxruntime_ep_webgpu"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.parametrize("target", ["qnn", "webgpu"])
@pytest.mark.parametrize("verb", ["optimize", "quantize", "compare"])
def test_a_missing_extra_shows_before_the_model_is_opened(verb, target, tmp_path):
    data = {"data": tmp_path / "absent.npz"}
    with pytest.raises(qwright.InputError, match=rf'^[^\n]*pip install "\.\[{target}\]"$'):
        getattr(qwright, verb)("absent.onnx", "o.onnx", target=target, verify_on="target", **data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verify_on": "targte"}, "Did you mean 'target'"),
        ({"verify_on": "target"}, "onnx target has no back end"),
        ({"target": "qnn", "verify_on": "target", "verify": False}, "needs verification on"),
        ({"target": "webgpu", "precompile": True, "soc": 60}, "need --target qnn"),
        ({"target": "qnn", "precompile": True}, "--soc SM8650"),
        ({"target": "qnn", "soc": 60}, "does nothing alone"),
        ({"target": "qnn", "precompile": True, "soc": "SM865"}, "Did you mean 'SM8650'"),
        ({"target": "qnn", "precompile": True, "soc": 60}, r"\.\[qnn\]"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(qwright.InputError, match=message):
        qwright.optimize("absent.onnx", **options)


@pytest.mark.parametrize("name", [57, "57", "SM8650", "sm8650", "Snapdragon 8 Gen 3", "8gen3"])
def test_a_chip_has_several_names(name):
    assert soc_number(name) == 57


def test_the_cpu_is_the_back_end_of_the_cpu_target():
    model = parse("g (float[2] x) => (float[2] y) { t = Identity(x) y = Relu(t) }")
    record = qwright.optimize(model, target="cpu", verify_on="target").report.verification
    assert (record.status, record.backend) == ("verified", None)


def test_compare_says_when_a_target_was_not_used():
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    report = qwright.compare(model, model, target="qnn")
    assert report.warnings == ["Both ran on the CPU. For qnn, add --verify-on target."]
