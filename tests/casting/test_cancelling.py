"""A Cast that is already at the edge, and the verification that would see a wrong edit."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import qwright
from qwright import VerificationError
from qwright.graph.boundary import across, retyped_boundaries
from qwright.graph.skeleton import Skeleton
from qwright.pipeline import casting
from qwright.rewrite import interface
from qwright.verification.rewritten import judge_rewritten
from tests.support import as_proto, operators, parse, random_feed, reasons, run


def code(name):
    return onnx.TensorProto.DataType.Value(name.upper())


def is_more_exact(result):
    return any("more exact" in note for note in result.report.notes)


def ending_in_cast(inner, old):
    return parse(f"g ({inner}[8] x) => ({old}[8] y) {{ v = Abs(x) y = Cast<to={code(old)}>(v) }}")


@pytest.mark.parametrize(
    ("inner", "old", "new", "casts", "more_exact", "promise"),
    [
        ("float", "float16", "float", 0, True, "exact"),
        ("float", "float16", "double", 1, True, "exact"),
        ("double", "float16", "float", 1, True, "rounding"),
        ("float16", "float", "float16", 0, False, "exact"),
        ("int32", "int64", "int32", 0, False, "exact"),
        ("uint8", "int64", "int32", 1, False, "exact"),
        ("double", "float", "float16", 1, False, "lossy"),
        ("float", "int32", "float", 2, False, "lossy"),  # truncates
        ("float", "bool", "float", 2, False, "exact"),
        ("int64", "uint8", "int64", 2, False, "exact"),  # wraps
        ("float", "float8e4m3fn", "float", 2, False, "exact"),  # saturates
        ("float", "float16", "int32", 2, False, "lossy"),  # 2.9999 would give 2, not 3
    ],
)
def test_at_an_output(inner, old, new, casts, more_exact, promise):
    result = qwright.cast_io(ending_in_cast(inner, old), source=old, to=new)
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert operators(result) == ["Abs", *["Cast"] * casts]
    assert (is_more_exact(result), result.report.verification.promise) == (more_exact, promise)
    assert bool(reasons(result, "cancel-cast")) == (casts == 2)
    assert any("may not fit" in w for w in result.report.warnings) == (promise == "lossy")


@pytest.mark.parametrize(
    ("new", "old", "inner", "casts", "more_exact", "promise"),
    [
        ("float", "float16", "float", 0, True, "exact"),
        ("float", "float16", "double", 1, True, "exact"),
        ("float16", "float", "float16", 0, False, "exact"),
        ("int64", "int32", "int64", 0, False, "exact"),
        ("int32", "int64", "float", 1, False, "lossy"),
        ("float", "uint8", "float", 0, False, "exact"),
        ("float", "int32", "float", 2, False, "lossy"),
        ("float", "int16", "int8", 2, False, "exact"),  # a float would not wrap
    ],
)
def test_at_an_input(new, old, inner, casts, more_exact, promise):
    graph = f"g ({old}[8] x) => ({inner}[8] y) {{ v = Cast<to={code(inner)}>(x) y = Abs(v) }}"
    result = qwright.cast_io(parse(graph), source=old, to=new)
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert operators(result) == [*["Cast"] * casts, "Abs"]
    assert (is_more_exact(result), result.report.verification.promise) == (more_exact, promise)


def test_other_readers_keep_the_rounded_value():
    model = parse("""g (float[8] x) => (float16[8] y, float16[8] twin, float[8] v, double[8] z)
    { v = Sin(x) y = Cast<to=10>(v) twin = Cast<to=10>(v) z = Cast<to=11>(y) }""")
    result, feed = qwright.cast_io(model), random_feed(model)
    assert operators(result) == ["Sin", "Cast", "Cast", "Identity", "Identity"]
    found = run(result, feed)
    assert found["y"].tolist() == found["twin"].tolist() == found["v"].tolist()
    assert found["z"].tolist() == found["v"].astype("float16").tolist() != found["v"].tolist()


def test_a_cast_in_a_subgraph_or_straight_to_an_output():
    model = parse("""g (float16[8] x, bool c) => (float[8] y, float[8] z) {
      y = Cast<to=1>(x)
      z = If<then_branch = t () => (float[8] a) { a = Cast<to=1>(x) },
             else_branch = e () => (float[8] b) { w = Cast<to=1>(x) b = Neg(w) }>(c) }""")
    result = qwright.cast_io(model)
    assert sorted(operators(result)) == ["Identity", "Identity", "If", "Neg"]
    assert result.report.verification.status == "verified"


@pytest.mark.parametrize(("old", "new"), [("float16", "float"), ("int32", "int64")])
def test_there_and_back_leaves_no_cast(old, new):
    model = parse(f"g ({old}[8] x) => ({old}[8] y) {{ y = Neg(x) }}")
    back = qwright.cast_io(qwright.cast_io(model, source=old, to=new).model, source=new, to=old)
    assert [(n.op_type, n.input, n.output) for n in as_proto(back).graph.node] == [
        ("Neg", ["x"], ["y"])
    ]
    assert (back.report.verification.status, back.report.warnings) == ("verified", [])


def test_a_stale_declared_type_cancels_nothing():
    graph = "g (double[8] x) => (float16[8] y) <float[8] v> { v = Abs(x) y = Cast<to=10>(v) }"
    nodes = as_proto(qwright.cast_io(parse(graph), verify=False)).graph.node
    assert [(node.op_type, [a.i for a in node.attribute]) for node in nodes] == [
        ("Abs", []),
        ("Cast", [code("float")]),
    ]


def test_a_rounding_that_the_runtime_moves_raises_no_false_alarm():
    graph = "g (float16[64] x) => (float16[64] y, int64[64] n) { y = Tanh(x) n = Cast<to=7>(y) }"
    report = qwright.cast_io(parse(graph)).report
    assert (report.verification.status, report.verification.promise) == ("verified", "exact")
    assert any("as a GPU has it" in note for note in report.notes)


def test_a_lost_truncation_fails_verification(monkeypatch):
    monkeypatch.setattr(interface, "_can_skip", lambda *_: True)
    with pytest.raises(VerificationError, match="altered 'y'"):
        qwright.cast_io(ending_in_cast("double", "int32"), source="int32", to="double")


def test_a_wrong_type_fails_even_where_nothing_runs(monkeypatch):
    model = parse("g (float16[4] x) => (float16[4] y) { y = custom.Mystery(x) }")
    other = qwright.cast_io(model, to="double").model
    monkeypatch.setattr(casting, "retyped_boundaries", lambda a, _: retyped_boundaries(a, other))
    with pytest.raises(VerificationError, match="inputs or outputs differ"):
        qwright.cast_io(model)


def test_boundaries_come_from_declared_tensor_types():
    before, after = (
        ir.from_proto(
            parse(f"g ({t}[2] x, int64 n, seq({t}) s{more}) => ({t}[2] x, {t}[2] x) {{}}")
        )
        for t, more in (("float16", ", float16 gone"), ("float", ""))
    )
    edges = retyped_boundaries(before, after)
    assert [(edge.name, edge.is_input) for edge in edges] == [("x", True), ("x", False)]
    taken = across({"x": np.ones(2, "float16"), "n": 3}, edges, inputs=True)
    assert (taken["x"].dtype, taken["n"]) == ("float32", 3)
    assert across(taken, edges, inputs=False)["x"].dtype == "float16"
    assert across({}, edges, inputs=True) == {}
    assert retyped_boundaries(before, before) == []


@pytest.mark.parametrize(("operator", "short"), [("Sin", []), ("Cos", ["v"])])
def test_rewritten_tensors_are_judged_across_new_types(operator, short, tmp_path):
    graph = "g (float[8] x) => (float[8] y) {{ v = {}(x) y = Neg(v) }}"
    model = parse(graph.format("Sin"))
    result = qwright.cast_io(parse(graph.format(operator)), source="float", to="double")
    skeletons = Skeleton.of(ir.from_proto(model)), Skeleton.of(result.model)
    found, _ = judge_rewritten(*skeletons, [random_feed(model)], tmp_path)
    assert [meter.name for meter in found] == short
