import numpy as np
import pytest

from qwright.rewrite.rules import all_rules
from tests.fuzz.builder import F32, Value
from tests.fuzz.checker import assert_kept, check_seed, combined
from tests.fuzz.generator import generate

FEWEST, MOST, AT_ONCE = 300, 1500, 100


@pytest.fixture(scope="module")
def findings():
    """The rarest rules fire once in some 150 graphs, so it goes on until they have."""
    found = combined(map(check_seed, range(FEWEST)))
    for start in range(FEWEST, MOST, AT_ONCE):
        if silent(found):
            found = combined([found, *map(check_seed, range(start, start + AT_ONCE))])
    return found


def silent(findings):
    return [rule.name for rule in all_rules() if not findings.firings[rule.name]]


def test_every_rule_keeps_its_promise(findings):
    assert not findings.violations, "\n".join(map(str, findings.violations))


def test_every_rule_fires(findings):
    assert silent(findings) == []


def test_a_seed_always_gives_the_same_model():
    assert all(generate(seed).model == generate(seed).model for seed in range(20))


@pytest.mark.parametrize(
    ("marks", "rounds", "passes", "fails"),
    [
        ({}, False, 0, 2e-7),
        ({}, True, 5e-5, 2e-4),
        ({"coarse": True}, False, 5e-3, 2e-2),
        ({"slack": 0.1}, False, 0.09, 0.11),
        ({"slack": 0.1}, False, 0, np.nan),
    ],
)
def test_each_promise_can_be_broken(marks, rounds, passes, fails):
    output, wanted = Value("y", F32, (4,), **marks), np.ones(4, F32)
    assert_kept(output, wanted, wanted + passes, rounds=rounds)
    with pytest.raises(AssertionError):
        assert_kept(output, wanted, wanted + fails, rounds=rounds)
