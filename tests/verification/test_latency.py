"""Nothing here reads a clock: the times are made up, or a function of the feed."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.pipeline.planning import Planner
from qwright.runtime.resizing import resized, shapes_at, shapes_of
from qwright.runtime.session import Session
from qwright.runtime.signature import Signature
from qwright.verification import latency
from qwright.verification.latency import Median, ratio_of
from tests.support import parse
from tests.verification.test_language import CACHED_FEED, cached

RNG = np.random.default_rng(0)
TEXT = parse(
    """g (int64[batch,seq] input_ids, int64[batch,seq] attention_mask) => (float[batch,seq,64] y) {
        zero = Constant<value = int64 {0}>()
        one = Constant<value = int64 {1}>()
        last = Constant<value = int64[1] {2}>()
        shape = Shape(input_ids)
        length = Gather(shape, one)
        places = Range(zero, length, one)
        where = Gather(positions, places)
        what = Gather(words, input_ids)
        both = Add(what, where)
        product = MatMul(both, w)
        kept = Cast<to = 1>(attention_mask)
        gate = Unsqueeze(kept, last)
        y = Mul(product, gate)
    }""",
    weights={
        name: RNG.standard_normal((rows, 64), "f")
        for name, rows in {"words": 300, "positions": 40, "w": 64}.items()
    },
)
STEADY = [10.0] * 12


def text(*rows):
    ids = np.array(rows)
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    onnx.save(TEXT, tmp_path / "m.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(latency, "_MOST_ROUNDS", 2)
    return tmp_path


@pytest.fixture
def feeds(monkeypatch):
    """Every feed that a model has run on. The last is the one that was timed."""
    seen, real = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, feed: seen.append(feed) or real(self, feed))
    return seen


def pretend(monkeypatch, before, after):
    monkeypatch.setattr("qwright.pipeline.timing.take_turns", lambda *_: [before, after])


def invoke(line):
    return CliRunner().invoke(app, line, prog_name="qwright", catch_exceptions=False)


@pytest.mark.parametrize("runs", [2, 4, 6, 9, 30, 200])
def test_an_interval_holds_the_true_median_19_times_in_20(runs):
    rng = np.random.default_rng(runs)
    intervals = np.array([Median.of(rng.lognormal(0, 0.1, runs)).interval for _ in range(400)])
    assert 0.92 < np.mean((intervals[:, 0] <= 1) & (intervals[:, 1] >= 1)) < 0.995


def test_turns_cancel_a_drift_that_both_models_share():
    load = np.linspace(10, 30, 24)
    assert ratio_of(load, load / 2, in_turns=True) == (0.5, [0.5, 0.5])
    low, high = ratio_of(load, load / 2, in_turns=False).interval
    assert low < 0.4 and high > 0.6


@pytest.mark.parametrize(
    ("before", "after", "warnings"),
    [
        (STEADY, [12.0] * 12, ["The result takes 1.20 times as long here (1.20 to 1.20)."]),
        (STEADY, [9.0, 15, 15] * 4, []),
        ([10.0], [20.0], []),
        ([0.01] * 12, [0.02] * 12, []),
    ],
    ids=["clear", "within the noise", "one run", "the call's own cost"],
)
def test_only_a_slowdown_beyond_the_noise_is_a_warning(monkeypatch, before, after, warnings):
    pretend(monkeypatch, before, after)
    assert qwright.optimize(TEXT).report.warnings == warnings


def test_every_view_states_the_sizes_the_padding_and_the_intervals(folder, monkeypatch):
    pretend(monkeypatch, [10, 11, 12, 13, 14, 15], [5, 5, 6, 7, 7, 9])
    np.savez("d.npz", **text([5, 6, 7, 0]))
    line = "compare m.onnx m.onnx --data d.npz --latency-at batch=2 --latency-at seq=8"
    screen = " ".join(invoke(f"{line} --report r.json").stdout.split())
    invoke(f"{line} --report r.html")
    said = "Timed at batch=2, seq=8 (14 of 16 tokens real) on your data, 6 runs each."
    assert (
        "1 thread 12.5 ms 6.500 ms 0.50x at 95% 10.0 to 15.0 5.000 to 9.000 0.45 to 0.60" in screen
    )
    page = (folder / "r.html").read_text()
    assert said in screen and said in page and "ratio 0.45 to 0.60" in page
    report = json.loads((folder / "r.json").read_text())
    assert report["before"]["latency_interval_ms"] == [10, 15]
    assert (report["timing"]["threads"], report["timing"]["shapes"]["input_ids"]) == (1, [2, 8])


def test_the_page_calls_no_winner_within_the_noise(monkeypatch):
    pretend(monkeypatch, STEADY, [11.0, 7, 7] * 4)
    assert "No clear difference" in qwright.optimize(TEXT).report.to_html()


def test_the_typical_sample_is_timed_and_not_the_first(feeds):
    data = [text([9] * real + [0] * (10 - real)) for real in (1, 10, 4, 9, 2)]
    timing = qwright.compare(TEXT, TEXT, data=data).timing
    assert (timing.real_tokens, timing.tokens, feeds[-1]["attention_mask"].sum()) == (4, 10, 4)


@pytest.mark.parametrize("verb", [qwright.optimize, qwright.quantize])
def test_sizes_are_timed_and_stay_symbolic(verb, feeds):
    result = verb(TEXT, latency_at={"batch": 3, "seq": 40})
    assert feeds[-1]["input_ids"].shape == (3, 40) and feeds[-1]["attention_mask"].all()
    assert result.report.timing.sizes == {"batch": 3, "seq": 40}
    assert result.report.timing.tokens is None
    assert str(result.model.graph.inputs[0].shape) == "[batch,seq]"


def test_the_planner_gets_the_sizes_of_its_own_graph(folder, monkeypatch):
    (folder / "two").mkdir()
    other = parse(
        "g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }",
        weights={"w": RNG.standard_normal((64, 64), "f")},
    )
    onnx.save(TEXT, "two/a.onnx")
    onnx.save(other, "two/b.onnx")
    seen, real = [], Planner.__init__

    def spy(self, job, fitted, request, **options):
        seen.append(request.settings.latency_at)
        real(self, job, fitted, request, **options)

    monkeypatch.setattr(Planner, "__init__", spy)
    sizes, each = {"seq": 7, "n": 5}, [{"batch": 1, "seq": 7}, {"n": 5}]
    for report in (
        qwright.quantize("two", "out", latency_at=sizes).report,
        qwright.optimize("two", latency_at=sizes).report,
        qwright.compare("two", "out", latency_at=sizes),
    ):
        assert [part.timing.sizes for part in report.parts] == each
    with pytest.raises(qwright.InputError, match="takes: batch, seq, n"):
        qwright.quantize("two", latency_at={"m": 1})
    assert seen == [{"seq": 7}, {"n": 5}]


def test_a_recipe_is_timed_at_the_sizes_of_all_its_steps(folder):
    (folder / "r.toml").write_text(
        'version = 1\nmodel = "m.onnx"\noutput = "o.onnx"\n'
        '[[steps]]\ncommand = "optimize"\nlatency-at = { batch = 4 }\n'
        '[[steps]]\ncommand = "quantize"\nlatency-at = { seq = 9 }\n'
    )
    for _ in ("afresh", "from the cache"):
        assert qwright.run("r.toml").report.timing.sizes == {"batch": 4, "seq": 9}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--latency-at sq=8", "Did you mean 'seq'? --latency-at takes: batch, seq."),
        ("--latency-at seq=8 --dim seq=4", "'seq' is fixed by --dim"),
        ("--latency-at seq=0", "seq=0 is no size"),
        ("--latency-at seq=-1", "--latency-at seq=-1 must be NAME=N"),
        ("--latency-at seq=41", "makes 41 tokens, and the model has positions for 40"),
        ("--latency-at seq=41 --no-verify", "makes 41 tokens"),
        ("--latency-at batch=99999999999", "is no size"),
        ("--latency-at batch=999999999", "makes inputs of 16.0 GB"),
        ("--latency-at batch=500000", "would take 4.1 GB"),
    ],
)
@pytest.mark.parametrize("verb", ["optimize", "quantize"])
def test_bad_sizes_are_refused_before_any_run(verb, options, message, feeds):
    done = invoke(f"{verb} m.onnx -o o.onnx {options}")
    assert (done.exit_code, feeds) == (2, [])
    assert message in " ".join(done.stderr.split())


@pytest.mark.parametrize("sizes", [{"seq": 1.5}, {"seq": True}, {"seq": "8"}, "seq=8"])
def test_python_takes_only_whole_numbers_by_name(sizes):
    with pytest.raises(qwright.InputError, match=r"is no size|sizes by name"):
        qwright.compare(TEXT, TEXT, latency_at=sizes)


def test_a_size_that_the_model_fixes_or_cannot_run_is_refused():
    model = parse(
        "g (float[2,n] x) => (float[2,4] y) { y = MatMul(x, w) }",
        weights={"w": np.eye(4, dtype="f")},
    )
    with pytest.raises(qwright.InputError, match="'x_dim0' is fixed at 2 in the model"):
        qwright.optimize(model, latency_at={"x_dim0": 3})
    with pytest.raises(qwright.InputError, match="does not run at --latency-at n=5"):
        qwright.optimize(model, latency_at={"n": 5})
    fixed = qwright.optimize(TEXT, dim={"seq": 4}, verify=False).model
    with pytest.raises(qwright.InputError, match="fixed by the second model"):
        qwright.compare(TEXT, fixed, latency_at={"seq": 8})


def test_unnamed_dims_and_formulas_follow():
    model = parse(
        """g (float[?,n] a, float[?,"2*n"] b) => (float[?,?] y) {
            twice = Concat<axis = 1>(a, a)
            y = Add(twice, b)
        }"""
    )
    data = [{"a": np.ones((2, 3), "f"), "b": np.ones((2, 6), "f")}]
    report = qwright.compare(model, model, data=data, latency_at={"a_dim0": 5, "n": 4})
    assert report.timing.shapes == {"a": [5, 4], "b": [5, 8]}


@pytest.mark.parametrize(
    ("rows", "size", "expected"),
    [
        ([[1, 2, 0]], 6, [[1, 2, 1, 2, 1, 0]]),
        ([[0, 1, 2]], 5, [[0, 1, 2, 1, 2]]),
        ([[1, 2, 3], [4, 0, 0]], 4, [[1, 1, 2, 3], [4, 4, 0, 0]]),
        ([[1, 2, 0, 0]], 3, [[1, 2, 0]]),
        ([[0, 0, 1, 2]], 2, [[1, 2]]),
        ([[1, 0], [0, 0]], 3, [[1, 1, 0], [0, 0, 0]]),
    ],
)
def test_added_positions_are_real_and_a_cut_keeps_real_ones(rows, size, expected):
    signature, feed = Signature.of(ir.from_proto(TEXT)), text(*rows)
    shapes = shapes_at(shapes_of(feed), {x: {1: "seq"} for x in feed}, {"seq": size}, signature)
    np.testing.assert_equal(resized(feed, shapes, signature), text(*expected))


def test_a_prompt_keeps_the_length_that_was_asked_for(feeds):
    model = cached()
    new = model.graph.input[0].type.tensor_type.shape.dim[1].dim_param
    past = model.graph.input[3].type.tensor_type.shape.dim[1].dim_param
    report = qwright.compare(model, model, data=[CACHED_FEED], latency_at={new: 70, past: 3})
    prompt = next(feed for feed in reversed(feeds) if feed["input_ids"].shape[1] > 1)
    assert [prompt[name].shape[1] for name in CACHED_FEED] == [70, 73, 70, 3]
    assert prompt["position_ids"][0].tolist() == list(range(3, 73))
    assert report.timing.in_turns and report.timing.decoding_ratio_interval
