import itertools
import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.graph.load import open_model
from qwright.graph.weights import WeightFile
from qwright.shapes import Shapes
from tests import support
from tests.shapes.oracle import assert_holds, shapes_of

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] at0 = {0},
    int64[1] at1 = {1}, int64[1] at2 = {2}, int64[1] back = {-1}, int64[1] far = {512},
    int64[1] end = {9223372036854775807}, float half = {0.5}, bool yes = {1}>"""


def graph(body, inputs="float[B,S,6] x", **options):
    return support.parse(f"g ({inputs}) => (y) {CONSTANTS} {{ {body} }}", **options)


def feeds(model, *sizes):
    for chosen in sizes:
        yield {
            value.name: np.ones(
                [d.dim_value or chosen[d.dim_param] for d in value.type.tensor_type.shape.dim], "f"
            )
            for value in model.graph.input
        }


LENGTH = "s = Shape(x) n = Gather(s, one) n1 = Unsqueeze(n, at0) "


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Slice(x, at0, far, at1)", "float32[B, min(512, S), 6]"),
        (
            "s = Shape<start = 1, end = 2>(x) n = Neg(s) y = Slice(x, n, end, at1)",
            "float32[B, S, 6]",
        ),
        ("y = Slice(x, at1, end, at1)", "float32[B, max(0, S - 1), 6]"),
        ("y = Slice(x, at0, end, at1, at2)", "float32[B, (S + 1)//2, 6]"),
        ("y = Concat<axis = 1>(x, x, x)", "float32[B, 3*S, 6]"),
        ("y = Flatten<axis = 2>(x)", "float32[B*S, 6]"),
        ("y = Reshape(x, back)", "float32[6*B*S]"),
        ("t = Concat<axis = 0>(at0, back, at2) y = Reshape(x, t)", "float32[B, 3*S, 2]"),
        (LENGTH + "y = Range(zero, n, two)", "int64[(S + 1)//2]"),
        (LENGTH + "t = Concat<axis = 0>(n1, n1) y = ConstantOfShape(t)", "float32[S, S]"),
        (LENGTH + "t = Concat<axis = 0>(n1, at1, at2) y = Tile(x, t)", "float32[B*S, S, 12]"),
        (LENGTH + "p = Concat<axis = 0>(n1, at1) y = Pad(x, p, , at0)", "float32[B + S + 1, S, 6]"),
        (
            LENGTH + "t = Concat<axis = 0>(n1, back, back, back) e = Equal(t, back)"
            " w = Where(e, at1, t) y = Expand(x, w)",
            "float32[S, B, S, 6]",
        ),
        (
            LENGTH + "f = Cast<to = 1>(n1) h = Mul(f, half) c = Ceil(h) i = Cast<to = 7>(c)"
            ' y = Resize<axes = [1]>(x, "", "", i)',
            "float32[B, (S + 1)//2, 6]",
        ),
        (
            'k = Constant<value_floats = [1.0, 1.5, 2.0]>() y = Resize(x, "", k)',
            "float32[B, (3*S)//2, 12]",
        ),
        ("p = Slice(x, at0, far, at1) y = Add(x, p)", "float32[B, S, 6]"),
        ("a, y = Split<axis = 1, num_outputs = 2>(x)", "float32[B, S - ((S + 1)//2), 6]"),
        ('y = Einsum<equation = "b...c,bsc->...sb">(x, x)', "float32[S, S, B]"),
        (
            "q = SplitToSequence<axis = 1>(x) y = ConcatFromSequence<axis = 0>(q)",
            "float32[B*S, 1, 6]",
        ),
        ("o = Optional(x) y = OptionalGetElement(o)", "float32[B, S, 6]"),
    ],
)
def test_symbols_and_values_are_carried(body, expected):
    model = graph(body)
    assert shapes_of(model)["y"] == expected
    found = assert_holds(model, feeds(model, {"B": 2, "S": 5}, {"B": 3, "S": 8}))
    assert found.assumptions == []


def test_every_slice_at_every_size():
    indices, nodes, weights = (-(2**63), -5, -2, -1, 0, 1, 3, 2**63 - 1), [], {}
    for index, bounds in enumerate(itertools.product(indices, indices, (1, 2, -1, -3))):
        weights |= {f"{name}{index}": np.array([v]) for name, v in zip("abc", bounds, strict=True)}
        nodes.append(f"y{index or ''} = Slice(x, a{index}, b{index}, at0, c{index})")
    model = graph("\n".join(nodes), "float[S] x", weights=weights)
    assert_holds(model, feeds(model, *({"S": size} for size in range(7))), resolved=False)


@pytest.mark.parametrize(
    "padding", ["pads = [1, 2]", 'auto_pad = "SAME_UPPER"', 'auto_pad = "VALID"']
)
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(
    "call",
    [
        "Conv<{}>(x, w)",
        "ConvTranspose<{}>(x, w)",
        "MaxPool<kernel_shape = [3], {}>(x)",
        "AveragePool<kernel_shape = [3], ceil_mode = 1, {}>(x)",
    ],
)
def test_windows_at_every_size(call, stride, padding):
    body = "y = " + call.format(f"strides = [{stride}], {padding}")
    model = graph(body, "float[1,2,S] x", weights={"w": np.ones((2, 2, 3), "f")}, opset=22)
    assert_holds(model, feeds(model, *({"S": size} for size in range(3, 13))))


def test_a_transposed_convolution_that_cannot_be_padded_to_fit():
    body = 'y = ConvTranspose<strides = [4], auto_pad = "SAME_UPPER">(x, w)'
    model = graph(body, "float[1,2,S] x", weights={"w": np.ones((2, 2, 3), "f")})
    assert_holds(model, feeds(model, {"S": 3}, {"S": 4}))


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
def test_a_dilated_pool_that_is_padded_to_fit(pool):
    body = f'y = {pool}<kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER">(x)'
    model = graph(body, "float[1,2,7] x")
    assert_holds(model, feeds(model, {}), resolved=False)


@pytest.mark.parametrize(
    ("height", "width", "limit", "resolved"),
    [(14, 7, 31, False), (22, 11, 15, False), (14, 7, 30, True), (4, 2, 5, True)],
)
def test_an_aspect_ratio_that_rounds_a_half(height, width, limit, resolved):
    body = 'y = Resize<keep_aspect_ratio_policy = "not_larger">(x, "", "", box)'
    model = graph(body, f"float[{height},{width}] x", weights={"box": np.int64([limit, limit])})
    assert_holds(model, feeds(model, {}), resolved=resolved)


@pytest.mark.parametrize("axis", ["", "<axis = 0>"])
def test_a_condition_that_is_longer_than_the_data(axis):
    body, weights = f"y = Compress{axis}(x, keep)", {"keep": np.array([1, 0, 1, 1], bool)}
    model = graph(body, "float[2] x", weights=weights)
    assert_holds(model, feeds(model, {}))
    open_ended = qwright.infer_shapes(graph(body, "float[S] x", weights=weights)).report.shapes
    assert [found.text for found in open_ended.assumptions] == ["S is at least 4"]


def test_an_empty_cache():
    model = graph(
        "all = Concat<axis = 0>(past, x) p = Shape<end = 1>(past) y = Slice(all, p, end)",
        "float[P,4] past, float[S,4] x",
    )
    assert shapes_of(model) == {"all": "float32[P + S, 4]", "p": "int64[1]", "y": "float32[S, 4]"}
    assert_holds(model, feeds(model, {"P": 0, "S": 3}, {"P": 2, "S": 1}))


def test_zero_in_a_reshape():
    shapes = shapes_of(support.trap("reshape_zero_minus_one"))
    assert (shapes["y"], shapes["y_empty"]) == ("float32[6, 2*N, 2]", "float32[0, 0, 3]")


@pytest.mark.parametrize(
    ("body", "inputs", "expected", "assumption"),
    [
        (
            "y = Add(x, v)",
            "float[A] x, float[B] v",
            "float32[max(A, B)]",
            "A and B are never 0 and 1",
        ),
        (
            LENGTH + "t = Concat<axis = 0>(n1, back) y = Reshape(x, t)",
            "float[B,S] x",
            "float32[S, B]",
            "S is not 0",
        ),
    ],
)
def test_an_assumption_is_listed_and_hidden_from_rewrites(body, inputs, expected, assumption):
    model = graph(body, inputs)
    assert shapes_of(model)["y"] == expected
    assert [a.text for a in qwright.infer_shapes(model).report.shapes.assumptions] == [assumption]
    loaded = open_model(model).load()
    assert not Shapes(loaded)[loaded.graph.outputs[0]].is_resolved()


def test_sizes_that_depend_on_data_get_symbols_of_their_own():
    model = graph("a = NonZero(x) n = Neg(x) b = NonZero(n) y = Concat<axis = 1>(a, b)")
    shapes = shapes_of(model)
    assert [shapes[name] for name in "aby"] == [
        "int64[3, nonzero_1]",
        "int64[3, nonzero_2]",
        "int64[3, nonzero_1 + nonzero_2]",
    ]
    (lost,) = qwright.infer_shapes(model).report.shapes.lost
    assert (lost.text, lost.nodes) == ("NonZero: a size depends on data", ["a", "b"])


def test_inference_goes_on_past_an_unknown_operator():
    model = support.parse(
        """g (float[B,4] x) => (y) <float16[B,9] told> {
            dark = custom.Mystery(x)  after = Relu(dark)
            told = custom.Mystery(x)  y = Concat<axis = 0>(told, told)
        }"""
    )
    shapes = shapes_of(model)
    assert (shapes["after"], shapes["y"]) == ("?[...]", "float16[2*B, 9]")
    assert [found.nodes for found in qwright.infer_shapes(model).report.shapes.lost] == [["dark"]]


def test_if_keeps_what_both_branches_agree_on():
    branches = """<then_branch = a () => (p) { p = Identity(x) },
                   else_branch = b () => (q) { q = Concat<axis = 1>(x, x) }>"""
    assert (
        shapes_of(graph(f"y = If(c) {branches}", "float[B,S] x, bool c"))["y"] == "float32[B, if_1]"
    )
    assert shapes_of(graph(f"y = If(yes) {branches}"))["y"] == "float32[B, S, 6]"


def test_a_branch_that_cannot_run_is_no_error():
    model = graph(
        """y = If(yes) <then_branch = a () => (p) { p = Identity(x) },
                       else_branch = b () => (q) { q = Squeeze(x, at2) }>"""
    )
    assert shapes_of(model)["y"] == "float32[B, S, 6]"


def test_a_loop_names_no_size_that_changes_between_iterations():
    model = graph(
        LENGTH
        + """same, grown, y = Loop(n, yes, x, x) <body = b (int64 i, bool c, float[] u, float[] v)
            => (bool d, float[] u2, float[] v2, float[] each) {
                d = Identity(c)  u2 = Neg(u)  v2 = Concat<axis = 1>(v, u)  each = Relu(u) }>"""
    )
    shapes = shapes_of(model)
    assert (shapes["same"], shapes["y"]) == ("float32[B, S, 6]", "float32[S, B, S, 6]")
    assert shapes["v2"] == "float32[B, None, 6]"
    assert shapes["grown"].startswith("float32[B, loop_")
    assert_holds(model, feeds(model, {"B": 2, "S": 3}), resolved=False)


def test_scan():
    model = graph(
        """y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
            body = b (float[] row) => (float[] out) { out = Transpose(row) }>"""
    )
    assert shapes_of(model)["y"] == "float32[6, B, S]"


def test_each_call_of_a_function_has_its_own_shapes_and_attributes():
    model = support.parse(
        """g (float[B,S] x) => (y) { a = local.Twice<along = 0>(x)  y = local.Twice(a) }
        <domain: "local", opset_import: ["" : 21]>
        Twice <along: int = 1> (v) => (w) { w = Concat<axis: int = @along>(v, v) }"""
    )
    assert shapes_of(model) == {"a": "float32[2*B, S]", "y": "float32[2*B, 2*S]"}


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (7, "y = Slice<starts = [1], ends = [4], axes = [2]>(x)", "float32[B, S, 3]"),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0]>(x)", "float32[B, S, 12]"),
        (9, "y = TopK<k = 2>(x)", "float32[B, S, 2]"),
        (10, "y = Pad<pads = [0, 1, 0, 0, 2, 0]>(x)", "float32[B, S + 3, 6]"),
        (11, "a, y = Split<axis = 2, split = [1, 5]>(x)", "float32[B, S, 5]"),
        (11, "u = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(u)", "float32[B, S, 6, 1]"),
        (13, "y = ReduceMean<axes = [1], keepdims = 0>(x)", "float32[B, 6]"),
    ],
)
def test_older_opsets(opset, body, expected):
    assert shapes_of(graph(body, opset=opset))["y"] == expected


def test_names_in_inputs_are_expressions_only_if_their_parts_are_dims():
    model = graph(
        "y = Concat<axis = 0>(x, v, w)", 'float["batch-size"] x, float[n] v, float["n + 1"] w'
    )
    assert shapes_of(model)["y"] == "float32['batch-size' + 2*n + 1]"


def test_stale_declarations_are_replaced_with_a_note():
    model = support.parse(
        "g (float[B,4] x) => (float[1,4] y) <int8[B,5] r> { r = Relu(x) y = Neg(r) }"
    )
    result = qwright.infer_shapes(model)
    assert shapes_of(model) == {"r": "float32[B, 4]", "y": "float32[B, 4]"}
    assert "2 tensors: 'r' (int8[B, 5], but is float32[B, 4])" in result.report.notes[0]
    onnx.checker.check_model(support.as_proto(result), full_check=True)
    assert qwright.infer_shapes(result.model).report.notes == []


@pytest.mark.parametrize("verb", [qwright.infer_shapes, qwright.optimize])
def test_a_model_that_cannot_run(verb):
    model = support.parse(
        "g (float[B,384] x, float[512,4] w) => (float[B,4] y) { [mm] y = MatMul(x, w) }"
    )
    with pytest.raises(
        qwright.InputError, match=r"'mm' is given float32\[B, 384\], float32\[512, 4\]"
    ):
        verb(model)


def test_no_weight_is_read(tmp_path, monkeypatch):
    model = graph("y = MatMul(x, w)", weights={"w": np.ones((6, 200_000), "f")})
    onnx.save(model, tmp_path / "m.onnx")
    monkeypatch.delattr(WeightFile, "read")
    assert qwright.infer_shapes(tmp_path / "m.onnx").report.shapes.outputs[0].shape == [
        "B",
        "S",
        200_000,
    ]


@pytest.mark.parametrize("verb", [qwright.infer_shapes, qwright.optimize, qwright.quantize])
def test_fixing_dims(verb):
    model = support.parse(
        """g (float[B,S,8] x, float["S + 1",?] v) => (float[rows,8] y, float["S + 1",?] u) {
            m = MatMul(x, w)  y = Flatten<axis = 2>(m)  u = Neg(v) }""",
        weights={"w": np.eye(8, dtype="f")},
    )
    fixed = verb(model, dim={"B": 2, "S": 3, "v_dim1": 5}).model.graph
    assert [v.shape.numpy() for v in (*fixed.inputs, *fixed.outputs)] == [
        (2, 3, 8),
        (4, 5),
        (6, 8),
        (4, 5),
    ]
    with pytest.raises(qwright.InputError, match=r"'batch'.* are: B, S"):
        verb(model, dim={"batch": 1})


def test_the_command(tmp_path):
    onnx.save(graph("hidden = Relu(x) y = NonZero(hidden)"), path := tmp_path / "m.onnx")

    def shapes(*options):
        return CliRunner().invoke(app, ["shapes", str(path), *map(str, options)])

    plain = shapes().stdout
    assert "float32[B, S, 6]" in plain
    assert "1 of 2 tensors (50%)" in plain
    assert "hidden" not in plain
    assert "hidden" in shapes("-v").stdout
    report = json.loads(shapes("--json", "--dim", "B=4", "-o", tmp_path / "out.onnx").stdout)
    assert report["shapes"]["tensors"][0] == {
        "name": "hidden",
        "type": "float32",
        "shape": [4, "S", 6],
    }
    assert onnx.load(tmp_path / "out.onnx").graph.value_info[0].name == "hidden"
    assert [shapes("--dim", bad).exit_code for bad in ("B", "B=-1", "C=1")] == [2, 2, 2]
