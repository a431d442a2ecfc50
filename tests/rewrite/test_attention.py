import numpy as np
import pytest

import qwright
from tests.rewrite.encoders import FEEDS, SPELLINGS, encoder
from tests.support import (
    apply_rules,
    as_proto,
    assert_same_outputs,
    fired,
    operators,
    parse,
    random_feed,
    reasons,
    run,
)

LATER = ["compute-only-read-tokens", "skip-padding", "skip-hidden-keys", "widen-attention-bias"]


def fused(model):
    return qwright.optimize(model, target="cpu", skip=LATER, verify=False)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_one_kernel(spelling):
    model = encoder(spelling, "tokens")
    found = operators(result := fused(model))
    assert found.count("MultiHeadAttention") == 2
    assert not {"Softmax", "Reshape"} & set(found)
    assert ("IsNaN" in found) == (spelling == "sdpa, -inf")
    # Beside -10,000 a score keeps three digits, which shows in a row that is all padding.
    assert_same_outputs(model, result, FEEDS, min_sqnr=60 if "10,000" in spelling else 110)


def test_only_a_target_with_the_kernel_gets_it():
    for target in ("onnx", "webgpu"):
        assert "Softmax" in operators(qwright.optimize(encoder(), target=target, verify=False))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Softmax<axis = -1>", "Softmax<axis = 2>"),
        ("Where(hidden, old,", "Where(hidden, mild,"),
        ("(float[?, ?, ?] y)", "(float[?, ?, ?] y, float[?, ?, ?, ?] p0, float[?, ?, ?, ?] m1)"),
    ],
)
def test_what_only_looks_like_it_stays(old, new):
    model = encoder("filled", "tokens", edit=lambda text: text.replace(old, new))
    assert "MultiHeadAttention" not in operators(fused(model))


def attention(queries, keys, values, mask="1, 1"):
    return parse(
        f"""g (float[{queries}] q, float[{keys}] k, float[{values}] v, float[{mask}] m)
            => (float[{", ".join("?" * (queries.count(",") + 1))}] y) {{
            s = MatMul(q, k) t = Add(s, m) p = Softmax(t) y = MatMul(p, v) }}"""
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ("n, s, 4", "n, 4, s", "n, s, 6", "n, 1, s"),  # the heads are part of the batch
        ("n, 2, s, 4", "n, 2, 4, s", "n, 2, s, 4", "s"),
        ("n, 2, s, 4", "n, 2, 4, s", "n, 2, s, 6", "2, s, s"),
    ],
)
def test_other_layouts(shapes):
    result = fused(model := attention(*shapes))
    assert fired(result)["fuse-attention"] == 1
    assert_same_outputs(model, result, min_sqnr=100)


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        (("n, 2, s, 4", "1, 2, 4, s", "1, 2, s, 4"), "differ in their batch"),
        (("n, 2, s, 4", "n, 1, 4, s", "n, 1, s, 4"), "differ in their batch or heads"),
        (("1, 2, s, 4", "1, 2, 4, s", "1, 2, s, 4", "n, 1, 1, s"), "larger than the scores"),
    ],
)
def test_a_broadcast_declines(shapes, reason):
    assert reason in reasons(fused(attention(*shapes)), "fuse-attention")


def test_a_step_with_a_cache_stays():
    assert not fired(fused(attention("n, 2, 1, 4", "n, 2, 4, t", "n, 2, t, 4", "t")))


def test_a_mask_that_is_known_to_hide_nothing_goes():
    model = encoder(
        "sdpa",
        "tokens",
        edit=lambda text: (
            text.replace("Cast<to = 9>(by_key)", "Expand(yes, sizes)")
            .replace("by_key = Un", "sizes = Shape<start = 1>(mask) by_key = Un")
            .replace("float zero", "bool[1] yes = {1}, float zero")
        ),
    )
    result = fused(model)
    assert [len(n.inputs) for n in result.model.graph if n.op_type == "MultiHeadAttention"] == [
        3,
        3,
    ]
    assert_same_outputs(model, result, FEEDS, min_sqnr=110)


@pytest.mark.parametrize("mask", ["bool", "float"])
@pytest.mark.parametrize(
    ("options", "fuses"),
    [("", True), ("<scale = 0.3>", True), ("<is_causal = 1>", False), ("<softcap = 2.0>", False)],
)
def test_the_standard_operator(mask, options, fuses):
    shape = "float[n, 2, 3, 4]"
    model = parse(
        f"g ({shape} q, {shape} k, {shape} v, {mask}[n, 1, 3, 3] m) => ({shape} y)"
        f" {{ y = Attention{options}(q, k, v, m) }}",
        opset=23,
    )
    result = fused(model)
    assert ("MultiHeadAttention" in operators(result)) == fuses
    assert_same_outputs(model, result, min_sqnr=100)
    feed = random_feed(model)
    feed["m"][:, :, 0] = False if mask == "bool" else np.finfo("f").min
    assert_same_outputs(model, result, [feed], min_sqnr=100)


@pytest.mark.parametrize(("middle", "turns"), [("length, size", True), ("size, length", False)])
def test_pytorchs_turned_keys_need_no_reshapes(middle, turns):
    model = parse(
        f"""g (float[n, 2, m, 4] k) => (float[?, ?, ?, ?] y)
        <int64[1] rest = {{-1}}, int64[1] size = {{4}}> {{
            leading = Shape<end = 2>(k) length = Shape<start = 2, end = 3>(k)
            flat = Concat<axis = 0>(rest, {middle}) whole = Concat<axis = 0>(leading, size, length)
            a = Reshape(k, flat) b = Transpose<perm = [0, 2, 1]>(a) y = Reshape(b, whole) }}"""
    )
    result = apply_rules(model, "transpose-without-reshapes")
    assert (operators(result) == ["Transpose"]) == turns
    assert_same_outputs(model, result)
    assert_same_outputs(model, result, [{"k": np.zeros((0, 2, 3, 4), "f")}])


@pytest.mark.parametrize(
    ("gemm", "target", "fires"), [("", "a", True), ("<alpha = 2.0>", "a", False), ("", "b", False)]
)
def test_a_gemm_on_flattened_tokens_becomes_a_matmul(gemm, target, fires):
    model = parse(
        f"""g (float[n, m, 2] x) => (float[?, ?, ?] y)
        <int64[2] flat = {{-1, 2}}, int64[1] size = {{3}},
         float[2, 3] w = {{1, 2, 3, 4, 5, 6}}, float[3] c = {{1, 2, 3}}> {{
            leading = Shape<end = 2>(x) a = Concat<axis = 0>(leading, size)
            b = Concat<axis = 0>(size, leading)
            rows = Reshape(x, flat) product = Gemm{gemm}(rows, w, c)
            y = Reshape(product, {target}) }}"""
    )
    result = apply_rules(model, "unflatten-gemm")
    assert (operators(result)[-2:] == ["MatMul", "Add"]) == fires
    assert_same_outputs(model, result, min_sqnr=120)


@pytest.mark.parametrize(("mask", "heads"), [("n, 1", [1, 2]), ("1, 1", [1, 1]), ("n, 2", [2, 2])])
def test_the_bias_of_a_batch_gets_a_row_for_each_head(mask, heads):
    model = attention("n, 2, s, 4", "n, 2, 4, s", "n, 2, s, 4", f"{mask}, s, s")
    result = as_proto(qwright.optimize(model, target="cpu", skip="skip-hidden-keys", verify=False))
    assert_same_outputs(model, result, min_sqnr=100)
    (kernel,) = (node for node in result.graph.node if node.op_type == "MultiHeadAttention")
    result.graph.output.add(name=kernel.input[5])
    biases = (run(result, random_feed(model, symbol=n))[kernel.input[5]] for n in (1, 3))
    assert [bias.shape[1] for bias in biases] == heads


@pytest.mark.parametrize(
    "masks",
    [
        "t = Where(a, s, lowest) u = Where(b, t, lowest)",
        "t = Where(a, s, low) u = Where(b, lowest, t)",
        "m = Where(a, zero, infinite) t = Add(s, m) u = Where(b, t, lowest)",
        "m = Where(a, zero, lowest) t = Where(b, s, lowest) u = Add(t, m)",
    ],
)
def test_a_filling_replaces_what_earlier_masks_did(masks):
    model = parse(
        f"""g (float[n, 3, 4] q, float[n, 4, 3] k, float[n, 3, 4] v, bool[3, 3] a, bool[n, 1, 3] b)
            => (float[n, 3, 4] y)
        <float zero = {{0}}, float low = {{-1e31}}, float lowest = {{-3.4028234e38}},
         float infinite = {{-inf}}> {{
            s = MatMul(q, k) {masks} p = Softmax(u) y = MatMul(p, v) }}"""
    )
    rows = np.array([[[0, 0, 1]], [[0, 0, 0]], [[1, 1, 1]]], bool)
    feed = random_feed(model, spread=1) | {"a": np.tri(3, dtype=bool), "b": rows}
    result = fused(model)
    assert fired(result)["fuse-attention"] == 1
    assert_same_outputs(model, result, [feed], min_sqnr=100)


@pytest.mark.parametrize(
    ("other", "target", "sum_"),
    [("n, m, 4", "cpu", "Sum"), ("4", "cpu", "Add"), ("n, m, 4", "onnx", "Add")],
)
def test_a_residual_before_a_norm_becomes_a_sum(other, target, sum_):
    model = parse(
        f"""g (float[n, m, 4] x, float[{other}] r, float[4] gain) => (float[n, m, 4] y) {{
            s = Add(x, r) y = LayerNormalization(s, gain) }}"""
    )
    result = qwright.optimize(model, target=target, verify=False)
    assert operators(result) == [sum_, "LayerNormalization"]
    assert_same_outputs(model, result)
