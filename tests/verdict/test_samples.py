"""Samples that judge have no part in a plan, and their figures have honest intervals."""

import numpy as np
import pytest

import qwright
from qwright.runtime.data import Data
from qwright.runtime.holding_back import hold_back
from qwright.verification.estimates import Estimate, Share
from tests.search.models import branches, convolutions, images, rows
from tests.support import as_proto

FORMS = {
    "int8": (branches, rows, {}),
    "static": (convolutions, images, {}),
    "qnn": (convolutions, images, {"target": "qnn"}),
    "int4": (branches, rows, {"to": "int4"}),
    "size": (branches, rows, {"to": "int4", "max_size": 0.08}),
    "fp16": (convolutions, images, {"to": "fp16"}),
}


def poisoned(feed):
    return {"x": 40 * feed["x"] + 7}


@pytest.mark.parametrize("form", FORMS)
def test_poisoning_the_held_back_samples_changes_no_bit(form):
    build, draw, options = FORMS[form]
    clean = draw(16)
    held = hold_back(Data(clean))[1].numbers

    def result(places):
        data = [poisoned(feed) if i in places else feed for i, feed in enumerate(clean)]
        return qwright.quantize(build(), data=data, min_sqnr=-99, **options)

    plain, spoiled = result(()), result(held)
    assert as_proto(spoiled) == as_proto(plain)
    assert spoiled.report.verification.outputs != plain.report.verification.outputs
    if form != "fp16":  # which these values do not overflow
        assert as_proto(result(set(range(16)) - set(held))) != as_proto(plain)


def test_eval_data_only_judges_and_all_the_data_is_fitted_to():
    given = {"data": rows(8), "ranges": "static"}
    plain, other = (qwright.quantize(branches(), eval_data=rows(5, s), **given) for s in (500, 600))
    assert as_proto(plain) == as_proto(other) != as_proto(qwright.quantize(branches(), **given))
    assert plain.report.verification.samples == 5
    assert any("Calibrated on 8 samples" in note for note in plain.report.notes)


def test_eval_data_alone_judges_the_plan_without_data():
    result = qwright.quantize(branches(), eval_data=rows(5))
    assert as_proto(result) == as_proto(qwright.quantize(branches()))
    assert result.report.verification.inputs == "data"


def test_eval_data_that_repeats_the_data_is_a_warning():
    report = qwright.quantize(branches(), data=rows(8), eval_data=rows(3)).report
    assert "3 samples of --eval-data too" in report.warnings[0]


def test_copies_of_a_sample_go_the_same_way():
    fitted, held = hold_back(Data(rows(8) * 3))
    assert (len(fitted.feeds), len(held.feeds)) == (18, 2)
    assert {i % 8 for i in fitted.numbers}.isdisjoint(i % 8 for i in held.numbers)


def test_classes_that_come_in_turn_are_on_both_sides():
    for side in hold_back(Data(rows(64))):
        assert {number % 4 for number in side.numbers} == {0, 1, 2, 3}


@pytest.mark.parametrize("count", [4, 8, 32])
@pytest.mark.parametrize("spread", [0.1, 0.7, 1.5])
def test_the_interval_holds_a_heavy_tailed_noise(spread, count):
    rng, true = np.random.default_rng(0), np.exp(spread**2 / 2)
    draws = (Estimate(rng.lognormal(0, spread, count), np.ones(count)) for _ in range(400))
    assert np.mean([low < true < high for low, high in map(Estimate.interval, draws)]) > 0.85


@pytest.mark.parametrize("tokens", [1, 50])
def test_the_interval_holds_a_share_whose_errors_come_together(tokens):
    rng = np.random.default_rng(0)
    draws = (rng.binomial(tokens, rng.beta(1, 9, 8)).astype(float) for _ in range(400))
    intervals = [Share(errors, np.full(8, tokens)).interval() for errors in draws]
    assert np.mean([low < 0.1 < high for low, high in intervals]) > 0.88
    assert np.median(np.diff(intervals)) < (0.2 if tokens > 1 else 0.5)


def test_samples_that_differ_widely_give_a_wide_margin():
    steady, wild = (Estimate(np.array(x), np.ones(16)) for x in ([1e-3] * 16, [2e-3, 2e-5] * 8))
    assert steady.cautious == pytest.approx(1e-3) and wild.cautious > 5 * wild.value


def test_the_count_that_would_decide_does():
    needed = Share(np.zeros(8), np.ones(8)).samples_to_decide(0.1)
    assert 35 <= needed <= 45
    assert Share(np.zeros(needed), np.ones(needed)).samples_to_decide(0.1) is None


def test_blank_samples_and_copies_do_not_judge():
    blank = {"x": np.zeros_like(rows(1)[0]["x"])}
    for place in range(5):
        data = [*rows(4)[:place], blank, *rows(4)[place:]]
        assert qwright.quantize(branches(), data=data).report.verification.samples == 1
    assert qwright.quantize(branches(), data=rows(3) * 9).report.verification.samples == 3
