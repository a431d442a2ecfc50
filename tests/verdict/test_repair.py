"""A default plan under its floor is repaired, and a goal may be an agreement."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import qwright
from qwright.pipeline import trials
from qwright.runtime.session import RunError
from tests.quantization.decoders import decoder, prompts
from tests.support import as_proto, fired, parse, run

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("f")


WEIGHTS = {"u": normal(64, 64) / 8, "v": normal(64, 64) / 8, "w": normal(64, 10)}
FEATURES, SPIKES = normal(600, 64), 700 * RNG.random((600, 1), "f")


def classifier():
    """Its first layer reads a loud common level, which its weights cancel."""
    body = (
        "a = MatMul(x, u) r = Tanh(a) b = MatMul(r, v) s = Relu(b) h = MatMul(s, w) y = Softmax(h)"
    )
    weights = WEIGHTS | {"u": WEIGHTS["u"] - WEIGHTS["u"].mean(axis=0)}
    return parse(f"g (float[N,64] x) => (float[N,10] y) {{ {body} }}", weights=weights)


def same_top1(result, x):
    a, b = (
        np.concatenate([run(m, {"x": row[None]}, optimized=True)["y"] for row in x])
        for m in (classifier(), result)
    )
    return (a.argmax(1) == b.argmax(1)).mean()


def test_a_ruined_classifier_is_repaired():
    x = FEATURES + SPIKES
    data, unseen = {"x": x[:64]}, x[400:]
    assert same_top1(qwright.quantize(classifier(), data=data, verify=False), unseen) < 0.8
    result = qwright.quantize(classifier(), data=data)
    search = result.report.search
    assert same_top1(result, unseen) >= 0.9 and fired(result)
    assert "classification" in search.repairs
    assert [trial.time_share <= 1.02 for trial in search.trials if trial.chosen] == [True]
    assert "above the task" in result.report.to_html()


def test_a_default_above_its_floor_is_left_as_it_is():
    result, unverified = (
        qwright.quantize(classifier(), data={"x": FEATURES[:64]}, verify=x) for x in (True, False)
    )
    assert result.report.search is None and as_proto(result) == as_proto(unverified)
    assert "16 samples cannot settle" in " ".join(result.report.notes)


def test_the_plan_without_data_saves_a_model_from_data_that_is_unlike_its_inputs(monkeypatch):
    monkeypatch.setattr("qwright.quantization.quantizer.allocate", lambda *_: {})  # static ranges
    quiet = [{"x": rows} for rows in np.random.default_rng(1).uniform(-0.02, 0.02, (16, 64, 64))]
    real = {"x": FEATURES[100:164]}
    result = qwright.quantize(classifier(), data=quiet, eval_data=real, latency_at={"N": 8})
    assert same_top1(result, FEATURES[400:]) >= 0.9
    assert [t.name for t in result.report.search.trials if t.chosen] == ["the plan without data"]
    assert as_proto(result).graph.node == as_proto(qwright.quantize(classifier())).graph.node
    assert any("rejected" in note for note in result.report.notes)


def test_an_agreement_is_searched_for():
    data, unseen = {"x": FEATURES[:200]}, FEATURES[300:]
    plain = qwright.quantize(classifier(), to="int4", data=data, min_agreement=0.5)
    result = qwright.quantize(classifier(), to="int4", data=data, min_agreement=0.97)
    assert same_top1(plain, unseen) < 0.95 and same_top1(result, unseen) >= 0.97
    assert result.report.search.min_agreement == 0.97 <= result.report.verification.task.agreement


def test_an_agreement_out_of_reach_writes_nothing(tmp_path):
    options = {"to": "int2", "max_size": 0.006, "min_agreement": 0.99}
    with pytest.raises(qwright.VerificationError, match=r"agreement on classification.*under 99%"):
        qwright.quantize(classifier(), tmp_path / "out.onnx", data={"x": FEATURES[:64]}, **options)
    assert not list(tmp_path.iterdir())


def test_a_recipe_repairs_and_takes_a_task_an_agreement_and_eval_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "m.onnx")
    x = FEATURES + SPIKES
    np.savez("d.npz", x=x[:64])
    np.savez("e.npz", x=x[100:140])

    def result(*keys):
        top = "\n".join(
            ["version = 1", "model = 'm.onnx'", "output = 'o.onnx'", "data = 'd.npz'", *keys]
        )
        Path("r.toml").write_text(f"{top}\n[[steps]]\ncommand = 'quantize'")
        return qwright.run("r.toml")

    assert same_top1(result(), x[400:]) >= 0.9
    report = result("eval-data = 'e.npz'", "min-agreement = 0.95").report
    assert report.search.min_agreement == 0.95 and report.verification.task.samples == 40
    assert result("task = 'embedding'").report.verification.task.name == "embedding"
    np.savez("e.npz", x=x[100:120])
    assert result("eval-data = 'e.npz'", "min-agreement = 0.95").report.verification.samples == 20


def test_a_language_models_size_is_spent_by_kl():
    model, data = decoder(), prompts(12)
    smallest = qwright.quantize(model, to="int4", data=data, max_size=1e3).report
    chosen = next(trial for trial in smallest.search.trials if trial.chosen)
    assert chosen.loss == min(trial.loss for trial in smallest.search.trials)
    assert smallest.verification.task.name == "language"


def test_layers_are_ranked_by_the_tasks_loss():
    """A shift of all logits is much noise, and changes no prediction."""
    graph = """g (int64[N,T] ids) => (float[N,T,50] y) { e = Gather(table, ids)
        [blur] h = MatMul(e, w) [shift] s = MatMul(e, v) y = Add(h, s) }"""
    weights = {"table": normal(50, 16), "w": normal(16, 50), "v": normal(16, 1)}
    spoiled = weights | {
        "w": weights["w"] + normal(16, 50) / 20,
        "v": weights["v"] + normal(16, 1) / 5,
    }
    models = (parse(graph, weights=each) for each in (weights, spoiled))
    found = qwright.compare(
        *models, data={"ids": RNG.integers(50, size=(4, 9))}, layers=True
    ).layers
    blur, shift = (found.layers[index] for index in found.worst)
    assert (blur.node, shift.node) == ("blur", "shift") and shift.output_db < blur.output_db


def test_a_plan_that_does_not_run_is_reported(monkeypatch):
    def refuse(*_):
        raise RunError(ValueError("no kernel"))

    monkeypatch.setattr(trials, "_compare", refuse)
    report = qwright.quantize(classifier(), data={"x": FEATURES[:16]}).report
    assert any("does not run: no kernel" in warning for warning in report.warnings)


@pytest.mark.parametrize("options", [{}, {"min_agreement": 0}])
def test_an_output_that_the_task_does_not_read_keeps_its_floor(options):
    graph = """g (float[N,64] x, float[N,64] loud) => (float[N,10] y, float[N,64] other) {
        h = MatMul(x, w) y = Softmax(h) other = MatMul(loud, u) }"""
    model = parse(graph, weights={"w": WEIGHTS["w"], "u": WEIGHTS["u"] - WEIGHTS["u"].mean(axis=0)})
    data = {"x": FEATURES[:32], "loud": (FEATURES + SPIKES)[:32]}
    report = qwright.quantize(model, data=data, **options).report
    assert report.search.trials[0].sqnr_db < 10 and report.verification.outputs[1].sqnr_db > 20
