"""Exact and rounding rules, sound and unsound, against verification."""

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.report import InputError, VerificationError
from qwright.rewrite.rules import all_rules
from tests.support import fired, parse

DIVIDE = """g (float[N,64] x) => (float[N,64] y) <float k = {3}>
    { a = Identity(x) d = Div(a, k) b = Identity(d) y = Sin(b) }"""
FINE_STEPS = "q = QuantizeLinear(d, s, z) e = DequantizeLinear(q, s, z) y = Sub(e, d)"
CONSTANTS = """k = Constant<value_float=3.0>() s = Constant<value_float=0.0001>()
    z = Constant<value=int16 {0}>()"""
# Each x / 3 lies on the edge between two steps, where the last bit decides.
ON_EDGES = {"x": ((np.arange(20000, 24096) + 0.5) * 3e-4).astype("f").reshape(1, -1)}


def times(factor):
    return lambda node, edit: edit.op(
        node, "Mul", node.inputs[0], edit.constant(node, np.float32(factor), "factor")
    )


def becomes(op_type, **attributes):
    return lambda node, edit: edit.op(node, op_type, node.inputs[0], **attributes)


def optimize(model, output=None, **options):
    others = [r.name for r in all_rules() if r.name not in ("injected", "remove-identity")]
    return qwright.optimize(model, output, skip=others, **options)


@pytest.mark.parametrize(
    ("fidelity", "build", "message"),
    [
        ("exact", times(1 / 3), "exact change altered 'y'"),
        ("exact", becomes("Transpose"), "checker rejects"),
        ("exact", becomes("NoSuchOperator"), "checker rejects"),
        ("rounding", times(0.334), "rounding change altered 'd'"),
        ("rounding", times(np.nan), "NaN"),
    ],
)
def test_a_wrong_rule_is_named_and_nothing_is_written(inject, tmp_path, fidelity, build, message):
    inject("Div", fidelity, build)
    with pytest.raises(VerificationError, match=f"{message}.*--skip injected") as caught:
        optimize(parse(DIVIDE.replace("N", "2")), tmp_path / "new" / "out.onnx")
    record = caught.value.report.verification
    assert (record.status, record.broken_by) == ("failed", "injected")
    assert not list(tmp_path.iterdir())


def test_the_command_exits_1_and_keeps_the_old_file(inject, tmp_path):
    inject("Sin", "exact", becomes("Cos"))
    onnx.save(parse(DIVIDE), path := tmp_path / "model.onnx")
    before, command = path.read_bytes(), ["optimize", str(path), "-o", str(path)]
    outcome = CliRunner().invoke(app, command)
    assert outcome.exit_code == 1
    assert "--skip injected" in outcome.stderr
    assert path.read_bytes() == before
    assert CliRunner().invoke(app, [*command, "--skip", "injected"]).exit_code == 0


def test_a_rule_that_is_wrong_at_one_size_only(inject):
    inject("ReduceMax", "exact", lambda node, edit: node.inputs[0])
    model = parse("""g (float[N,4] x) => (float[N,4] y) <int64[1] first = {0}>
        { m = ReduceMax(x, first) y = Add(x, m) }""")
    with pytest.raises(VerificationError, match="injected"):
        optimize(model)


def test_rounding_may_not_hide_an_infinity(inject):
    inject("Div", "rounding", lambda node, edit: node.inputs[0])
    model = parse("g (float[2] x) => (float[2] y) <float[2] k = {1, 0}> { y = Div(x, k) }")
    with pytest.raises(VerificationError, match="injected"):
        optimize(model)


def test_rounding_may_not_shift_every_code(inject):
    def shifted(node, edit):
        zero_point = edit.constant(node, np.uint8(129), "shifted")
        return edit.op(node, "QuantizeLinear", *node.inputs[:2], zero_point)

    inject("QuantizeLinear", "rounding", shifted, when=lambda node: node.inputs[2].name == "z")
    model = parse("""g (float[64] x) => (uint8[64] y) <float s = {0.1}, uint8 z = {128}>
        { y = QuantizeLinear(x, s, z) }""")
    with pytest.raises(VerificationError, match="injected"):
        optimize(model)


def test_sound_rounding_passes_at_the_outputs(inject):
    inject("Div", "rounding", times(1 / 3))
    report = optimize(parse(DIVIDE)).report
    assert (report.verification.status, report.verification.promise) == ("verified", "rounding")
    assert not report.verification.outputs[0].identical
    assert not report.notes


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (f"{CONSTANTS} d = Div(x, k) {FINE_STEPS}", "verified"),
        ("y = local.f(x)", "partial"),
        (
            """c = Constant<value=bool {1}>() y = If(c) <
            then_branch = a () => (float[N,M] r) { r = local.f(x) },
            else_branch = b () => (float[N,M] r) { r = Neg(x) }>""",
            "partial",
        ),
    ],
    ids=["graph", "function", "subgraph"],
)
def test_sound_rounding_before_a_quantizer_passes(inject, body, status):
    inject("Div", "rounding", times(1 / 3))
    model = parse(f"""g (float[N,M] x) => (float[N,M] y) {{ {body} }}
        <domain: "local", opset_import: ["": 21]>
        f (x) => (y) {{ {CONSTANTS} d = Div(x, k) {FINE_STEPS} }}""")
    report = optimize(model, data=ON_EDGES).report
    assert report.verification.outputs[0].sqnr_db < 40
    assert report.verification.status == status
    assert "rewritten tensors" in " ".join(report.notes)


def test_a_quantizer_does_not_excuse_wrong_rounding(inject):
    inject("Div", "rounding", times(0.334))
    model = parse(
        f"g (float[N,M] x) => (float[N,M] y) {{ {CONSTANTS} d = Div(x, k) {FINE_STEPS} }}"
    )
    with pytest.raises(VerificationError, match="altered 'd'"):
        optimize(model, data=ON_EDGES)


@pytest.mark.parametrize(
    ("body", "status", "why"),
    [
        ("y = custom.Thing(i) z = Neg(i)", "unchecked", "cannot load"),
        ("y = RandomNormalLike(i) z = Neg(y)", "unchecked", "random"),
        ("y = RandomUniformLike(i) z = Neg(i)", "partial", "'y' is random"),
        ("y = local.f(i) z = Neg(i)", "partial", "'y' is random"),
        ('t = Constant<value=bool {1}>() y = Dropout(i, "", t) z = Neg(i)', "partial", "random"),
        ("d = Sub(i, i) y = Div(d, d) z = Neg(i)", "partial", "only NaN"),
        ("k = Constant<value_ints=[7]>() y = Gather(i, k) z = Neg(i)", "unchecked", "--data"),
        ("y = Dropout(i) z = Neg(i)", "verified", ""),
    ],
)
def test_what_was_not_verified_is_said(body, status, why):
    model = parse(f"""g (float[2,4] x) => (float[A,B] y, float[2,4] z) {{ i = Identity(x) {body} }}
        <domain: "local", opset_import: ["": 21]> f (a) => (b) {{ b = RandomNormalLike(a) }}""")
    result = optimize(model)
    assert fired(result) == {"remove-identity": 1}
    assert result.report.verification.status == status
    assert why in " ".join(result.report.verification.unchecked)


def test_a_lossy_rule_is_measured_and_held_to_the_floor(inject):
    inject("Div", "lossy", times(0.34))
    assert optimize(parse(DIVIDE)).report.verification.status == "measured"
    inject("Div", "lossy", times(-1))
    with pytest.raises(VerificationError, match=r"under 10 dB.*injected"):
        optimize(parse(DIVIDE), data={"x": np.ones((1, 64), "f")})


def test_no_verify_says_so(inject):
    inject("Sin", "exact", becomes("Cos"))
    assert optimize(parse(DIVIDE), verify=False).report.verification.status == "unchecked"


def test_data_that_the_original_rejects_is_bad_input():
    model = parse("g (int64[N] i) => (float[N] y) <float[2] t = {1, 2}> { y = Gather(t, i) }")
    with pytest.raises(InputError, match="fails on sample 1"):
        optimize(model, data={"i": np.array([[0], [5]])})


@pytest.mark.parametrize(
    ("x", "y", "node"),
    [
        ("string[N]", "string[N]", "Identity"),
        ("bfloat16[N]", "bfloat16[N]", "Identity"),
        ("float[N]", "float8e4m3fn[N]", "Cast<to=17>"),
        ("bool", "bool", "Not"),
        ("float[N]", "seq(float[N])", "SequenceConstruct"),
        ("seq(float[N])", "int64", "SequenceLength"),
        ("optional(float[N])", "bool", "OptionalHasElement"),
    ],
)
def test_every_kind_of_value_is_compared(x, y, node):
    model = parse(f"g ({x} x) => ({y} y) {{ t = {node}(x) y = Identity(t) }}")
    assert optimize(model).report.verification.status == "verified"
