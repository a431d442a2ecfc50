"""Language models: what counts as one, their figures, their bar, and one in memory at a time."""

import shutil
import weakref
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

import qwright
from qwright.cli.terminal import print_report
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.job import start
from qwright.report import Fidelity, InputError
from qwright.runtime.decoder import Decoder
from qwright.runtime.session import Session
from qwright.verification.bar import Bar
from qwright.verification.language import kl_divergence
from tests.support import parse, run

RNG = np.random.default_rng(0)
TABLE, HEAD = RNG.standard_normal((40, 8)).astype("f"), RNG.standard_normal((8, 40)).astype("f")
NOISE = RNG.standard_normal(HEAD.shape).astype("f")
IDS = RNG.integers(40, size=(2, 6))
MASK = np.array([[1, 1, 1, 1, 1, 1], [0, 1, 1, 1, 0, 0]])
FEED = {"input_ids": IDS, "attention_mask": MASK}
CACHED_FEED = FEED | {
    "position_ids": np.tile(np.arange(6), (2, 1)),
    "past.0": np.zeros((2, 0, 8), "f"),
}
CAUSAL = "h = CumSum(e, one)"
BIDIRECTIONAL = "all = ReduceSum(e, axes) h = Add(e, all)"
CONSTANTS = {"table": TABLE, "one": np.int64(1), "axes": np.array([1])}


def plain(mix=CAUSAL, head=HEAD, inputs="", output="float[B,S,40] logits", length="S"):
    name = output.split()[-1]
    return parse(
        f"""g (int64[B,{length}] input_ids, int64[B,{length}] attention_mask {inputs}) => ({output})
        {{ e = Gather(table, input_ids) {mix} {name} = MatMul(h, head) }}""",
        weights=CONSTANTS | {"head": head},
    )


def cached(head=HEAD, shift=0.0, gain=1.0):
    return parse(
        """g (int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids,
              float[B,P,8] "past.0") => (float[B,S,40] logits, float[B,T,8] "present.0") {
            e = Gather(table, input_ids)
            stored = Mul(e, gain)
            "present.0" = Concat<axis=1>("past.0", stored)
            scores = MatMul(e, head)
            logits = Add(scores, shift)
        }""",
        weights={
            "table": TABLE,
            "head": head,
            "shift": np.float32(shift),
            "gain": np.float32(gain),
        },
    )


def decoder_of(model):
    return Decoder.of(ir.from_proto(model))


def log_softmax(logits):
    logits = logits.astype(float)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def divergence(expected, found):
    a, b = log_softmax(expected), log_softmax(found)
    return (np.exp(a) * (a - b)).sum(-1)


def test_a_decoder_is_recognised_with_its_cache():
    decoder = decoder_of(cached())
    assert (decoder.ids, decoder.logits) == ("input_ids", "logits")
    assert decoder.cache == {"past.0": "present.0"}
    assert decoder_of(plain(output="float[B,S,V] scores")).logits == "scores"


@pytest.mark.parametrize(
    "options",
    [
        {"head": HEAD[:, :5], "output": "float[B,S,5] logits"},
        {"mix": "h = ReduceSum<keepdims=0>(e, axes)", "output": "float[B,40] logits"},
        {"output": "float[B,S,40] last_hidden_state"},
        {"inputs": ", float[B,E,8] encoder_hidden_states"},
        {"inputs": ", int64[B,D] decoder_input_ids"},
    ],
    ids=["tagger", "classifier", "encoder", "seq2seq decoder", "seq2seq"],
)
def test_other_text_models_are_not_decoders(options):
    assert decoder_of(plain(**options)) is None


def test_shortening_keeps_the_part_of_the_mask_that_covers_the_cache():
    feed = CACHED_FEED | {"past.0": np.ones((2, 3, 8)), "attention_mask": np.ones((2, 9))}
    short = decoder_of(cached()).shortened(feed, 2)
    assert [short[name].shape[1] for name in CACHED_FEED] == [2, 5, 2, 3]
    np.testing.assert_array_equal(short["input_ids"], IDS[:, :2])
    assert decoder_of(plain(length=6)).shortened(FEED, 2) is FEED


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_kl_divergence_follows_its_formula(dtype):
    expected = (300 + 5 * RNG.standard_normal((2, 3, 30_000))).astype(dtype)
    found = (expected + RNG.standard_normal(expected.shape)).astype(dtype)
    np.testing.assert_allclose(kl_divergence(expected, found), divergence(expected, found), 1e-4)
    assert not kl_divergence(expected, expected).any()


def test_tokens_that_are_ruled_out():
    expected = np.array([[0, 0, -np.inf], [0, 0, -np.inf], [0, 0, 0]])
    found = np.array([[1, 1, -np.inf], [0, 0, 0], [0, 0, -np.inf]])
    np.testing.assert_allclose(kl_divergence(expected, found), [0, np.log(1.5), np.inf])


def test_the_figures_cover_what_the_mask_keeps():
    models = plain(), plain(head=HEAD + NOISE)
    error = qwright.compare(*models, data=[FEED]).verification.language
    a, b = (run(model, FEED)["logits"] for model in models)
    kept = MASK == 1
    assert error.positions == 9
    assert error.kl_divergence == pytest.approx(divergence(a, b)[kept].mean(), rel=1e-4)
    assert 0 < error.top1_agreement == (a.argmax(-1) == b.argmax(-1))[kept].mean() < 1
    for logits, perplexity in ((a, error.perplexity_before), (b, error.perplexity_after)):
        chosen = np.take_along_axis(log_softmax(logits)[:, :-1], IDS[:, 1:, None], -1)[..., 0]
        wanted = np.exp(-chosen[kept[:, :-1] & kept[:, 1:]].mean())
        assert perplexity == pytest.approx(wanted, rel=1e-4)


def test_generated_tokens_have_no_perplexity():
    report = qwright.quantize(plain()).report
    assert report.verification.language.kl_divergence > 0
    assert report.verification.language.perplexity_before is None
    assert report.after.decoding_tokens_per_second > 0
    assert any("no KV cache" in note for note in report.notes)


@pytest.mark.parametrize(("optimized", "lengths"), [(True, {0}), (False, {3, 5})])
def test_a_generated_cache_is_empty_only_where_error_is_measured(optimized, lengths):
    with start(cached(), None, None) as job:
        feeds = job.reference(optimized=optimized).feeds
    assert {feed["past.0"].shape[1] for feed in feeds} == lengths


def test_a_masked_language_model_neither_decodes_nor_has_a_perplexity():
    report = qwright.quantize(plain(BIDIRECTIONAL), data=[FEED]).report
    assert report.verification.language.kl_divergence > 0
    assert report.verification.language.perplexity_before is None
    assert report.after.decoding_tokens_per_second is None
    assert report.after.latency_ms > 0


def test_decoding_feeds_the_cache_back(monkeypatch):
    feeds, real = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: feeds.append(feed) or real(self, feed))
    report = qwright.compare(cached(), cached(), data=[CACHED_FEED])
    first, second = [feed for feed in feeds if feed["input_ids"].shape == (2, 1)][:4:2]  # in turns
    assert [second[name].shape[1] for name in CACHED_FEED] == [1, 8, 1, 7]
    assert second["position_ids"].tolist() == [[7], [7]]
    np.testing.assert_array_equal(second["past.0"][:, -1:], TABLE[first["input_ids"]])
    for side in (report.before, report.after):
        assert side.prompt_tokens_per_second == pytest.approx(12_000 / side.latency_ms)
        assert side.decoding_tokens_per_second > 0
    assert not report.notes


@pytest.fixture
def sessions_held(monkeypatch):
    """How many sessions were alive as each was made, itself included."""
    alive, counts, real = weakref.WeakSet(), [], Session.__init__

    def counting(self, *arguments, **options):
        alive.add(self)
        counts.append(len(alive))
        real(self, *arguments, **options)

    monkeypatch.setattr(Session, "__init__", counting)
    return counts


def test_one_language_model_is_in_memory_at_a_time(sessions_held, monkeypatch):
    monkeypatch.setattr("qwright.pipeline.timing.TIMED_UP_TO", 0)
    assert qwright.quantize(cached()).report.after.decoding_tokens_per_second > 0
    qwright.compare(cached(), cached())
    assert len(sessions_held) >= 8 and set(sessions_held) == {1}


def test_compare_holds_one_big_model_at_a_time(sessions_held, monkeypatch):
    monkeypatch.setattr("qwright.pipeline.timing.TIMED_UP_TO", 0)
    model = plain(output="float[B,S,40] last_hidden_state")
    assert qwright.compare(model, model).after.latency_ms > 0
    assert sessions_held == [1] * 4


def verdict_on(result, data=(CACHED_FEED,), min_sqnr=None):
    with start(cached(), None, data) as job:
        draft = job.draft(Skeleton.of(ir.from_proto(result)))
        return job.verify(draft, Fidelity.LOSSY, Bar(min_sqnr))


def test_a_low_sqnr_that_changes_no_prediction_passes_unless_it_is_the_bar():
    verdict = verdict_on(cached(shift=50, gain=3))
    assert all(error.sqnr_db < 0 for error in verdict.record.outputs)
    assert (verdict.record.status, verdict.warnings) == ("measured", [])
    assert "under 5 dB" in verdict_on(cached(gain=3), min_sqnr=5).record.failure


def test_a_high_divergence_fails_on_data_and_warns_without():
    broken = cached(head=HEAD + 2 * NOISE)
    assert "KL divergence" in verdict_on(broken).record.failure
    assert verdict_on(broken, min_sqnr=-99).record.failure is None
    generated = verdict_on(broken, data=None)
    assert generated.record.failure is None
    assert "KL divergence" in generated.warnings[0]


def test_new_nan_in_the_cache_still_fails():
    assert "became NaN" in verdict_on(cached(gain=np.nan)).record.failure


def test_the_terminal_leads_with_the_logits(capsys):
    report = qwright.compare(cached(), cached(HEAD + NOISE / 9, gain=3), data=[CACHED_FEED])
    print_report(report, verbose=False)
    shown = capsys.readouterr().out
    words = "prompt tokens/s", "decoding tokens/s", "perplexity", "KL div", "logits", "present.0"
    places = [shown.index(word) for word in words]
    assert places == sorted(places)


def leave_free(monkeypatch, count):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=count))


def test_too_little_room_is_found_before_any_run(monkeypatch, sessions_held):
    with start(plain(), None, [FEED] * 5) as job:
        leave_free(monkeypatch, 1000 + 5 * 2 * 6 * 40 * 4)
        job.require_room(1000)
        job.require_room(10_000, verify=False)
        with pytest.raises(InputError, match=r"1\.1 kB for the result and 9\.6 kB for the orig"):
            job.require_room(1100)
    assert not sessions_held


def test_outputs_that_cannot_fit_are_refused_after_one_sample(monkeypatch):
    short = {name: array[:1, :1] for name, array in FEED.items()}
    leave_free(monkeypatch, 10_000)
    assert qwright.compare(plain(), plain(), data=[FEED, *[short] * 20]).verification.samples == 21
    feeds, real = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: feeds.append(feed) or real(self, feed))
    with pytest.raises(InputError, match="give fewer samples"):
        qwright.compare(plain(), plain(), data=[short, *[FEED] * 20])
    assert len(feeds) == 1
