"""Small valid models on which a careless rewrite goes wrong. Each file says how."""

import numpy as np
import pytest

import qwright
from tests import support

NAMES = sorted(path.stem for path in support.TRAPS.glob("*.onnxtxt"))


@pytest.mark.parametrize("target", ["onnx", "cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_interface_and_values_survive(name, target):
    model = support.trap(name)
    result = support.as_proto(qwright.optimize(model, target=target, verify=False))
    for side in ("input", "output"):
        before, after = (
            [(v.name, v.type) for v in getattr(m.graph, side)] for m in (model, result)
        )
        assert after == before
    support.assert_same_outputs(model, result)


@pytest.mark.parametrize("name", NAMES)
def test_verification_raises_no_false_alarm(name):
    report = qwright.optimize(support.TRAPS / f"{name}.onnxtxt", target="cpu").report
    assert report.verification.status == "verified"


@pytest.mark.parametrize(
    ("name", "rule", "gone"),
    [
        ("relu_zero_point", "drop-relu-before-quantize", {"r4"}),
        ("clip_narrower", "drop-clip-before-quantize", {"c2"}),
    ],
)
def test_only_the_safe_clamp_goes(name, rule, gone):
    model = support.trap(name)
    result = support.as_proto(support.apply_rules(model, rule))
    before, after = ({node.output[0] for node in m.graph.node} for m in (model, result))
    assert before - after == gone
    assert support.fired(qwright.optimize(model, verify=False))[rule] == 1


def test_defaults_can_still_be_overridden():
    model = support.trap("initializer_is_input")
    feed = support.random_feed(model) | {"s2": np.array(0.3, "f"), "gain": np.array([2], "f")}
    support.assert_same_outputs(model, qwright.optimize(model, target="cpu"), [feed])
