"""Graphs that generate together are calibrated, planned and judged together."""

import json

import numpy as np
import onnx
import pytest

import qwright
from qwright.runtime.decoding import Decoding
from tests.folders.models import greedy, prompt_file, prompts, translator
from tests.support import operators


@pytest.fixture
def folder(tmp_path):
    return translator(tmp_path / "in")


@pytest.fixture
def data(tmp_path):
    return prompt_file(tmp_path / "prompts.txt")


def integers(path):
    model = onnx.load(path)
    return {
        x.raw_data
        for x in model.graph.initializer
        if x.data_type in (2, 3) and len(x.raw_data) > 999
    }


@pytest.mark.parametrize("to", ["int8", "int4"])
def test_the_report_counts_the_outputs_that_a_client_would_find_identical(
    folder, data, tmp_path, to
):
    out = tmp_path / "out"
    report = qwright.quantize(folder, out, data=data, eval_data=data, to=to, min_sqnr=0).report
    same = [greedy(folder, ids) == greedy(out, ids) for ids in prompts()]
    task = report.verification.task
    assert (task.name, task.identical_outputs) == ("generation", np.mean(same))
    assert to == "int8" or 0 < np.mean(same) < 1
    assert report.after.bytes == sum(x.stat().st_size for x in out.glob("*.onnx"))
    assert report.after.bytes < 0.5 * report.before.bytes
    assert [part.after.path for part in report.parts] == sorted(x.name for x in out.glob("*.onnx"))
    for example in task.examples:
        ids = np.array([int(word[1:]) for word in example.prompt.split()])
        texts = (" ".join(f"w{n}" for n in greedy(each, ids)) for each in (folder, out))
        assert (example.original, example.result) == tuple(texts)
    assert task.examples[0].prompt in report.to_html()


def test_a_weight_that_decoders_share_is_the_same_in_each(folder, data, tmp_path):
    qwright.quantize(folder, tmp_path / "out", data=data, to="int4", min_sqnr=0)
    first, later, merged = (
        integers(tmp_path / "out" / f"decoder_{name}.onnx")
        for name in ("model", "with_past_model", "model_merged")
    )
    assert later < first == merged
    assert len(later) == 4
    qwright.quantize(folder, tmp_path / "plain", to="int4", effort="low")
    assert (
        len(integers(tmp_path / "plain" / "decoder_with_past_model.onnx") & later) == 1
    )  # the table


@pytest.mark.parametrize(
    "without",
    [
        ["decoder_model", "decoder_with_past_model"],
        ["decoder_model_merged"],
        ["decoder_model_merged", "decoder_with_past_model"],
    ],
    ids=["merged", "separate", "no cache"],
)
def test_every_layout_generates_the_same_texts(folder, data, tmp_path, without):
    other = translator(tmp_path / "other", without=without)
    record = qwright.compare(folder, other, data=data).verification
    assert (record.task.identical_outputs, record.task.agreement) == (1, 1)
    assert record.outputs[0].sqnr_db > 90
    assert qwright.quantize(other, data=data).report.verification.task.agreement > 0.9


def test_a_fault_in_the_cached_branch_alone_is_found(folder, data, tmp_path):
    spoiled = translator(tmp_path / "spoiled")
    model = onnx.load(path := spoiled / "decoder_model_merged.onnx")
    later = next(x.g for x in model.graph.node[0].attribute if x.name == "then_branch")
    next(node for node in later.node if node.op_type == "Sin").op_type = "Cos"
    onnx.save(model, path)
    assert qwright.compare(folder, spoiled, data=data).verification.task.agreement < 0.5


def test_a_size_is_that_of_all_files(folder, data):
    smallest = qwright.quantize(folder, data=data, to="int4", min_sqnr=0).report.after.bytes
    report = qwright.quantize(folder, data=data, to="int4", max_size=1.2 * smallest / 1e6).report
    assert smallest < report.after.bytes <= 1.2 * smallest


def test_a_failed_goal_writes_nothing(folder, data, tmp_path):
    with pytest.raises(qwright.VerificationError, match="under 200 dB"):
        qwright.quantize(folder, tmp_path / "out", data=data, min_sqnr=200)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "prompts.txt"}


@pytest.mark.parametrize("has_data", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"to": "fp16"}, {"to": "int4,fp16", "min_sqnr": 0}], ids=str
)
def test_other_formats_and_no_data(folder, data, tmp_path, options, has_data):
    done = qwright.quantize(folder, tmp_path / "out", data=data if has_data else None, **options)
    assert done.report.verification.status == "measured"
    assert done.report.after.bytes < 0.7 * done.report.before.bytes
    assert greedy(tmp_path / "out", prompts()[0])


def test_optimize_verifies_each_graph_on_its_real_feeds(folder, data, tmp_path):
    report = qwright.optimize(folder, tmp_path / "out", data=data).report
    assert {(part.verification.status, part.verification.inputs) for part in report.parts} == {
        ("verified", "data")
    }
    assert all(greedy(folder, ids) == greedy(tmp_path / "out", ids) for ids in prompts(4))


def test_keep_holds_in_every_file(folder, data, tmp_path):
    qwright.quantize(folder, tmp_path / "out", data=data, keep="^head$")
    for path in (tmp_path / "out").glob("decoder*.onnx"):
        assert "head" in {tensor.name for tensor in onnx.load(path).graph.initializer}
        assert "Cast" in operators(path)


def test_forced_tokens_are_forced(tmp_path, data):
    folder = translator(tmp_path / "in", forced_decoder_ids=[[1, 7], [2, 1]], suppress_tokens=[1])
    examples = qwright.compare(folder, folder, data=data).verification.task.examples
    assert examples and all(x.original.split()[:2] == ["w7", "w1"] for x in examples)
    assert all(len(x.original.split()) == 6 for x in examples)


def test_whisper_detects_its_language_and_then_transcribes():
    config = """{"decoder_start_token_id": 9, "forced_decoder_ids": [[1, null], [2, 6]],
        "lang_to_id": {"<|en|>": 3, "<|de|>": 4}, "task_to_id": {"transcribe": 6, "translate": 5},
        "no_timestamps_token_id": 7, "begin_suppress_tokens": [0]}"""
    logits = np.float32([[9, 8, 0, 1, 2, 0, 0, 0, 0, 0]])

    def tokens(**more):
        decoding = Decoding.of(json.loads(config) | more, has_encoder=True)
        return [int(decoding.choose(logits, position, 1)[0]) for position in range(1, 6)]

    assert tokens() == [4, 6, 7, 1, 0]
    assert tokens(language="en", task="translate") == [3, 5, 7, 1, 0]


def test_graphs_that_generate_are_timed_together_at_the_given_sizes(folder, data, tmp_path):
    usual = qwright.compare(folder, folder, data=data).timing.sizes
    sizes = {name: size + 1 for name, size in usual.items()}
    made = qwright.quantize(folder, tmp_path / "out", data=data, latency_at=sizes).report
    compared = qwright.compare(folder, tmp_path / "out", latency_at=sizes)
    assert len(sizes) > 1 and made.timing.sizes == compared.timing.sizes == sizes
