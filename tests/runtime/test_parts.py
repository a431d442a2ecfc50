"""A model that runs a part at a time gives what it gives whole."""

import numpy as np
import onnx_ir as ir
import pytest

from qwright.graph import cutting
from qwright.graph.names import Names
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.calibration.observers import Calibration, observe
from qwright.quantization.calibration.sequential import cut_into_parts
from qwright.quantization.operators import find_layers
from qwright.quantization.samples import Samples
from qwright.runtime.parts import Nudge, needed_after
from tests.quantization.decoders import decoder, prompts
from tests.support import parse, run

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.standard_normal((32, 32)).astype("f") / 6 for name in "uvw"}
X = {"x": RNG.standard_normal((3, 32)).astype("f")}


@pytest.fixture(autouse=True)
def a_part_for_each_weight(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_BYTES", 1)


def chain(middle, inputs="", outputs="", weights=None, **options):
    """`middle` makes b of a."""
    return parse(
        f"""g (float[N,32] x {inputs}) => (float[N,32] y {outputs})
        {{ a = MatMul(x, u) {middle} y = MatMul(b, w) }}""",
        weights=WEIGHTS | (weights or {}),
        **options,
    )


def in_parts(proto, feed, scratch, names=("y",), nudges=None):
    """The values that each named tensor took, and how many parts there were."""
    model = ir.from_proto(proto)
    Names(model)
    parts = cut_into_parts(model, scratch, names, {}, nudges or ())
    taps = {part: [name for name in names if name in part.defines] for part in parts}
    later, found = needed_after(parts, taps), {name: [] for name in names}
    for part in parts:
        feed, taken = part.run(feed, later[part], taps[part], nudges)
        part.release()
        assert not list(scratch.iterdir())
        for name, arrays in taken.items():
            found[name] += arrays
    assert not feed
    return found, len(parts)


def count_if_same(model, feed, scratch):
    found, count = in_parts(model, feed, scratch)
    (y,) = found["y"]
    np.testing.assert_allclose(y, run(model, feed)["y"], atol=1e-5)
    return count


def test_a_tensor_passes_over_a_part(tmp_path):
    assert count_if_same(chain("m = MatMul(a, v) b = Sum(m, a, x)"), X, tmp_path) == 3


def test_a_small_model_is_one_part(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_BYTES", 1 << 20)
    assert count_if_same(chain("b = MatMul(a, v)"), X, tmp_path) == 1


def test_a_sequence_stays_within_one_part(tmp_path):
    middle = """s = SequenceConstruct(a, x) m = MatMul(a, v) t = SequenceInsert(s, m)
        first = SequenceAt(t, zero) b = Add(first, m)"""
    assert count_if_same(chain(middle, weights={"zero": np.int64(0)}), X, tmp_path) == 2


def test_a_sequence_that_is_an_input_reaches_a_later_part(tmp_path):
    middle = "m = MatMul(a, v) first = SequenceAt(s, zero) b = Add(first, m)"
    model = chain(middle, ", seq(float[N,32]) s", weights={"zero": np.int64(0)})
    assert count_if_same(model, X | {"s": [-X["x"]]}, tmp_path) == 3


def test_outputs_that_are_inputs_or_constants_or_read_again(tmp_path):
    model = chain("b = MatMul(a, v)", outputs=", float[N,32] x, float[N,32] a, float[32,32] v")
    assert count_if_same(model, X, tmp_path) == 3


@pytest.mark.parametrize("given", [{}, {"gain": np.array(5, "f")}], ids=["default", "given"])
def test_an_input_with_a_default(given, tmp_path):
    model = chain("m = MatMul(a, v) b = Mul(m, gain)", ", float gain", "", {"gain": np.float32(2)})
    assert count_if_same(model, X | given, tmp_path) == 3


def branches(condition, result, then, otherwise):
    return f"""{result} = If({condition}) <
        then_branch = t () => (float[N,32] {result}1) {{ {result}1 = {then} }},
        else_branch = e () => (float[N,32] {result}2) {{ {otherwise} }}>"""


@pytest.mark.parametrize(("c", "d"), [(True, True), (False, True), (False, False)])
def test_nested_branches_are_cut_too(c, d, tmp_path):
    inner = branches("e", "b2", "MatMul(m, u)", "b22 = Neg(m)")
    middle = branches("c", "b", "MatMul(a, v)", f"m = MatMul(a, w) e = Not(d) {inner}")
    feed = X | {"c": np.array(c), "d": np.array(d)}
    assert count_if_same(chain(middle, ", bool c, bool d"), feed, tmp_path) >= 6


@pytest.mark.parametrize("inputs", ["", ", bool c"], ids=["constant", "default"])
def test_a_condition_that_no_sample_gives(inputs, tmp_path):
    middle = branches("c", "b", "MatMul(a, v)", "b2 = Neg(a)")
    assert count_if_same(chain(middle, inputs, "", {"c": np.array(True)}), X, tmp_path) == 3


def test_a_tensor_in_a_loop_is_taken_each_time(tmp_path):
    middle = """b = Loop(n, "", a) <body = l (int64 i, bool c, float[N,32] h)
        => (bool d, float[N,32] next) { d = Identity(c) next = MatMul(h, v) }>"""
    found, _ = in_parts(chain(middle, weights={"n": np.int64(2)}), X, tmp_path, ["h"])
    first = X["x"] @ WEIGHTS["u"]
    np.testing.assert_allclose(found["h"], [first, first @ WEIGHTS["v"]], atol=1e-5)


@pytest.mark.parametrize("place", [("a", None), ("b", 0)])
def test_a_nudge_reaches_the_output(place, tmp_path):
    nudges = {Nudge(*place, ir.DataType.FLOAT): X["x"]}
    found, _ = in_parts(chain("b = MatMul(a, v)"), X, tmp_path, nudges=nudges)
    expected = (X["x"] @ WEIGHTS["u"] + X["x"]) @ WEIGHTS["v"] @ WEIGHTS["w"]
    np.testing.assert_allclose(found["y"], [expected], atol=1e-5)


@pytest.mark.parametrize("merged", [False, True])
def test_many_parts_give_the_same_hessians_as_one(merged, tmp_path, monkeypatch):
    model = ir.from_proto(decoder(merged=merged))
    layers = [layer for layer in find_layers(model) if layer.node.op_type == "MatMul"]
    samples = Samples(prompts(2, merged=merged) + prompts(1, past=4, merged=merged))
    calibration = Calibration.cached(model, samples, StatisticsCache(tmp_path))
    many = observe(calibration, [], layers)
    monkeypatch.setattr(cutting, "PIECE_BYTES", 1 << 30)
    one = observe(calibration, [], layers)
    assert set(many) == set(one) == set(layers)
    for layer in layers:
        assert many[layer].rows == one[layer].rows
        np.testing.assert_allclose(*(x[layer].blocks[0].numpy() for x in (many, one)), atol=1e-4)
