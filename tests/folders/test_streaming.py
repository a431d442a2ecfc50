"""A model with state is run through each recording."""

import numpy as np
import onnx
import pytest
import soundfile

import qwright
from tests.folders.models import detector
from tests.support import parse, run, sqnr

SOUND = np.random.default_rng(0).uniform(-0.9, 0.9, (8, 20 * 64)).astype(np.float32)
CHUNKS = SOUND.reshape(8, 20, 1, 64)


def listen(model, recording):
    state, heard = np.zeros((1, 64), np.float32), []
    for chunk in recording:
        speech, state = run(model, {"audio": chunk, "h": state}, optimized=True).values()
        heard.append(speech.item())
    return np.array(heard)


def as_files(folder, save):
    folder.mkdir()
    for number, recording in enumerate(SOUND):
        save(folder / str(number), recording)
    return folder


FORMS = {
    "list": lambda _: [{"audio": each} for each in CHUNKS],
    "iterator": lambda _: ({"audio": each[:, 0]} for each in CHUNKS),
    "stacked": lambda _: {"audio": CHUNKS},
    "stacked rows": lambda _: {"audio": CHUNKS[:, :, 0]},
    "whole signals": lambda _: {"audio": SOUND},
    "arrays": lambda folder: as_files(folder, np.save),
    "wav": lambda x: as_files(x, lambda path, y: soundfile.write(f"{path}.wav", y, 16000, "FLOAT")),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_model_is_fed_its_own_state(tmp_path, form):
    a, b = detector(), detector(memory=0.8)
    record = qwright.compare(a, b, data=FORMS[form](tmp_path / "data")).verification
    before, after = (np.array([listen(model, each) for each in CHUNKS]) for model in (a, b))
    assert (record.samples, record.task.name) == (8, "classification")
    assert record.task.agreement == pytest.approx(np.mean((before > 0.5) == (after > 0.5)))
    assert record.task.agreement < 1 and "in 8 recordings" in record.task.summary
    assert record.outputs[0].sqnr_db == pytest.approx(sqnr(before, after), abs=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"min_sqnr": 33, "layers": True}, {"to": "fp16"}, {"target": "qnn"}], ids=str
)
def test_quantize_is_judged_on_whole_recordings(options):
    model, recordings = detector(), [{"audio": each} for each in CHUNKS]
    result = qwright.quantize(model, data=recordings[:6], eval_data=recordings[6:], **options)
    before, after = (np.array([listen(x, each) for each in CHUNKS[6:]]) for x in (model, result))
    found = result.report.verification.outputs[0].sqnr_db
    assert found == pytest.approx(sqnr(before, after), abs=10 if "to" in options else 0.5)
    assert [value.name for value in result.model.graph.inputs] == ["audio", "h"]


def test_exact_changes_and_recipes_take_recordings_too(tmp_path):
    onnx.save(detector(), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", audio=SOUND)
    record = qwright.optimize(tmp_path / "m.onnx", data=tmp_path / "d.npz").report.verification
    assert (record.status, record.inputs, len(record.outputs)) == ("verified", "data", 2)
    recipe = "version = 1\nmodel = 'm.onnx'\noutput = 'o.onnx'\ndata = 'd.npz'\n"
    (tmp_path / "r.toml").write_text(recipe + "[[steps]]\ncommand = 'quantize'")
    assert "recordings" in qwright.run(tmp_path / "r.toml").report.verification.task.summary


@pytest.mark.parametrize(
    "names", [("state", "stateN"), ("h0", "hn"), ("in_1", "out_1"), ("a", "b")]
)
def test_states_are_paired_by_name_or_else_by_shape(names):
    notes = qwright.compare(detector(names), detector(names), data={"audio": SOUND}).notes
    assert f"'{names[1]}' feeding '{names[0]}'" in notes[0]


def test_an_ambiguous_state_is_asked_for():
    graph = """g (float[1, 64] audio, float[1, 64] a) => (float[1, 64] y, float[1, 64] z) {
        y = Add(audio, a) z = Sin(y) }"""
    model, data = parse(graph), {"audio": SOUND}
    with pytest.raises(qwright.InputError, match=r"'y', 'z' could feed it.*--state a=OUTPUT"):
        qwright.compare(model, model, data=data)
    record = qwright.compare(model, model, data=data, state={"a": "y"}).verification
    assert [output.name for output in record.outputs] == ["z"]


def test_data_that_merely_lacks_an_input_is_refused():
    model = parse("g (float[1, 64] a, float[1, 64] b) => (float[1, 64] y) { y = Add(a, b) }")
    with pytest.raises(qwright.InputError, match="There is no 'b'"):
        qwright.optimize(model, data={"a": CHUNKS[0]})
