"""Each task is recognized, and its agreement is the one worked out by hand."""

import json

import numpy as np
import onnx
import pytest

import qwright
from qwright.cli.terminal import print_report
from tests.support import parse, run

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape).astype("f")


def pair(graph, noise=0.2, **weights):
    """A model, and the same with an error in `w`."""
    spoiled = weights["w"] + noise * normal(*weights["w"].shape)
    return parse(graph, weights=weights), parse(graph, weights=weights | {"w": spoiled})


def measured(models, data, **options):
    """The task's record, and each model's first output on all the data."""
    task = qwright.compare(*models, data=data, **options).verification.task
    return task, *(next(iter(run(model, data).values())) for model in models)


def passing(expected, found, task):
    """The record for two models that give these arrays, by output name."""
    names = list(expected)
    declared = {n: f"float{list(a.shape[1:])}".replace("[", "[1,") for n, a in expected.items()}
    inputs = ", ".join(f"{declared[n]} {n}_{side}" for n in names for side in "ab")
    outputs = ", ".join(f"{declared[n]} {n}" for n in names)
    bodies = (" ".join(f"{n} = Identity({n}_{side})" for n in names) for side in "ab")
    models = (parse(f"g ({inputs}) => ({outputs}) {{ {body} }}") for body in bodies)
    data = {f"{n}_a": a for n, a in expected.items()} | {f"{n}_b": a for n, a in found.items()}
    return qwright.compare(*models, data=data, task=task).verification.task


CLASSIFIER = "g (float[N,16] x) => (float[N,8] y) { h = MatMul(x, w) y = Softmax(h) }"
LINEAR = "g (float[N,16] x) => (float[N,8] y) { y = MatMul(x, w) }"


def test_the_report_leads_with_the_same_top1(capsys):
    a = np.eye(8, dtype="f")[np.arange(64) % 8]
    b = np.concatenate([np.roll(a[:3], 1, axis=1), a[3:]])
    task = passing({"y": a}, {"y": b}, "classification")
    assert task.summary == "same top-1 on 61 of 64 samples (87 to 98%)"
    assert (task.agreement, task.samples, task.found_from) == (61 / 64, 64, "--task names it")
    report = qwright.compare(*pair(CLASSIFIER, w=normal(16, 8)), data={"x": normal(9, 16)})
    print_report(report, verbose=False)
    lead, guess, *_ = capsys.readouterr().out.splitlines()
    assert lead.startswith("same top-1 on") and "comes from a Softmax" in guess
    assert "<h1>Same top-1 on" in report.to_html()


@pytest.mark.parametrize(
    ("output", "tail"),
    [
        ("float[N,8] y", "y = Softmax(h)"),
        ("float[N,8] y", "y = LogSoftmax(h)"),
        ("float[N,8] logits", "logits = Identity(h)"),
        ("int64[N] y", "y = ArgMax<axis=1, keepdims=0>(h)"),
        ("int64[N,3] y, float[N,3] v", "v, y = TopK(h, three)"),
    ],
)
def test_classification(output, tail):
    graph = f"g (float[N,16] x) => ({output}) {{ h = MatMul(x, w) {tail} }}"
    models, data = pair(graph, w=normal(16, 8), three=np.array([3])), {"x": normal(64, 16)}
    task, *both = measured(models, data)
    a, b = (x.argmax(1) if x.dtype.kind == "f" else x.reshape(64, -1)[:, 0] for x in both)
    assert task.name == "classification" and task.agreement == (a == b).mean() < 1
    assert task.interval[0] < task.agreement < task.interval[1]


TEXT = {"ids": RNG.integers(50, size=(16, 12)), "m": np.arange(12) < RNG.integers(3, 12, (16, 1))}


def text_model(width, tail):
    graph = f"""g (int64[N,T] ids, bool[N,T] m) => (float[N,T,{width}] y) {{
        e = Gather(table, ids) rows = Unsqueeze(m, last) k = Where(rows, e, zero)
        h = MatMul(e, w) {tail} }}"""
    constants = {"last": np.array([2]), "zero": np.float32(0), "gain": np.ones(width, "f")}
    return pair(graph, table=normal(50, 16), w=normal(16, width), **constants)


def test_classification_by_token():
    task, a, b = measured(text_model(9, "y = Identity(h)"), TEXT)
    assert task.name == "classification" and task.samples == 16
    assert task.agreement == pytest.approx((a.argmax(2) == b.argmax(2))[TEXT["m"]].mean())


def test_embedding_pools_the_tokens_that_count():
    task, *both = measured(text_model(16, "y = LayerNormalization(h, gain)"), TEXT)
    a, b = ((x * TEXT["m"][..., None]).sum(1) for x in both)
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    assert task.name == "embedding" and task.agreement == pytest.approx(cosines.mean(), abs=1e-6)


def test_ranking():
    graph = "g (float[N,16] x) => (float[N,1] y) { y = MatMul(x, w) }"
    task, a, b = measured(pair(graph, w=normal(16, 1)), {"x": normal(40, 16)})
    same = (np.sign(a - a.T) == np.sign(b - b.T))[np.triu_indices(40, 1)]
    assert task.name == "ranking" and task.agreement == pytest.approx(same.mean())


def test_generation_has_no_figure_on_a_random_encoder_state():
    graph = """g (int64[N,T] ids, float[N,S,16] encoder_hidden_states) => (float[N,T,50] y) {
        e = Gather(table, ids) c = ReduceMean(encoder_hidden_states, middle) h = Add(e, c)
        y = MatMul(h, w) }"""
    models = pair(graph, table=normal(50, 16), w=normal(16, 50), middle=np.array([1]))
    task, a, b = measured(models, {"ids": TEXT["ids"], "encoder_hidden_states": normal(16, 5, 16)})
    assert task.name == "generation"
    assert task.agreement == pytest.approx((a.argmax(2) == b.argmax(2)).mean())
    record = qwright.quantize(models[0]).report.verification
    assert (record.status, record.outputs, record.task.agreement) == ("unchecked", [], None)
    assert "random 'encoder_hidden_states'" in record.unchecked[0]


def test_transcription_compares_decoded_tokens():
    def spelled(*frames):
        return {"y": 9 * np.eye(8, dtype="f")[[frames]]}

    expected = spelled(0, 1, 1, 0, 2, 0, 2, 3, 0, 0, 4, 0)
    assert (
        passing(expected, spelled(0, 0, 1, 2, 2, 0, 2, 0, 3, 4, 4, 0), "transcription").agreement
        == 1
    )
    merged = spelled(0, 1, 1, 0, 2, 2, 2, 3, 0, 0, 4, 0)
    assert passing(expected, merged, "transcription").agreement == 0.8


def test_transcription_is_known_by_its_blank():
    graph = "g (float[N,40,16] x) => (float[N,40,12] y) { h = MatMul(x, w) y = Add(h, b) }"
    data = {"x": normal(4, 40, 16)}
    for lead, name in ((7, "transcription"), (0, "tensor")):
        models = pair(graph, w=normal(16, 12), b=np.float32([lead] + [0] * 11))
        assert measured(models, data)[0].name == name


def test_segmentation():
    graph = "g (float[N,3,16,16] x) => (float[N,5,16,16] y) { y = Conv(x, w) }"
    task, *both = measured(pair(graph, w=normal(5, 3, 1, 1)), {"x": normal(6, 3, 16, 16)})
    a, b = (x.argmax(1) for x in both)
    overlaps = [((a == c) & (b == c)).sum() / ((a == c) | (b == c)).sum() for c in np.union1d(a, b)]
    assert task.name == "segmentation" and task.agreement == pytest.approx(np.mean(overlaps))


CORNERS = np.float32(
    [[10, 10, 50, 50], [100, 20, 140, 90], [30, 200, 90, 240], [300, 300, 320, 330]]
)


def joined(corners, classes, layout):
    """Four confident boxes among sixty that are not."""
    scores = np.full((64, 3), 0.01, "f")
    scores[np.arange(4), classes] = 0.9
    corners = np.concatenate([corners, np.tile(CORNERS, (15, 1))])
    centred = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    best, label = scores.max(1, keepdims=True), scores.argmax(1)[:, None]
    arrays = {
        "columns": {"y": np.hstack([centred, scores]).T},
        "objectness": {"y": np.hstack([centred, best, scores / best])},
        "suppressed": {"y": np.hstack([corners, best, label])},
        "apart": {"scores": scores, "boxes": corners},
        "softmax": {"logits": np.log(np.hstack([scores, 1 - best])), "boxes": centred / 400},
        "background": {"scores": np.hstack([1 - best, scores]), "boxes": corners},
        "labelled": {"boxes": corners, "scores": best[:, 0], "labels": label[:, 0]},
    }
    return {name: array[None].astype("f") for name, array in arrays[layout].items()}


@pytest.mark.parametrize(
    "layout", ["columns", "objectness", "suppressed", "apart", "softmax", "background", "labelled"]
)
def test_detection_matches_by_overlap_and_class(layout):
    def agreement(corners, classes):
        both = joined(CORNERS, [0, 1, 2, 0], layout), joined(corners, classes, layout)
        return passing(*both, "detection").agreement

    assert agreement(CORNERS[::-1] + 2, [0, 2, 1, 0]) == 1
    assert agreement(CORNERS, [0, 1, 2, 1]) == 0.75
    assert agreement(CORNERS + np.float32([[30], [0], [0], [15]]), [0, 1, 2, 0]) == 0.5


def test_audio_forgives_phase_but_not_pitch():
    def tone(pitch, phase=0):
        return {"y": np.sin(pitch * np.arange(8000) + phase)[None].astype("f")}

    assert passing(tone(0.3), tone(0.3, 2), "audio").agreement > 0.95
    assert passing(tone(0.3), tone(0.5), "audio").agreement < 0.2


def test_an_uncertain_task_is_tensor_unless_it_is_named_or_configured(tmp_path):
    models, data = pair(LINEAR, w=normal(16, 8)), {"x": normal(16, 16)}
    task = measured(models, data)[0]
    assert (task.name, task.agreement, task.interval) == ("tensor", None, None)
    assert measured(models, data, task="embedding")[0].name == "embedding"
    onnx.save(models[0], tmp_path / "model.onnx")
    config = {"architectures": ["BertForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    task = qwright.quantize(tmp_path / "model.onnx", data=data).report.verification.task
    assert task.name == "classification" and "config.json" in task.found_from
    (tmp_path / "config.json").write_text("[not ours")
    assert qwright.quantize(tmp_path / "model.onnx").report.verification.task.name == "tensor"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "clasification"}, "Did you mean 'classification'"),
        ({"task": "detection"}, r"needs boxes.*'y' \[1, 8\]"),
        ({"min_agreement": 0.9}, "tensor, which has no agreement"),
        ({"min_agreement": 95}, "from 0 to 1"),
        ({"min_agreement": 0.9, "data": None}, "--data or --eval-data"),
    ],
)
def test_a_task_or_an_agreement_that_does_not_apply_is_refused(options, message):
    model = parse(LINEAR, weights={"w": normal(16, 8)})
    with pytest.raises(qwright.InputError, match=message):
        qwright.quantize(model, **{"data": {"x": normal(8, 16)}, **options})


def test_generated_inputs_give_no_agreement(capsys):
    report = qwright.quantize(parse(CLASSIFIER, weights={"w": normal(16, 8)})).report
    assert (report.verification.task.name, report.verification.task.agreement) == (
        "classification",
        None,
    )
    print_report(report, verbose=False)
    assert "no evidence for real ones" in capsys.readouterr().out


def test_a_small_foreground_counts():
    expected = np.zeros((2, 2, 64, 64), "f")
    expected[:, 0], expected[:, 1, 0, :3] = 1, 2
    lost = np.minimum(expected, np.float32([1, 0])[:, None, None])
    assert passing({"y": expected}, {"y": lost}, "segmentation").agreement < 0.51


@pytest.mark.parametrize(
    ("outputs", "body", "name"),
    [
        ("float[N,4] a, float[N,3] b", "a = MatMul(p, four) b = MatMul(p, w)", "detection"),
        ("float[N,1024] audio_embeds", "audio_embeds = MatMul(p, wide)", "audio"),
    ],
)
def test_a_shape_or_a_name_alone_makes_no_task_without_an_sqnr_floor(outputs, body, name):
    graph = f"g (float[N,3,4,4] x) => ({outputs}) {{ f = Flatten(x) p = Abs(f) {body} }}"
    models = pair(graph, w=normal(48, 3), four=abs(normal(48, 4)), wide=normal(48, 1024))
    assert measured(models, {"x": normal(8, 3, 4, 4)})[0].name != name
