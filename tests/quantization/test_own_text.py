"""A language model writes its own text, and a big one is never loaded whole."""

import logging

import numpy as np
import pytest

import qwright
from qwright.graph import cutting
from qwright.pipeline import job, own_text
from qwright.report import Progress
from qwright.report.sentences import of_verification
from qwright.runtime.session import Session
from qwright.runtime.writing import Writer
from tests.quantization.decoders import VOCABULARY, decoder, prompts
from tests.support import as_proto, parse, run, sqnr


def wrote(result):
    return [note for note in result.report.notes if note.startswith("The model wrote")]


def counter(*, is_causal=True):
    """It predicts the token after each one, and has no cache."""
    rows = np.eye(VOCABULARY, dtype="f")
    mixing = "h = Identity(e)" if is_causal else "m = ReduceMean(e, axis) h = Add(e, m)"
    return parse(
        f"""g (int64[B,S] input_ids) => (float[B,S,{VOCABULARY}] logits) {{
            e = Gather(table, input_ids) {mixing} logits = MatMul(h, head) }}""",
        weights={"table": rows, "head": 30 * np.roll(rows, 1, 1), "axis": np.array([1])},
    )


@pytest.fixture
def texts(monkeypatch):
    """All that is written, by seed."""
    found, original = {}, Writer.texts

    def recording(self, count, seed):
        found[seed] = list(original(self, count, seed))
        return found[seed]

    monkeypatch.setattr(Writer, "texts", recording)
    return found


@pytest.mark.parametrize("form", [{}, {"merged": True}, {"last_only": True}], ids=str)
@pytest.mark.parametrize("to", ["int4", "int8"])
def test_without_data_it_is_fitted_to_one_text_and_judged_on_another(form, to, texts):
    model, (feed,) = decoder(**form), prompts(1, **form)
    result, plain = (qwright.quantize(model, to=to, effort=x) for x in ("normal", "low"))
    fitted, judging = ({text.tobytes() for text in own} for own in texts.values())
    assert len(fitted) == 128 and len(judging) == 16 and not fitted & judging
    record = result.report.verification
    assert (record.inputs, record.on_own_text, record.samples) == ("generated", True, 16)
    assert "text that the original wrote" in of_verification(record, is_cast=False).text
    assert record.language.perplexity_before is None  # which would flatter the original
    assert wrote(result) and not (wrote(plain) or plain.report.verification.on_own_text)
    if to == "int4":
        expected = run(model, feed)["logits"]
        assert sqnr(expected, run(result, feed)["logits"]) > sqnr(
            expected, run(plain, feed)["logits"]
        )


def test_a_model_without_a_cache_writes_what_it_predicts(texts):
    qwright.quantize(counter(), to="int4")
    pieces = np.reshape(texts[0], (-1, 16))
    assert (np.diff(pieces) % VOCABULARY == 1).all() and len(set(pieces[:, 0])) > 20


def test_a_masked_language_model_writes_nothing(texts):
    assert not wrote(qwright.quantize(counter(is_causal=False), to="int4")) and not texts


def test_few_samples_are_topped_up_and_the_users_alone_judge(texts):
    result = qwright.quantize(decoder(), to="int4", data=prompts())
    record = result.report.verification
    assert "beside yours" in wrote(result)[0] and not texts[1]
    assert (record.inputs, record.on_own_text, record.samples) == ("data", False, 2)


def test_many_samples_and_int8_need_no_more(monkeypatch):
    assert not wrote(qwright.quantize(decoder(), data=prompts()))
    monkeypatch.setitem(own_text._TEXTS, "normal", 1)
    assert not wrote(qwright.quantize(decoder(), to="int4", data=prompts()))


def test_eval_data_judges_in_place_of_its_own_text():
    result = qwright.quantize(decoder(), to="int4", eval_data=prompts(3))
    assert wrote(result) and result.report.verification.inputs == "data"


def test_a_second_run_takes_the_text_from_the_cache(texts):
    first = qwright.quantize(decoder(), to="int4")
    texts.clear()
    assert as_proto(qwright.quantize(decoder(), to="int4")) == as_proto(first) and not texts
    assert as_proto(qwright.quantize(decoder(), to="int4", cache=False)) == as_proto(first)


def test_a_model_with_fewer_positions_than_a_text_has_is_quantized_all_the_same():
    rows = np.eye(96, dtype="f")
    model = parse(
        """g (int64[B,S] input_ids) => (float[B,S,96] logits) {
            e = Gather(table, input_ids) n = Shape<start = 1>(input_ids) p = Slice(places, zero, n)
            h = Add(e, p) logits = MatMul(h, head) }""",
        weights={"table": rows, "head": rows * 2, "places": rows[:40], "zero": np.array([0])},
    )
    assert qwright.quantize(model, to="int4").report.verification.status == "measured"


def test_a_big_model_may_have_a_constant_output(monkeypatch):
    monkeypatch.setattr(job, "LOADED_UP_TO", 0)
    model = parse(
        "g (float[N,96] x) => (float[N,96] y, float[2] c) { y = MatMul(x, w) c = Identity(k) }",
        weights={"w": np.eye(96, dtype="f"), "k": np.ones(2, "f")},
    )
    errors = qwright.quantize(model).report.verification.outputs
    assert [error.name for error in errors] == ["y", "c"] and errors[1].identical


def test_a_model_that_cannot_write_is_quantized_all_the_same():
    model = parse(
        """g (int64[B,S] input_ids) => (float[B,S,96] logits) {
            e = Gather(table, input_ids) h = Reshape(e, shape) logits = MatMul(h, head) }""",
        weights={"table": np.eye(96, dtype="f"), "head": np.eye(96, dtype="f") * 2}
        | {"shape": np.array([1, 32, 96])},
    )
    warnings = qwright.quantize(model, to="int4").report.warnings
    assert any(text.startswith("The model could not write text") for text in warnings)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("has_data", [False, True])
def test_a_big_original_is_run_in_parts_with_the_same_figures(
    merged, has_data, tmp_path, monkeypatch
):
    path, loaded, original = tmp_path / "model.onnx", [], Session.__init__
    path.write_bytes(as_proto(decoder(merged=merged)).SerializeToString())
    options = {"to": "int4", "effort": "low", "data": prompts(merged=merged) if has_data else None}
    whole = qwright.quantize(path, **options).report.verification.language

    def loading(self, model, **options):
        loaded.append(model)
        original(self, model, **options)

    monkeypatch.setattr(Session, "__init__", loading)
    monkeypatch.setattr(job, "LOADED_UP_TO", 0)
    monkeypatch.setattr(cutting, "PIECE_BYTES", 1)
    report = qwright.quantize(path, **options).report
    assert report.verification.language.kl_divergence == pytest.approx(whole.kl_divergence, 0.02)
    assert any("never loaded whole" in note for note in report.notes)
    assert wrote(qwright.quantize(path, to="int4")) and path not in loaded and len(loaded) > 9


@pytest.mark.parametrize(("to", "is_useless"), [("int2", True), ("int4", False)])
def test_2_bits_that_are_of_no_use_get_a_warning(to, is_useless):
    rng = np.random.default_rng(0)
    model = parse(
        """g (int64[B,S] input_ids) => (float[B,S,96] logits) {
            e = Gather(table, input_ids) logits = MatMul(e, head) }""",
        weights={"table": rng.standard_normal((96, 64), "f")}
        | {"head": rng.standard_normal((64, 96), "f") / 3},
    )
    warnings = qwright.quantize(model, to=to).report.warnings
    assert any("2 bits are too few" in text for text in warnings) == is_useless


def test_long_work_says_how_much_time_is_left(caplog, monkeypatch):
    clock = iter([0, 1, 60])
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    with caplog.at_level(logging.INFO, "qwright.progress"):
        step = Progress("Rounding", 8)
        step.advance()
        step.advance()
    assert caplog.messages[1:] == ["Rounding: 12%", "Rounding: 25%, about 3 min left in this step"]
