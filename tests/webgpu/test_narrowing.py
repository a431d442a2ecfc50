import numpy as np
import pytest

import qwright
from tests import backends
from tests.support import assert_same_outputs, fired, operators, parse, reasons, run

TABLE = {"table": np.arange(64, dtype="f").reshape(16, 4)}
POSITIONS = """g (float[N,6] x) => (float[N,6,4] y) <int64 one = {1}, float zero = {0}> {
    kept = Greater(x, zero)
    flags = Cast<to=7>(kept)
    counts = CumSum(flags, one)
    masked = Mul(counts, flags)
    positions = Add(masked, one)
    y = Gather(table, positions)
}"""
MASK = """g (int64[N,6] mask) => (float[N,1,6] y) <int64[1] axes = {1}> {
    wide = Unsqueeze(mask, axes)
    y = Cast<to=1>(wide)
}"""
NAN_TO_ZERO = """g (float[N,6] x) => (float[N,6] y) <float zero = {0}> {
    bad = IsNaN(x)
    y = Where(bad, zero, x)
}"""


def optimized(model, target="webgpu"):
    return qwright.optimize(model, target=target, verify=False)


def test_positions_are_counted_in_int32():
    result = optimized(model := parse(POSITIONS, weights=TABLE))
    assert (fired(result)["narrow-int64"], fired(result)["narrow-indices"]) == (3, 1)
    assert [n.attributes["to"].value for n in result.model.graph if n.op_type == "Cast"] == [6]
    assert_same_outputs(model, result)


def test_a_mask_is_cast_before_it_is_moved():
    result = optimized(model := parse(MASK))
    assert operators(result) == ["Cast", "Unsqueeze"]
    assert_same_outputs(model, result)


@pytest.mark.parametrize(("step", "narrows"), [(2**31 - 2, True), (2**31 - 1, False)])
def test_a_sum_is_narrowed_only_if_it_fits(step, narrows):
    model = parse(f"""g (bool[8] x) => (int64[8] y) <int64 step = {{{step}}}> {{
        wide = Cast<to=7>(x)
        y = Add(wide, step)
    }}""")
    result = optimized(model)
    assert ("narrow-int64" in fired(result)) == narrows
    assert ("may not fit" in reasons(result, "narrow-int64")) != narrows
    assert_same_outputs(model, result)


def test_nothing_is_assumed_of_an_int64_input():
    model = parse(
        """g (int64[4] mask) => (float[4,4] y) <int64 one = {1}> {
        next = Add(mask, one)
        y = Gather(table, next)
    }""",
        weights=TABLE,
    )
    assert not fired(optimized(model))


@pytest.mark.parametrize("graph", [POSITIONS, MASK, NAN_TO_ZERO])
def test_other_targets_are_left_alone(graph):
    model = parse(graph, weights=TABLE)
    assert operators(optimized(model, "cpu")) == operators(model)


@pytest.mark.backend
@pytest.mark.parametrize(("graph", "odd"), [(POSITIONS, -1), (NAN_TO_ZERO, np.nan)])
def test_the_gpu_takes_all_of_the_result(graph, odd):
    model, feed = parse(graph, weights=TABLE), {"x": np.array([[1, 2, odd, 3, odd, 4]], "f")}
    assert backends.on_cpu(backends.session(model, "webgpu"))
    result = optimized(model)
    assert not backends.on_cpu(backends.session(result, "webgpu"))
    np.testing.assert_array_equal(backends.run(result, feed, "webgpu")["y"], run(model, feed)["y"])
