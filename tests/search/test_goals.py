"""`--min-sqnr`, `--max-size` and `metric=`, judged on samples that qwright has not seen."""

import numpy as np
import pytest

import qwright
from qwright.quantization import rounding
from tests import backends
from tests.quantization.decoders import decoder, prompts
from tests.quantization.halves import run_truly
from tests.search.models import BRANCHES, WIDTH, branches, convolutions, images, quality, rows
from tests.support import as_proto, fired, operators, run, sqnr

DATA, UNSEEN = rows(32), rows(16, seed=900)


def in_float(result):
    return {name for d in result.report.declined if "goal" in d.reason for name in d.nodes}


def size(result):
    return result.report.after.bytes


@pytest.mark.parametrize("data", [DATA, None])
@pytest.mark.parametrize("guilty", [0, 4])
def test_only_the_guilty_layer_is_raised(guilty, data):
    model = branches(guilty)
    goal = quality(model, qwright.quantize(model, data=data), UNSEEN) + 6
    result = qwright.quantize(model, data=data, min_sqnr=goal)
    assert in_float(result) == {f"m{guilty}"}
    assert quality(model, result, UNSEEN) >= goal


def test_a_default_plan_that_suffices_is_left_as_it_is():
    plain = qwright.quantize(branches(), data=DATA)
    reached = plain.report.verification.outputs[0].sqnr_db
    result = qwright.quantize(branches(), data=DATA, min_sqnr=reached - 0.1)
    assert as_proto(result) == as_proto(plain) and result.report.search is None


def test_a_higher_goal_raises_more_and_no_more_than_it_needs():
    model, counts = branches(gain=2), []
    start = quality(model, qwright.quantize(model, data=DATA), UNSEEN)
    for step in (2, 5, 8):
        result = qwright.quantize(model, data=DATA, min_sqnr=start + step)
        assert start + step <= quality(model, result, UNSEEN) < start + step + 4
        counts.append(len(in_float(result)))
    assert counts == sorted(set(counts))


def test_the_smallest_plan_computes_in_float_before_it_stores_in_float():
    model = branches(gain=1)
    plain = qwright.quantize(model, data=DATA)
    goal = quality(model, plain, UNSEEN) + 0.7
    fast, small = (
        qwright.quantize(model, data=DATA, min_sqnr=goal, prefer=p) for p in ("speed", "size")
    )
    assert size(small) <= size(plain) < size(fast)
    assert fired(fast).get("int8-weight", 0) < len(in_float(fast)) <= fired(small)["int8-weight"]
    assert min(quality(model, result, UNSEEN) for result in (fast, small)) >= goal - 0.3


def test_a_goal_out_of_reach_gives_the_best_figure_and_no_file(tmp_path):
    with pytest.raises(
        qwright.VerificationError, match=r"under 120 dB.*best of \d plans"
    ) as caught:
        qwright.quantize(branches(), tmp_path / "out.onnx", data=DATA, min_sqnr=120)
    report = caught.value.report
    reached = report.verification.outputs[0].sqnr_db
    assert f"{reached:.1f} dB" in str(caught.value) and not list(tmp_path.iterdir())
    assert reached > report.search.trials[0].sqnr_db + 20
    assert sum(change.count for change in report.changes) == 1


def test_a_size_is_spent_on_the_guilty_layer():
    model = branches(guilty=2)
    room = (size(qwright.quantize(model, data=DATA)) + 4 * WIDTH**2) / 1e6
    result = qwright.quantize(model, data=DATA, max_size=room)
    assert size(result) <= room * 1e6
    assert [i for i in range(BRANCHES) if f"w{i}" in result.model.graph.initializers] == [2]


BLOCKED = {"int4-blocked", "int6-blocked", "int8-blocked"}


def test_a_size_under_int8_starts_from_int4_unless_a_format_is_given():
    room = 0.85 * BRANCHES * WIDTH**2 / 1e6
    result = qwright.quantize(branches(guilty=1), data=DATA, max_size=room)
    assert size(result) <= room * 1e6 and set(fired(result)) == BLOCKED
    assert "w1_int8" in result.model.graph.initializers
    with pytest.raises(qwright.VerificationError, match=r"smallest plan takes 0\.1\d* MB.*--to"):
        qwright.quantize(branches(), data=DATA, max_size=room, to="int8")


def test_a_size_bounds_the_search_for_an_accuracy():
    room = size(qwright.quantize(branches(), data=DATA)) / 1e6 + 0.01
    with pytest.raises(qwright.VerificationError, match="fits in --max-size") as caught:
        qwright.quantize(branches(), data=DATA, min_sqnr=52, max_size=room)
    assert caught.value.report.after.bytes <= room * 1e6


def test_a_users_metric_is_met():
    model, feed = branches(guilty=5), rows(1, seed=500)[0]
    expected = run(model, feed)["y"]

    def metric(running):
        return -np.abs(running(feed)["y"] - expected).mean()

    plain = qwright.quantize(model, data=DATA)
    bound = metric(lambda given: run(plain, given)) / 2
    result = qwright.quantize(model, data=DATA, metric=(metric, bound))
    assert in_float(result) == {"m5"} and metric(lambda given: run(result, given)) >= bound
    assert [t.metric >= bound for t in result.report.search.trials if t.chosen] == [True]
    with pytest.raises(qwright.VerificationError, match=r"the metric is -\d.*under 1"):
        qwright.quantize(model, data=DATA, metric=(metric, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": 0}, "--max-size"),
        ({"max_size": np.nan}, "--max-size"),
        ({"prefer": "sise", "min_sqnr": 20}, "Did you mean 'size'"),
        ({"prefer": "size"}, "--min-sqnr"),
        ({"metric": len}, "function and its least value"),
        ({"metric": (len, "high")}, "function and its least value"),
        ({"metric": (lambda _: None, 1)}, "one number"),
        ({"metric": (lambda running: running({"z": 1}), 1)}, "metric's feed"),
    ],
)
def test_a_bad_goal_is_refused(options, message):
    with pytest.raises(qwright.InputError, match=message):
        qwright.quantize(branches(), **options)


@pytest.mark.parametrize("target", ["cpu", "qnn"])
@pytest.mark.parametrize("step", [3, 9, 15])
def test_convolutions_are_raised_beside_equalized_ones(target, step):
    model, unseen, options = convolutions(), images(16, 900), {"data": images(32), "target": target}
    judge = {"judge": run} if target == "qnn" else {}  # whose fused kernels saturate without VNNI
    goal = quality(model, qwright.quantize(model, **options), unseen, **judge) + step
    result = qwright.quantize(model, min_sqnr=goal, **options)
    assert quality(model, result, unseen, **judge) >= goal - 0.3
    assert result.report.search.trials[0].sqnr_db < goal


@pytest.mark.backend
def test_a_raised_model_runs_whole_on_the_npu():
    model, feed = convolutions(), images(1, 900)[0]
    result = qwright.quantize(model, target="qnn", data=images(32), min_sqnr=44)
    session = backends.session(result, "qnn")
    assert in_float(result) and backends.on_cpu(session) == []
    assert sqnr(run(model, feed)["y"], session.run(None, feed)[0]) > 43


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("to", ["int8", "int4", "int4,fp16"])
def test_a_decoder_keeps_each_shared_weight_once(to, merged):
    model = decoder(merged=merged)
    data = prompts(8, merged=merged) + prompts(8, past=4, merged=merged)
    plain = qwright.quantize(model, to=to, data=data, min_sqnr=-99).report.verification
    goal = min(error.sqnr_db for error in plain.outputs) + 6
    result = qwright.quantize(model, to=to, data=data, min_sqnr=goal)
    assert quality(model, result, prompts(4, seed=5, merged=merged), "logits") >= goal - 1
    stored = [
        value.name.removesuffix("_fp16") for value in result.model.graph.initializers.values()
    ]
    assert not any(f"{name}_int{bits}" in stored for name in stored for bits in (4, 8))


def test_blocks_are_widened_before_they_go_to_float():
    model = branches(guilty=2)
    goal = quality(model, qwright.quantize(model, to="int4"), UNSEEN) + 6
    result = qwright.quantize(model, to="int4", min_sqnr=goal)
    assert fired(result) == {"int4-blocked": BRANCHES - 1, "int8-blocked": 1}
    assert quality(model, result, UNSEEN) >= goal


def test_float16_leaves_the_sensitive_stretch_in_float32():
    model = branches(guilty=1)
    plain = qwright.quantize(model, to="fp16", data=DATA)
    goal = quality(model, plain, UNSEEN[:2], judge=run_truly) + 5
    result = qwright.quantize(model, to="fp16", data=DATA, min_sqnr=goal)
    assert quality(model, result, UNSEEN[:2], judge=run_truly) >= goal - 1
    assert "m1" in in_float(result) and size(result) < result.report.before.bytes


def test_the_search_rounds_no_weight_twice_and_tries_few_plans(monkeypatch):
    rounded, original = [], rounding._round
    monkeypatch.setattr(
        rounding, "_round", lambda job: rounded.extend(x.key for x in job[-1]) or original(job)
    )
    result = qwright.quantize(branches(gain=1), data=DATA, min_sqnr=44)
    assert len(set(rounded)) == len(rounded) and 1 < len(result.report.search.trials) <= 5
    assert "MatMul" in operators(result)


def test_the_same_goal_gives_the_same_model():
    first, second = (qwright.quantize(convolutions(), data=images(16), min_sqnr=38) for _ in "ab")
    assert first.report.search and as_proto(first) == as_proto(second)


def test_a_trials_figure_is_the_one_that_judged_it():
    search = qwright.quantize(convolutions(), data=images(40), min_sqnr=38).report.search
    assert search.samples == 40 and not search.trials[0].meets_goal
    assert all(trial.meets_goal == (trial.sqnr_db >= 38) for trial in search.trials)
