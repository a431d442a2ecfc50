"""Small files that stand for vast work, under a cap on memory and time."""

import pytest

import qwright
from tests.endings.programs import CASES, capped

HEADER = '<ir_version: 9, opset_import: ["" : 17, "local" : 1]>\n'


def doubling(depth, main="local.f0(x)"):
    """Each function calls the next twice."""
    bodies = [f"t = local.f{n + 1}(a) b = local.f{n + 1}(t)" for n in range(depth)] + [
        "b = Relu(a)"
    ]
    return f"{HEADER}g (float[2] x) => (float[2] y) {{ y = {main} }}\n" + "\n".join(
        f'<domain: "local", opset_import: ["" : 17, "local" : 1]> f{n} (a) => (b) {{ {body} }}'
        for n, body in enumerate(bodies)
    )


@pytest.mark.parametrize("main", ["local.f0(x)", "Relu(x)"])
def test_functions_that_expand_too_far_are_refused(tmp_path, main):
    (tmp_path / "m.onnxtxt").write_text(doubling(22, main))
    status, text = capped("optimize", tmp_path / "m.onnxtxt", "-o", tmp_path / "o.onnx")
    assert status == 2
    assert "past qwright's limit of 200,000" in text


def test_functions_within_the_limit_are_verified(tmp_path):
    (tmp_path / "m.onnxtxt").write_text(doubling(6))
    assert qwright.optimize(tmp_path / "m.onnxtxt").report.verification.status == "verified"


HUGE = {
    "output": (CASES / "huge_output.onnxtxt").read_text(),
    "inside": HEADER
    + """g (float[n, 1, 1] x) => (float y) <int64[3] s = {1, 20000, 20000}> {
        t = Expand(x, s) y = ReduceSum<keepdims = 0>(t) }""",
    "broadcast": HEADER
    + "g (float[30000, 1] x, float[30000] z) => (float[?, ?] y) { y = Add(x, z) }",
    "constant": HEADER
    + """g (float[1] x) => (float[?, ?] y) <int64[2] s = {20000, 20000}> {
        t = ConstantOfShape(s) y = Add(x, t) }""",
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_tensor_is_never_computed(tmp_path, name):
    (tmp_path / "m.onnxtxt").write_text(HUGE[name])
    status, text = capped("optimize", tmp_path / "m.onnxtxt", "-o", tmp_path / "o.onnx")
    assert status == 0
    assert "GB, past the limit of 1.1 GB" in text
    assert "No output was checked" in text
