"""The cases that one SQNR misjudged, each held to its right result on unseen samples."""

import numpy as np
import pytest

import qwright
from tests import backends
from tests.support import reasons, run, sqnr
from tests.verdict import cases
from tests.verdict.cases import Graph, split


def outputs(model, feeds, name="y", *, optimized=True):
    return np.concatenate([run(model, feed, optimized=optimized)[name] for feed in feeds])


def test_joined_boxes_and_scores_get_scales_of_their_own():
    model, data = cases.joined_boxes_and_scores(Graph())
    data, unseen = split(data, 96)
    result = qwright.quantize(model, target="qnn", data=data)
    a, b = (outputs(m, unseen)[:, 4:] for m in (model, result))
    assert ((a > 0.25) & (b > 0.25)).sum() / ((a > 0.25) | (b > 0.25)).sum() > 0.9
    assert "differ too much in size" in reasons(result, "static")
    record = result.report.verification
    assert record.task.name == "detection" and record.task.agreement > 0.9
    assert record.outputs[0].sqnr_db == pytest.approx(sqnr(a, b), abs=2)


@pytest.mark.backend
def test_the_npu_keeps_the_detections():
    model, data = cases.joined_boxes_and_scores(Graph())
    data, (feed, *_) = split(data, 96)
    session = backends.session(qwright.quantize(model, target="qnn", data=data), "qnn")
    assert backends.on_cpu(session) == []
    assert sqnr(run(model, feed)["y"][:, 4:], session.run(None, feed)[0][:, 4:]) > 25


def test_a_concat_of_like_parts_is_quantized():
    g = Graph()
    g("Concat", g.dense("x", 16, 8), g.dense("x", 16, 8), axis=1, out="y")
    model = g.model([("x", 1, [1, 16])], [("y", 1, [1, 16])])
    assert not qwright.quantize(model, target="qnn", data={"x": g.normal(16, 16)}).report.declined


def test_one_box_more_or_fewer_is_no_failure():
    model, data = cases.suppressed_boxes(Graph())
    report = qwright.quantize(model, data=data).report
    task = report.verification.task
    assert report.search is None and task.name == "detection" and 0.9 < task.agreement < 1
    for error in report.verification.outputs:
        assert error.sqnr_db > 20 and 0.9 < error.agreement < 1 and not error.identical


def test_a_predicted_length_may_change():
    model, data = cases.predicted_durations(Graph())
    data, unseen = split(data, 48)
    result = qwright.quantize(model, data=data, eval_data=unseen)
    assert any(run(model, f)["audio"].size != run(result, f)["audio"].size for f in unseen)
    record = result.report.verification
    assert record.task.name == "audio" and record.task.agreement > 0.9
    assert result.report.search is None and record.outputs[0].sqnr_db > 25


def test_a_masked_logit_hides_no_error():
    model, data = cases.forbidden_class(Graph())
    data, unseen = split(data, 192)
    for goal in (-99, 40):
        result = qwright.quantize(model, to="int2", min_sqnr=goal, data=data)
        free = sqnr(*(outputs(m, unseen)[:, 1:] for m in (model, result)))
        assert goal < free == pytest.approx(result.report.verification.outputs[0].sqnr_db, abs=1)


def test_nan_in_the_data_is_named():
    model, data = cases.missing_feature(Graph())
    with pytest.raises(qwright.InputError, match="'x' holds NaN"):
        qwright.quantize(model, min_sqnr=60, data=data)


@pytest.mark.parametrize("padding", [None, 1e4, np.nan])
@pytest.mark.parametrize("options", [{"ranges": "static"}, {}, {"target": "qnn"}])
def test_what_true_hides_counts_nowhere(options, padding):
    model, data = cases.true_means_padding(Graph())
    if padding is not None:
        data["x"][data["key_padding_mask"]] = padding
    data, unseen = split(data, 48)
    result = qwright.quantize(model, data=data, **options)
    # Fused, the NPU's products would saturate on a CPU without VNNI.
    found = outputs(result, unseen, optimized="target" not in options)
    assert sqnr(outputs(model, unseen), found) > 33
    assert result.report.search is None and not any("NaN" in x for x in result.report.warnings)


def test_filter_banks_before_a_logarithm_are_left_alone():
    model, data = cases.log_spectrum(Graph())
    data, unseen = split(data, 48)
    result = qwright.quantize(model, data=data)
    assert sqnr(outputs(model, unseen), outputs(result, unseen)) > 25
    (in_float,) = (d.nodes for d in result.report.declined if "stays in float" in d.reason)
    assert in_float == ["Conv0", "Conv1"] and "under 20 dB" in result.report.search.repairs


def padded_detections():
    """A list of 100 rows, filled with zeros, and how many of them are boxes."""
    g = Graph()
    boxes, scores, data = cases.detector(g)
    boxes = g("Transpose", boxes, perm=[0, 2, 1])
    limits = [100], np.float32([0.5]), np.float32([0.8])
    kept = g("NonMaxSuppression", boxes, scores, *limits, center_point_box=1)
    columns = (
        g("Gather", g("Squeeze", boxes, [0]), g("Gather", kept, 2, axis=1)),
        g("Unsqueeze", g("GatherND", scores, kept), [1]),
        g("Cast", g("Gather", kept, [1], axis=1), to=1),
    )
    rows = g("Concat", g("Concat", *columns, axis=1), np.zeros((100, 6), "f"), axis=0)
    g("Unsqueeze", g("Slice", rows, [0], [100]), [0], out="y")
    g("Shape", kept, end=1, out="count")
    return g.model(cases.IMAGE, [("y", 1, [1, 100, 6]), ("count", 7, [1])]), data


@pytest.mark.parametrize("target", ["cpu", "qnn"])
def test_rows_that_fill_a_list_are_no_boxes_and_their_count_may_change(target):
    model, data = padded_detections()
    data, unseen = split(data, 96)
    task = qwright.quantize(
        model, target=target, data=data, eval_data=unseen
    ).report.verification.task
    boxes = outputs(model, unseen, "count").sum()
    assert f" on {boxes} boxes" in task.summary and task.agreement > 0.9
