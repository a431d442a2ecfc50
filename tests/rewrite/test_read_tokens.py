import pytest

import qwright
from qwright.shapes import Shapes
from tests.rewrite.encoders import FEEDS, encoder
from tests.support import apply_rules, assert_same_outputs, fired, parse

RULE = "compute-only-read-tokens"


def product_rows(result):
    """Return how many tokens each product with a weight computes."""
    shapes = Shapes(result.model)
    products = (n for n in result.model.graph if n.op_type == "MatMul")
    return [str(shapes.shape(n.outputs[0])[1]) for n in products if n.inputs[1].is_initializer()]


@pytest.mark.parametrize("target", ["onnx", "cpu"])
@pytest.mark.parametrize("ending", ["first", "last"])
@pytest.mark.parametrize("spelling", ["added", "sdpa", "causal"])
def test_the_last_layer_computes_one_query(target, ending, spelling):
    model = encoder(spelling, ending)
    result = qwright.optimize(model, target=target, skip=["skip-padding"], verify=False)
    assert sorted(product_rows(result)) == ["1", "1", *"mmmmmm"]
    assert_same_outputs(model, result, FEEDS, min_sqnr=110)


def head(ending, *, middle="t = Tanh(h)", outputs="", shape="n, m, 2"):
    return parse(
        f"""g (float[{shape}] x) => (float[?, ?, ?] y {outputs})
        <float[2, 2] w = {{1, 2, 3, 4}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
         int64[1] back = {{-1}}, int64[1] end = {{9223372036854775807}},
         int64[2] ends = {{0, -1}}, int64[20] many = {{{", ".join("0" * 20)}}}> {{
            h = MatMul(x, w) {middle} {ending} }}"""
    )


LAST = "y = Slice(t, back, end, one)"


@pytest.mark.parametrize(
    ("ending", "rows"),
    [
        (LAST, "min(1, m)"),
        ("y = Gather<axis = 1>(t, ends)", "2"),
        ("i = Constant<value = int64[1] {0}>() y = Gather<axis = 1>(t, i)", "1"),
        ("m = Shape<start = 1, end = 2>(t) i = Sub(m, one) y = Gather<axis = 1>(t, i)", "1"),
    ],
)
def test_only_the_logits_that_are_asked_for_are_computed(ending, rows):
    result = apply_rules(model := head(ending), RULE)
    assert product_rows(result) in ([rows], ["m - max(0, m - 1)"])
    assert_same_outputs(model, result, min_sqnr=120)


@pytest.mark.parametrize(
    "model",
    [
        head(LAST, middle="t = Softmax<axis = 1>(h)"),
        head(LAST, middle="t = LayerNormalization<axis = 1>(h, w)", shape="n, 2, 2"),
        head(LAST, middle="s = ReduceMean(h, one) t = Sub(h, s)"),
        head(LAST, outputs=", float[?, ?, ?] t"),
        head("y = Slice(t, one, end, one)"),
        head("y = Slice(t, zero, one, back)"),
        head("y = Gather<axis = 1>(t, many)"),
        head(LAST, middle="t = Tanh(x)"),
    ],
)
def test_it_stays_where_tokens_meet_or_little_is_saved(model):
    assert RULE not in fired(apply_rules(model, RULE))
