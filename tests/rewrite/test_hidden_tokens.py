import numpy as np
import onnx
import pytest

import qwright
from qwright.rewrite.tokenwise import PACKED
from tests.rewrite.encoders import FEEDS, PADDINGS, SPELLINGS, encoder, padded
from tests.support import as_proto, assert_same_outputs, fired, reasons, run, sqnr


def optimized(model, **options):
    return qwright.optimize(model, target="cpu", verify=False, **options)


def packed_tokens(result, feed):
    """Return how many tokens the first layer's products compute."""
    model = as_proto(result)
    name = next(n.output[0] for n in model.graph.node if n.op_type == "MatMul")
    assert PACKED in name
    model.graph.output.add(name=name)
    return np.prod(run(model, feed)[name].shape[:2])


@pytest.mark.parametrize("ending", ["first", "last", "mean", "max"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_padding_gives_the_same_outputs(spelling, ending):
    result = optimized(model := encoder(spelling, ending))
    assert fired(result)["skip-padding"] == 1
    assert_same_outputs(model, result, FEEDS, min_sqnr=60 if "10,000" in spelling else 110)


@pytest.mark.parametrize(
    ("spelling", "ending", "padding", "tokens"),
    [
        ("added", "first", "right", 9),
        ("added", "first", "holes", 7),
        ("added", "first", "left", 9),  # and the first of each row, which is read
        ("added", "mean", "left", 7),
        ("added", "mean", "an empty row", 11),  # whose queries attend to all of it
        ("added, -5", "first", "right", 15),
        ("by head", "mean", "right", 9),
        ("causal", "mean", "right", 9),
    ],
)
def test_only_the_tokens_that_count_are_computed(spelling, ending, padding, tokens):
    assert packed_tokens(optimized(encoder(spelling, ending)), padded(PADDINGS[padding])) == tokens


@pytest.mark.parametrize("tokens", ["1, 5", "2, 5", "n, 5", "1, m"])
def test_fixed_sizes(tokens):
    result = optimized(model := encoder(tokens=tokens))
    rows = 1 if tokens[0] == "1" else 2
    feeds = [padded(own[:rows]) for own in PADDINGS.values() if len(own) >= rows and own[0][1:]]
    assert fired(result)["skip-padding"] == 1
    assert_same_outputs(model, result, feeds, min_sqnr=110)


@pytest.mark.parametrize(
    ("ending", "tokens"),
    [("first", (0, 5)), *((x, empty) for x in ("mean", "tokens") for empty in ((0, 5), (2, 0)))],
)
def test_no_tokens_at_all(ending, tokens):
    result = optimized(model := encoder(ending=ending))
    feed = {"x0": np.zeros((*tokens, 8), "f"), "mask": np.zeros(tokens, np.int64)}
    assert_same_outputs(model, result, [feed])


@pytest.mark.parametrize("spelling", ["added", "causal"])
def test_a_rows_nan_stays_in_that_row(spelling):
    feed = padded(["11111", "00111"])
    feed["x0"][0] = np.nan
    model = encoder(spelling, "mean")
    assert sqnr(run(model, feed)["y"][1], run(optimized(model), feed)["y"][1]) > 110


def test_layers_that_know_each_tokens_position_are_packed_too():
    def rotated(text):
        steps = """sizes = Shape(mask) count = Gather(sizes, step)
            places = Range(first, count, step)
            column = Unsqueeze(places, second) angles = Cast<to = 1>(column) cosines = Cos(angles)
            turned = Transpose<perm = [0, 2, 1, 3]>(rq1) q1 = Mul(turned, cosines)"""
        text = (
            text.replace("float zero", "int64 step = {1}, float zero")
            .replace("column = Unsqueeze(mask", "flags = Unsqueeze(mask")
            .replace("(column) flag = Cast<to = 9>(column)", "(flags)")
        )
        return text.replace("q1 = Transpose<perm = [0, 2, 1, 3]>(rq1)", steps)

    result = optimized(model := encoder(ending="mean", edit=rotated))
    assert packed_tokens(result, padded(PADDINGS["holes"])) == 7
    assert_same_outputs(model, result, FEEDS, min_sqnr=110)


def test_a_layer_that_mixes_tokens_declines():
    for allow in ((), "unpad-tokens"):
        result = optimized(model := encoder(ending="unmasked mean"), allow=allow)
        assert "ReduceMean reads the padded positions" in reasons(result, "skip-padding")
        assert fired(result).keys() & {"skip-padding", "unpad-tokens"} == set()
        assert_same_outputs(model, result, FEEDS, min_sqnr=110)


def test_a_mask_made_from_the_layers_declines():
    def learned(text):
        return text.replace("Mul(x2, weight)", "Mul(x2, gate)").replace(
            "kept =",
            "total = ReduceSum(x1, second) sign = Sign(total) gate = Mul(weight, sign) kept =",
        )

    result = optimized(model := encoder(ending="mean", edit=learned))
    assert "skip-padding" not in fired(result)
    assert_same_outputs(model, result, FEEDS, min_sqnr=110)


@pytest.mark.parametrize("spelling", ["added", "sdpa, -inf", "causal"])
def test_padded_outputs_keep_their_values_and_the_report_offers_more(spelling):
    result = optimized(model := encoder(spelling, "tokens"))
    assert fired(result)["skip-hidden-keys"] == 2
    assert any("--allow unpad-tokens" in note for note in result.report.notes)
    assert_same_outputs(model, result, FEEDS, min_sqnr=110)
    assert not fired(optimized(as_proto(result)))


def test_a_bias_for_each_head_keeps_the_masked_kernel():
    assert "skip-hidden-keys" not in fired(optimized(encoder("by head", "tokens")))


@pytest.mark.parametrize("target", ["onnx", "cpu"])
@pytest.mark.parametrize("start", [lambda model: model, lambda model: as_proto(optimized(model))])
def test_unpad_tokens_gives_zero_at_padded_positions(target, start):
    model = encoder(ending="tokens")
    result = qwright.optimize(start(model), target=target, allow="unpad-tokens")
    onnx.checker.check_model(as_proto(result), full_check=True)
    assert not any("--allow" in note for note in result.report.notes)
    for padding in ("none", "right", "left", "holes", "one row"):
        feed = padded(PADDINGS[padding])
        expected, found, real = run(model, feed)["y"], run(result, feed)["y"], feed["mask"] > 0
        assert sqnr(expected[real], found[real]) > 110
        assert not found[~real].any()


def test_other_targets_keep_their_padding():
    assert "skip-padding" not in fired(qwright.optimize(encoder(), verify=False))


def test_a_product_of_two_tensors_of_tokens_is_not_packed():
    def unfusable(text):
        return text.replace("p0 = Softmax<axis = -1>", "p0 = Softmax<axis = 2>")

    result = optimized(model := encoder(ending="mean", tokens="3, 5", edit=unfusable))
    assert_same_outputs(model, result, [padded(PADDINGS["right"])], min_sqnr=110)


@pytest.mark.parametrize(
    ("old", "new", "sizes"),
    [
        ("MatMul(c0, wo0)", "MatMul(c0, other)", "8, 8"),
        ("MatMul(x0, wk0)", "MatMul(x0, other)", "8, 8"),
        ("MatMul(x0, wv0)", "MatMul(other, wv0)", "t, 8"),
    ],
)
def test_what_is_not_known_to_have_the_tokens_stays_whole(old, new, sizes):
    def with_other(text):
        return text.replace(old, new).replace("] mask)", f"] mask, float[n, {sizes}] other)")

    model = encoder(ending="mean", edit=with_other)
    feed = padded(["11100000", "00111111"])
    feed["other"] = feed["x0"][::-1] / 3
    assert_same_outputs(model, optimized(model), [feed], min_sqnr=110)


def test_an_unread_part_of_a_split_loses_its_declared_shape():
    def split(text):
        parts = "both = Concat<axis = 2>(x0, x0) a, b = Split<axis = -1, num_outputs = 2>(both)"
        return text.replace("xq0 = MatMul(x0,", f"{parts} xq0 = MatMul(a,")

    model = onnx.shape_inference.infer_shapes(encoder(tokens="2, 5", edit=split))
    result = optimized(model)
    assert next(n for n in result.model.graph if n.op_type == "Split").outputs[1].shape != [2, 5, 8]
    assert_same_outputs(model, result, [padded(PADDINGS["left"])], min_sqnr=110)
