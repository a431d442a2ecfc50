"""The qnn table against the real provider. Compiling is enough to see where a node goes."""

import numpy as np
import pytest

import qwright
from qwright.targets import TARGETS
from tests import backends, support
from tests.rewrite import fitting
from tests.targets import qnn_edges
from tests.targets.catalog import PLAIN, in_codes, in_type, is_valid
from tests.targets.graphs import DYNAMIC_PRODUCT, GELU, MOVED_CODES, QUANTIZED_GELU, TWO_ISLANDS
from tests.targets.qnn_edges import unit
from tests.targets.specimens import bias, disagreements, model_of, stored

pytestmark = pytest.mark.backend

ROWS = TARGETS["qnn"].operators
LISTED = [specimen for name, specimen in PLAIN.items() if name in ROWS]
_HELD_ELSEWHERE = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger"}


def test_every_row_has_a_specimen():
    assert ROWS.keys() - PLAIN.keys() == _HELD_ELSEWHERE


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int64", "bool", "uint8"])
def test_types(dtype):
    specimens = [in_type(specimen, dtype) for specimen in LISTED]
    is_float = dtype.startswith("float")
    valid = [s for s in specimens if is_valid(s) and (is_float or s.operator != "GridSample")]
    assert disagreements([s for s in valid if _is_known_to_the_cpu(s)], "qnn") == []


def _is_known_to_the_cpu(specimen):
    """The CPU's table lists the types of common operators only, and lacks this one."""
    return (specimen.operator, specimen.dtype) != ("Einsum", "uint8")


@pytest.mark.parametrize("codes", ["uint8", "int8", "uint16", "int16"])
def test_codes(codes):
    specimens = [in_codes(s, codes) for s in LISTED if ROWS[s.operator].codes]
    assert disagreements(specimens, "qnn") == []


def test_operators_without_a_row():
    names = ("Acos", "Celu", "Softsign", "ReduceProd", "ReduceL1", "IsInf", "Trilu")
    assert disagreements([in_type(PLAIN[name], "float32") for name in names], "qnn") == []


@pytest.mark.parametrize("group", qnn_edges.GROUPS)
def test_either_side_of_each_limit(group):
    assert disagreements(list(group()), "qnn") == []


@pytest.mark.parametrize("graph", [GELU, QUANTIZED_GELU, DYNAMIC_PRODUCT, MOVED_CODES, TWO_ISLANDS])
def test_groups_and_partitions(graph):
    model = support.parse(graph, opset=13)
    found, session = qwright.check(model, target="qnn").check, backends.session(model, "qnn")
    fallen = [problem.operator for problem in found.fallbacks for _ in problem.nodes]
    assert sorted(fallen) == sorted(backends.on_cpu(session))
    assert len(found.partitions) == sum(not part.on_cpu for part in backends.assignment(session))


@pytest.mark.parametrize(
    ("given", "verdict"),
    [(bias(4), "whole"), (bias(4, scale=1.0), "whole"), (stored(4, codes="none"), "wrong")],
)
def test_a_bias_is_called_wrong_where_the_npu_gets_it_wrong(given, verdict):
    model, feed = (
        model_of([unit("Conv").given(2, given)]),
        {"case0_in0": np.ones((1, 4, 8, 8), "B")},
    )
    (expected,) = support.run(model, feed).values()
    (found,) = backends.run(model, feed, "qnn", optimized=False).values()
    assert (np.abs(found.astype(int) - expected).max() > 1) == (verdict == "wrong")
    assert qwright.check(model, target="qnn").check.verdict == verdict


def read_with(grid):
    body = f"p = Tanh(a) p_q = Q(p, fine, z) p2 = DQ(p_q, {grid}) b = Abs(p2)"
    return fitting.quantized(fitting.TOKENS, fitting.TOKENS, body)


@pytest.mark.parametrize(
    ("model", "verdict"),
    [
        (fitting.two_constants(), "wrong"),
        (fitting.two_constants("full, fine, z"), "wrong"),
        (fitting.two_constants("full, fine, z0"), "whole"),
        (read_with("s, z"), "wrong"),
        (read_with("fine, z"), "whole"),
    ],
)
def test_codes_with_two_scales_are_called_wrong_as_the_npu_gets_them(model, verdict):
    feed = support.random_feed(model)
    found = backends.run(model, feed, "qnn")["y"]
    assert (support.sqnr(support.run(model, feed)["y"], found) < 20) == (verdict == "wrong")
    assert qwright.check(model, target="qnn").check.verdict == verdict
