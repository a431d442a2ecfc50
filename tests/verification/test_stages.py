import pytest

import qwright
from qwright.report import VerificationError
from tests.support import fired, parse

MODEL = """g (float[8,8] x) => (float[8,8] y) <float s = {0.1}, float t = {0.07}, int8 z = {0}> {
    a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)
    c = QuantizeLinear(b, t, z) d = DequantizeLinear(c, t, z) e = Identity(d) y = Tanh(e) }"""
ALLOWED = pytest.mark.parametrize("allow", [["merge-qdq-pairs"], ["merge-qdq-pairs", "integer-io"]])


@ALLOWED
@pytest.mark.parametrize("fidelity", ["exact", "rounding"])
def test_a_lossy_rule_does_not_excuse_a_wrong_one(inject, fidelity, allow):
    # Erf is so near Tanh that it would pass for a lossy change.
    inject("Tanh", fidelity, lambda node, edit: edit.op(node, "Erf", node.inputs[0]))
    with pytest.raises(VerificationError, match=f"{fidelity} change altered.*--skip injected"):
        qwright.optimize(parse(MODEL), allow=allow)


@ALLOWED
def test_sound_stages_are_measured_from_end_to_end(allow):
    result = qwright.optimize(parse(MODEL), allow=allow)
    assert set(fired(result)) >= {*allow, "remove-identity"}
    record = result.report.verification
    assert (record.status, record.promise) == ("measured", "lossy")
    assert record.outputs[0].sqnr_db > 20
