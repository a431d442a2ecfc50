import itertools
import json
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from typer.testing import CliRunner

import qwright
from qwright import InputError, VerificationError
from qwright.cli.commands import app
from qwright.graph.weights import WeightFile
from tests.graph.models import store
from tests.support import as_proto, operators, parse, random_feed, reasons, run, trap

HALF = "g (float16[N,4] x) => (float16[N,4] y) { y = Neg(x) }"
DECODER = """g (int64[N] ids, float16[N,4] past) => (float16[N,4] logits, float16[N,4] present)
{ present = Neg(past) logits = Abs(present) }"""


def interface(model):
    graph = as_proto(model).graph
    return [
        (v.name, onnx.helper.tensor_dtype_to_np_dtype(v.type.tensor_type.elem_type).name)
        for v in (*graph.input, *graph.output)
    ]


def checked(model, **options):
    """Cast, and see without qwright that only the types changed."""
    result = qwright.cast_io(model, **options)
    after = as_proto(result)
    onnx.checker.check_model(after, full_check=True)
    old, new = ([*m.graph.input, *m.graph.output] for m in (model, after))
    assert [(v.name, v.type.tensor_type.shape) for v in new] == [
        (v.name, v.type.tensor_type.shape) for v in old
    ]
    types, feed = dict(interface(after)), random_feed(model)
    found = run(after, {name: array.astype(types[name]) for name, array in feed.items()})
    for name, expected in run(model, feed).items():
        assert found[name].dtype == types[name]
        np.testing.assert_array_equal(found[name], expected, err_msg=name)
    return result


def test_by_default_all_float16_becomes_float32():
    result = checked(parse(DECODER))
    assert [dtype for _, dtype in interface(result)] == ["int64", *["float32"] * 3]
    report = result.report
    assert (report.verification.status, report.verification.promise) == ("verified", "exact")
    assert [(e.role, e.name, e.previous_type, e.type) for e in report.interface] == [
        ("input", "past", "float16", "float32"),
        ("output", "logits", "float16", "float32"),
        ("output", "present", "float16", "float32"),
    ]
    assert not report.warnings
    assert "casts 'past' back, and float16 holds only" in report.notes[0]


def test_match_is_searched_for():
    result = checked(parse(DECODER), match="git")
    assert [name for name, dtype in interface(result) if dtype == "float32"] == ["logits"]
    assert operators(result) == ["Neg", "Abs", "Cast"]


def test_the_argument_is_not_changed():
    model = ir.from_proto(parse(HALF))
    before = ir.to_proto(model)
    assert interface(qwright.cast_io(model, verify=False))[0] == ("x", "float32")
    assert ir.to_proto(model) == before


BRANCHES = """then_branch = t () => (H a) { a = Neg(y) },
else_branch = e () => (H b) { y_float16 = Abs(x) b = Identity(y_float16) }"""
AWKWARD = {  # with the Casts that each needs. H is float16[4].
    "in a subgraph": (f"(H x, bool c) => (H y, H z) {{ y = Abs(x) z = If<{BRANCHES}>(c) }}", 3),
    "listed twice": ("(H x) => (H y, H y) { y = Neg(x) }", 2),
    "passed through": ("(H x) => (H x) {}", 0),
    "passed and read": ("(H x) => (H x, H y, H x) { y = Neg(x) }", 2),
    "unused": ("(H x, H unused) => (H y) { y = Max(x, x) }", 2),
    "constant": ("(float x) => (float y, H c) <H c = {0, 15360, 0, 0}> { y = Neg(x) }", 1),
    "names taken": ("(H x) => (H y) { [x_Cast] x_float16 = Neg(x) y = Abs(x_float16) }", 2),
    "named output": ("(H x) => (H output) { output = Neg(x) }", 2),
    "in value_info": ("(H x) => (H y) <H x, H y> { y = Neg(x) }", 2),
}


@pytest.mark.parametrize(("graph", "casts"), AWKWARD.values(), ids=AWKWARD)
def test_awkward_graphs(graph, casts):
    result = checked(parse("g " + graph.replace("H ", "float16[4] ")))
    assert "float16" not in dict(interface(result)).values()
    assert operators(result).count("Cast") == casts
    assert result.report.verification.status == "verified"
    listed = [(edge.role, edge.name) for edge in result.report.interface]
    assert len(listed) == len(set(listed))


def test_the_trap_with_an_input_that_is_an_output():
    result = checked(trap("input_is_output"), source="float", to="double")
    assert {dtype for _, dtype in interface(result)} == {"float64"}


def test_a_default_is_converted_and_can_still_be_overridden():
    model = parse("g (int64[2] x, int64[2] k = {3, -4}) => (int64[2] y) { y = Mul(x, k) }")
    result, x = checked(model, source="int64", to="int32"), np.array([5, 6], "int32")
    assert interface(result)[1] == ("k", "int32")
    assert run(result, {"x": x})["y"].tolist() == [15, -24]
    assert run(result, {"x": x, "k": x})["y"].tolist() == [25, 36]


def test_a_default_that_does_not_fit_keeps_its_type():
    model = parse("g (int64[2] x, int64 top = {4294967296}) => (int64[2] y) { y = Min(x, top) }")
    result = checked(model, source="int64", to="int32")
    assert interface(result) == [("x", "int32"), ("top", "int64"), ("y", "int32")]
    assert "its default holds 4.29497e+09" in reasons(result, "cast-io")


@pytest.mark.parametrize(("ir_version", "stored"), [(3, "float32"), (10, "float64")])
def test_weights_that_are_listed_as_inputs(ir_version, stored):
    graph = "g (float[512] x, float[512] w) => (float[512] y) { y = Add(x, w) }"
    model = parse(graph, opset=8, ir_version=ir_version, weights={"w": np.arange(512, dtype="f")})
    result = checked(model, source="float32", to="float64")
    assert interface(result)[1] == ("w", stored)
    assert any("If these are weights" in w for w in result.report.warnings) == (ir_version > 3)


def test_notes_on_an_output_stay_with_its_name():
    model = parse(HALF)
    (y,) = model.graph.output
    y.doc_string, y.type.denotation = "scores", "TENSOR"
    y.metadata_props.add(key="unit", value="none")
    (found,) = as_proto(checked(model)).graph.output
    y.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert found == y


CONTAINERS = """g (float16[4] x, optional(float16[4]) maybe) => (seq(float16[4]) s, bool has)
{ s = SequenceConstruct(x) has = OptionalHasElement(maybe) }"""


def test_sequences_and_optionals_are_left_with_a_reason():
    report = qwright.cast_io(parse(CONTAINERS)).report
    assert [edge.name for edge in report.interface] == ["x"]
    assert [(d.nodes, d.reason.split(",")[0]) for d in report.declined] == [
        (["maybe"], "it is optional"),
        (["s"], "it is a sequence"),
    ]
    with pytest.raises(InputError, match="'s' matches, but it is a sequence"):
        qwright.cast_io(parse(CONTAINERS), match="^s$")


def test_a_model_that_does_not_run_here_is_cast_and_not_called_verified():
    model = parse("g (float16[4] x) => (float16[4] y) { y = custom.Mystery(x) }")
    del model.opset_import[0]  # a Cast needs the standard domain
    result = qwright.cast_io(model)
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert operators(result) == ["Cast", "Mystery", "Cast"]
    assert result.report.verification.status == "unchecked"
    assert "cannot load the original" in result.report.verification.unchecked[0]


FLOATS = ["float64", "float32", "float16", "bfloat16", "float8e4m3fn"]
TYPES = [*FLOATS, "int64", "int32", "uint8", "int4", "bool"]


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(TYPES, 2)))
def test_any_numeric_pair(old, new):
    declared = {"float64": "double", "float32": "float"}.get(old, old)
    model = parse(f"g ({declared}[2,4] x) => ({declared}[4,2] y) {{ y = Transpose(x) }}")
    result = qwright.cast_io(model, source=old, to=new)
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert {dtype.replace("_", "") for _, dtype in interface(result)} == {new}
    warns = any("may not fit" in warning for warning in result.report.warnings)
    assert result.report.verification.status == ("measured" if warns else "verified")


@pytest.mark.parametrize(
    ("spellings", "meant"),
    [
        (["float", "fp32", "F32", "FLOAT", "tensor(float)", 1, "1", np.float32], "float32"),
        (["half", "fp16", "FLOAT16", np.dtype("f2"), ir.DataType.FLOAT16], "float16"),
        (["double", "float64", "DOUBLE", "fp64"], "float64"),
        (["bf16", "BFloat16", ml_dtypes.bfloat16], "bfloat16"),
        (["long", "i64", onnx.TensorProto.INT64], "int64"),
    ],
)
def test_type_names(spellings, meant):
    model = parse("g (int8[4] x) => (int8[4] x) {}")
    for spelling in spellings:
        result = qwright.cast_io(model, source="int8", to=spelling, verify=False)
        assert result.report.interface[0].type == meant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "flaot32"}, "Did you mean 'float32'"),
        ({"to": "string"}, "no numeric type named 'string'"),
        ({"to": "half"}, "both float16"),
        ({"match": "("}, "not a regular expression"),
        ({"match": "logit$"}, "Nothing matches.* int64: 'ids'; float16: 'past', 'logits'"),
        ({"source": "int32"}, "no input or output has the type int32"),
        ({"to": "bfloat16"}, "opset 11 cannot cast .* --opset 13"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(InputError, match=message):
        qwright.cast_io(parse(DECODER, opset=11), **options)


def test_no_weight_is_read_whole(tmp_path, monkeypatch):
    graph = "g (float16[1,4096] x) => (float16[1,4096] y) { y = MatMul(x, w) }"
    weight = np.ones((4096, 4096), "float16")
    path = store(parse(graph, weights={"w": weight}), tmp_path / "m.onnx", "m.onnx.data")
    qwright.cast_io(parse(HALF), verify=False)  # imports are not what is measured
    tracemalloc.start()
    qwright.cast_io(path, tmp_path / "o.onnx", verify=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 3
    assert (tmp_path / "o.onnx.data").read_bytes() == weight.tobytes()
    monkeypatch.delattr(WeightFile, "read")
    assert qwright.cast_io(path, verify=False).model.graph.inputs[0].dtype == ir.DataType.FLOAT


@pytest.mark.parametrize(("sample", "fault"), [(2**31, "input 'x'"), (2**20, "output 'y'")])
def test_data_that_does_not_fit_fails(sample, fault, tmp_path):
    model = parse("g (int64[1] x) => (int64[1] y) { y = Mul(x, x) }")
    options = {"source": "int64", "to": "int32"}
    report = qwright.cast_io(model, data=[{"x": [7]}], **options).report
    assert "int32 holds only whole numbers from -2147483648 to 2147483647" in report.warnings[0]
    assert report.verification.outputs[0].identical
    with pytest.raises(VerificationError, match=f"sample 1 of the data, {fault} holds"):
        qwright.cast_io(model, tmp_path / "o.onnx", data=[{"x": [7]}, {"x": [sample]}], **options)
    assert not list(tmp_path.iterdir())


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(parse(DECODER), tmp_path / "m.onnx")

    def invoke(options):
        return CliRunner().invoke(app, f"cast-io m.onnx -o o.onnx {options}")

    for bad in ("--match [", "--match nothing", "--from nonsense"):
        done = invoke(bad)
        assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert not (tmp_path / "o.onnx").exists()
    shown = invoke("").stdout
    assert "input past is now float32, not float16" in shown
    assert "outputs logits, present are now float32, not float16" in shown
    assert "Verified: the same bits in the original's types" in shown
    assert "may not fit" in invoke("--from int64 --to int32 -q").stderr
    (edge,) = json.loads(invoke("--from half --to double --match logits --json").stdout)[
        "interface"
    ]
    assert (edge["name"], edge["previous_type"], edge["type"]) == ("logits", "float16", "float64")
    assert interface(tmp_path / "o.onnx")[2] == ("logits", "float64")
