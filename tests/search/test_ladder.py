"""The order of the steps, and the choice of the few that are tried."""

import math

import numpy as np
import pytest

from qwright.quantization.allocation.climbing import lowest_rung
from qwright.quantization.allocation.ladder import Budget, Ladder
from qwright.quantization.allocation.ranking import Link, Offer, Ranking


def unit(noise, time=1, nbytes=1, coarse=False):
    quantized = Offer("int", noise, time / 2, nbytes, is_coarse=coarse)
    return [quantized, Offer("float", 0, time, 4 * nbytes, is_float=True)]


def order(ladder):
    return ["".join(sorted(name for name, _ in rung.move)) for rung in ladder.rungs[1:]]


def test_the_preferred_cost_decides_and_one_unit_stays_quantized():
    ranking = Ranking({"a": unit(1, time=9), "b": unit(1, nbytes=9), "c": unit(0.01)})
    assert order(Ladder(ranking, Budget("speed"))) == ["b", "a"]
    assert order(Ladder(ranking, Budget("size"))) == ["a", "b"]


def test_a_step_that_does_not_fit_makes_way_for_smaller_ones():
    ranking = Ranking({"a": unit(99, nbytes=9), "b": unit(2), "c": unit(1), "d": unit(0.5)})
    assert order(Ladder(ranking, Budget("size", nbytes=7))) == ["b", "c"]


def test_the_units_around_a_noisy_tensor_rise_together():
    offers = {name: unit(0.1 + (name == "d") / 10, coarse=True) for name in "abcde"}
    ladder = Ladder(Ranking(offers, [Link("bc", 5, 0), Link("ab", 0.01, 0)]), Budget("speed"))
    assert order(ladder)[:2] == ["bc", "d"]
    assert ladder.rungs[1].loss == pytest.approx(0.41, abs=0.01)


def test_no_rung_costs_more_than_one_above_it():
    offers = {"a": unit(90, coarse=True), "b": unit(0.1, coarse=True), "c": unit(1), "d": unit(0)}
    ladder = Ladder(Ranking(offers, [Link("ab", 0, 5)]), Budget("speed"))
    assert order(ladder)[0] == "ab"


@pytest.mark.parametrize("is_blind", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_a_good_rung_near_the_lowest_is_found_in_few_trials(seed, is_blind):
    rng = np.random.default_rng(seed)
    foreseen = rng.lognormal(0, 1.5, 500)
    true = foreseen * rng.lognormal(0, 0.7, 500)
    ladder = Ladder(Ranking({i: unit(noise) for i, noise in enumerate(foreseen)}), Budget("speed"))
    removed = np.cumsum([sum(true[i] for i, _ in rung.move) for rung in ladder.rungs])
    lacks = rng.uniform(1, 20) + 10 * np.log10(1 - removed / true.sum())
    tried = set()

    def shortfall(rung):
        tried.add(rung)
        return math.copysign(math.inf, lacks[rung]) if is_blind else lacks[rung]

    assert 0 <= lowest_rung(ladder.rungs, shortfall) - np.argmax(lacks <= 0) <= 10
    assert len(tried) <= 10


def test_no_rung_is_found_where_none_is_good():
    ladder = Ladder(Ranking({i: unit(1) for i in range(500)}), Budget("speed"))
    tried = set()
    assert lowest_rung(ladder.rungs, lambda rung: tried.add(rung) or 0.01) is None
    assert len(tried) <= 11 and len(ladder.rungs) - 1 in tried
