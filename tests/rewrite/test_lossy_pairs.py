import numpy as np
import pytest

import qwright
from qwright.graph.qdq import QuantBoundary
from qwright.report import VerificationError
from tests.rewrite import qdq
from tests.rewrite.qdq import CONTRIB, check, check_declines, optimize_twice, outline
from tests.support import apply_rules, as_proto, assert_same_outputs, fired, random_feed, run, trap

MERGE, STRIP, IO = "merge-qdq-pairs", "strip-qdq", "integer-io"
PAIR = "q = Q(x, s, z) d = DQ(q, s, z)"
TWO_PAIRS = f"{PAIR} p = Q(d, t, u) y = DQ(p, t, u)"
SINE = f"{PAIR} n = Sin(d) p = Q(n, t, u) y = DQ(p, t, u)"
KINDS = [
    {},
    {"storage": "uint8"},
    {"storage": "int16"},
    {"real": "float16"},
    {"storage": "uint16", "domain": CONTRIB, "opset": 17},
]


def build(body, more="", y=None, real="float32", storage="int8", domain="", opset=21, **given):
    """Each of the two grids, `s, z` and `t, u`, reaches further than the other on one side."""
    steps = 2 ** int(storage.lstrip("uint"))
    middle = steps // 2 * storage.startswith("u")
    constants = {"s": np.array(32 / steps, real), "z": np.array(middle + steps // 8, storage)}
    constants |= {"t": np.array(30 / steps, real), "u": np.array(middle - steps // 8, storage)}
    kind = real.replace("32", "")
    signature = f"({kind}[8,8] x) => ({y or kind}[8,8] y{more})"
    return qdq.build(signature, body, constants | given, domain, opset=opset)


@pytest.mark.parametrize("kind", [*KINDS, {"storage": "int4"}], ids=str)
def test_merged_pairs_keep_both_clamps(kind):
    model, is_coarse = build(TWO_PAIRS, **kind), kind.get("storage") == "int4"
    result = check(model, MERGE, "Q DQ", min_sqnr=8 if is_coarse else 30)
    feed = random_feed(model, spread=100)
    before, after = (run(m, feed)["y"] for m in (model, result))
    ends = [[y.min(), y.max()] for y in (before, after)]
    np.testing.assert_allclose(*ends, atol=1.5 if is_coarse else 0.12)


def test_merging_leaves_the_first_pair_to_its_other_readers():
    model = build(f"{TWO_PAIRS} v = Neg(d)", ", float[8,8] v")
    result, feed = check(model, MERGE, "Q DQ Q DQ Neg", min_sqnr=30), random_feed(model)
    assert [node.input[0] for node in result.graph.node].count("x") == 2
    np.testing.assert_array_equal(run(result, feed)["v"], run(model, feed)["v"])


@pytest.mark.parametrize(
    ("body", "given", "why"),
    [
        (TWO_PAIRS, {"u": np.uint8(3)}, "storage types"),
        (TWO_PAIRS, {"t": np.float16(0.1), "y": "float16", "opset": 23}, "scale types"),
        (TWO_PAIRS, {"t": np.float32(-0.1)}, "not positive"),
        (TWO_PAIRS, {"z": np.int8(-128), "u": np.int8(127)}, "nothing in common"),
        (TWO_PAIRS, {"t": np.ones(8, "f"), "u": np.ones(8, "int8")}, "one scale"),
        (f"{PAIR} p = Q(d, t, u) y = DQ(p, s, u)", {}, "scales differ"),
    ],
)
def test_pairs_that_do_not_merge(body, given, why):
    check_declines(build(body, **given), MERGE, why)


@pytest.mark.parametrize("kind", [*KINDS, {"storage": "int4"}], ids=str)
def test_stripping_gives_the_float_model(kind):
    result = apply_rules(build(SINE, **kind), STRIP)
    assert outline(result) == "Sin"
    assert_same_outputs(build("y = Sin(x)", **kind), result)


@pytest.mark.parametrize(
    ("body", "given", "expected"),
    [
        (f"{PAIR} y = Neg(d)", {"z": np.int8(-128)}, "Relu Neg"),
        ("r = Abs(x) q = Q(r, s, z) y = DQ(q, s, z)", {"z": np.int8(-128)}, "Abs"),
        ("q = Q(x, s, z) y = DQ(q, h, z)", {"h": np.float16(0.125), "y": "float16"}, "Cast"),
        ("q = Q(x, s, z) m = Transpose(q) y = DQ(m, s, z)", {}, "Transpose"),
        ("q = Q(x, s, z) y = DQ(q, s, z)", {}, "Identity"),
        (f"{PAIR} y = Neg(d)", {"more": ", int8[8,8] q"}, "Q Neg"),
        (f"{PAIR} k = Q(w, s) v = DQ(k, s) y = Add(d, v)", {"w": qdq.normal(8)}, "Q DQ Add"),
    ],
)
def test_what_stripping_leaves(body, given, expected):
    check(build(body, **given), STRIP, expected, min_sqnr=25)


@pytest.mark.parametrize(("dq", "why"), [("t, z", "scales"), ("s, u", "zero points")])
def test_a_pair_that_rescales_is_not_stripped(dq, why):
    check_declines(build(f"q = Q(x, s, z) y = DQ(q, {dq})"), STRIP, why)


@pytest.mark.parametrize(
    ("rule", "name", "fires"),
    [
        (MERGE, "double_qdq_ranges", True),
        (MERGE, "q_f32_dq_f16", False),
        (MERGE, "initializer_is_input", False),
        (MERGE, "if_outer_scales", False),
        (MERGE, "dq_is_graph_output", False),
        (STRIP, "contrib_qdq", True),
        (STRIP, "q_f32_dq_f16", True),
        (STRIP, "dq_is_graph_output", True),
        (STRIP, "if_outer_scales", True),
        (STRIP, "initializer_is_input", True),
        (STRIP, "maxpool_negative_scale", True),
    ],
)
def test_traps(rule, name, fires):
    model = trap(name)
    # Stripping also removes the saturation, so it is judged on values that never saturate.
    feeds = [random_feed(model, spread=1 if rule == STRIP else 4)]
    for result in (apply_rules(model, rule), optimize_twice(model, allow=rule)):
        assert (rule in fired(result)) == fires
        assert_same_outputs(model, result, feeds, min_sqnr=18)


@pytest.mark.parametrize("target", ["onnx", "cpu"])
@pytest.mark.parametrize(
    "kind", [*KINDS, {"s": np.linspace(0.1, 0.2, 8, dtype="f"), "z": np.arange(8, dtype="int8")}]
)
def test_the_reported_parameters_stand_in_for_q_and_dq(kind, target):
    model = build(SINE, **kind)
    result = optimize_twice(model, allow=IO, target=target)
    assert (outline(result), result.report.verification.status) == ("DQ Sin Q", "verified")
    x, y = result.report.interface
    assert [(edge.name, edge.role) for edge in (x, y)] == [("x", "input"), ("y", "output")]
    assert x.axis == (1 if "s" in kind else None)
    feed = random_feed(model, spread=2)
    given = (np.rint(feed["x"].astype("f") / np.float32(x.scale)) + x.zero_point).astype(x.type)
    found, expected = run(result, {"x": given})["y"], run(model, feed)["y"]
    assert found.dtype == y.type
    real = (found.astype("f") - y.zero_point) * np.float32(y.scale)
    np.testing.assert_array_equal(real.astype(expected.dtype), expected)


@pytest.mark.parametrize(
    ("body", "given", "why"),
    [
        (f"{PAIR} y = Add(d, x)", {}, "also used in float"),
        (f"{PAIR} p = Q(x, t, u) e = DQ(p, t, u) y = Add(d, e)", {}, "other parameters"),
        (
            f"{PAIR} p = Q<precision=10>(x, s, z) e = DQ(p, s, z) y = Add(d, e)",
            {"opset": 23},
            "other",
        ),
        (SINE, {"storage": "int4"}, "int4"),
        (
            "q = Q<block_size=4>(x, s) y = DQ<block_size=4>(q, s)",
            {"s": np.ones((8, 2), "f")},
            "block",
        ),
    ],
)
def test_an_interface_that_stays(body, given, why):
    check_declines(build(body, **given), IO, why)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("dq_is_graph_output", {"x", "mid", "y"}),
        ("s8_to_u8_output_dtype", {"x", "y"}),
        ("q_f32_dq_f16", {"y", "y2"}),
        ("if_outer_scales", set()),
        ("input_is_output", set()),
    ],
)
def test_integer_io_on_traps(name, changed):
    result = optimize_twice(trap(name), allow=IO, target="cpu")
    assert {edge.name for edge in result.report.interface} == changed
    before, after = ([v.name for v in as_proto(m).graph.output] for m in (trap(name), result))
    assert after == before


def test_wrong_parameters_fail_verification(monkeypatch):
    convert = QuantBoundary.convert
    monkeypatch.setattr(QuantBoundary, "convert", lambda self, array: convert(self, array) + 1)
    with pytest.raises(VerificationError, match=f"leave out --allow {IO}"):
        qwright.optimize(build(SINE), allow=IO)
