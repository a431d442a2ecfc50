import numpy as np
import pytest

from tests.support import apply_rules, assert_same_outputs, fired, operators, parse, reasons

Q, DQ = "QuantizeLinear", "DequantizeLinear"
both_domains = pytest.mark.parametrize("domain", ["", "com.microsoft."])
CONSTANTS = {
    "s": np.float32(0.05),
    "twin": np.float32([0.05]),
    "near": np.nextafter(np.float32(0.05), np.float32(1)),
    "minus": np.float32(-0.05),
    "huge": np.float32(1e37),
    "s32": np.float32(0.0625),
    "s16": np.float16(0.0625),
    "each": np.float32([0.1, 0.2, 0.3, 0.4]),
    "blocks": np.float32([[0.1, 0.2]] * 4),
    "u0": np.uint8(0),
    "u9": np.uint8(9),
    "i0": np.int8(0),
    "low": np.int8(-128),
    "w0": np.int16(0),
    "lows": np.int8([-128] * 4),
    "mixed": np.int8([-128, -128, 0, -128]),
    "zero": np.float32(0),
    "one": np.float32(1),
    "six": np.float32(6),
    "big": np.float32(20),
    "w": np.linspace(-9, 9, 16, dtype="f").reshape(4, 4),
}


def build(body, x="float", y="float", domain="", more="", **options):
    body = body.replace("DQ", f"{domain}Dequantize_").replace("Q", f"{domain}Quantize_")
    graph = f"g ({x}[4,4] x) => ({y}[4,4] y{more}) {{ {body.replace('ize_', 'izeLinear')} }}"
    return parse(graph, weights=CONSTANTS, **options)


def check(model, rule, expected, why="", target="onnx"):
    """`expected` lists the operators left, or is None where the rule must not fire."""
    result = apply_rules(model, rule, target=target)
    assert (rule in fired(result)) == (expected is not None)
    assert operators(result) == (expected or operators(model))
    assert why in reasons(result, rule)
    assert_same_outputs(model, result)
    return result


@both_domains
@pytest.mark.parametrize(
    ("dtype", "dq", "q"),
    [
        ("uint8", "(x, s, u9)", "(d, twin, u9)"),
        ("uint8", "(x, s)", "(d, s, u0)"),
        ("int8", "(x, s)", "(d, s, i0)"),
        ("int16", "(x, s, w0)", "(d, s, w0)"),
        ("int8", "(x, minus, i0)", "(d, minus, i0)"),
        ("int8", "<axis=1>(x, each, mixed)", "<axis=-1>(d, each, mixed)"),
    ],
)
def test_drop_dq_q(domain, dtype, dq, q):
    model = build(f"d = DQ{dq} q = Q{q} y = Transpose(q)", dtype, dtype, domain)
    check(model, "drop-dq-q", ["Transpose"])


@pytest.mark.parametrize(
    ("x", "y", "dq", "q", "why"),
    [
        ("uint8", "uint8", "(x, s)", "(d, near)", "scales differ"),
        ("uint8", "uint8", "(x, s, u9)", "(d, s)", "zero points differ"),
        ("int8", "uint8", "(x, s)", "(d, s)", "storage types differ"),
        ("uint8", "uint8", "<axis=0>(x, each)", "(d, each)", "axes differ"),
        ("uint8", "uint8", "<block_size=2>(x, blocks)", "<block_size=3>(d, blocks)", "block"),
        ("uint8", "uint8", "(x, huge)", "(d, huge)", "overflows"),
        ("uint8", "uint8", "(x, zero)", "(d, zero)", "zero"),
        ("int16", "int16", "(x, s16, w0)", "(d, s16, w0)", "too coarse"),
        ("uint8", "uint8", "(x, s) t = Abs(s)", "(d, t)", "not known"),
    ],
)
def test_dq_q_that_changes_codes_stays(x, y, dq, q, why):
    check(build(f"d = DQ{dq} y = Q{q}", x, y), "drop-dq-q", None, why)


def test_scale_types_must_match():
    model = build("d = DQ<output_dtype=1>(x, s16) y = Q(d, s32)", "uint8", "uint8", opset=23)
    result = apply_rules(model, "drop-dq-q")
    assert operators(result) == [DQ, Q]
    assert "scale types differ" in reasons(result, "drop-dq-q")


@both_domains
@pytest.mark.parametrize(
    ("q", "dq", "left"), [("s", "s", [Q, DQ]), ("near", "near", None), ("s", "near", None)]
)
def test_drop_repeated_qdq(domain, q, dq, left):
    body = f"a = Q(x, s, u9) b = DQ(a, s, u9) c = Q(b, {q}, u9) y = DQ(c, {dq}, u9)"
    check(build(body, domain=domain), "drop-repeated-qdq", left)


@both_domains
@pytest.mark.parametrize(
    ("clamp", "params", "why"),
    [
        ("Relu(x)", "s, u0", ""),
        ("Relu(x)", "each, lows", ""),
        ("Relu(x)", "each, mixed", "below"),
        ("Relu(x)", "s, u9", "below"),
        ("Relu(x)", "minus, u0", "not positive"),
        ("Clip(x, zero, big)", "s, low", ""),
        ("Clip(x, zero)", "s, low", ""),
        ('Clip(x, "", big)', "s, i0", ""),
        ("Clip(x, zero, six)", "s, low", "above"),
        ("Clip(x, one, big)", "s, low", "below"),
        ("Clip(x, zero, late)", "s, low", "not known"),
    ],
)
def test_drop_clamp(domain, clamp, params, why):
    body = f"late = Abs(big) c = {clamp} q = Q(c, {params}) y = DQ(q, {params})"
    rule = f"drop-{clamp[:4].lower()}-before-quantize"
    check(build(body, domain=domain), rule, None if why else ["Abs", Q, DQ], why)


@pytest.mark.parametrize(("high", "left"), [(20.0, [Q, DQ]), (6.0, None)])
def test_clip_with_bounds_as_attributes(high, left):
    body = f"c = Clip<min=0.0, max={high}>(x) q = Q(c, s) y = DQ(q, s)"
    check(build(body, opset=10), "drop-clip-before-quantize", left)


@pytest.mark.parametrize(
    ("tail", "more"), [("y = Add(d, c)", ""), ("y = Neg(d)", ", float[4,4] c")]
)
def test_clamp_with_another_reader_stays(tail, more):
    model = build(f"c = Relu(x) q = Q(c, s) d = DQ(q, s) {tail}", more=more)
    check(model, "drop-relu-before-quantize", None, "more than Q")


@both_domains
@pytest.mark.parametrize("params", ["s, u9", "each, mixed", "s, w0"])
def test_fold_quantize_keeps_the_dq(domain, params):
    body = f"q = Q<axis=0>(w, {params}) d = DQ<axis=0>(q, {params}) y = MatMul(x, d)"
    result = check(build(body, domain=domain), "fold-quantize", [DQ, "MatMul"])
    assert "w" not in result.model.graph.initializers


def test_fold_quantize_into_an_output():
    check(build("y = Q(w, s)", y="uint8"), "fold-quantize", ["Identity"])


def test_fold_quantize_does_not_grow_the_file():
    graph = f"g (float[1] x) => (uint8[9999] q, float[9999] y) {{ q = {Q}(w, s) y = Add(w, x) }}"
    model = parse(graph, weights={"w": np.ones(9999, "f"), "s": np.float32(1)})
    check(model, "fold-quantize", None, "would grow")


@both_domains
@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("q = Q(x, s, i0) y = DQ(q, s)", [Q, DQ]),
        ("q = Q(x, each, mixed) y = DQ(q, each, mixed)", [Q, DQ]),
        ("q = Q(x, s, low) t = Transpose(q) y = DQ(t, six, i0)", [Q, "Transpose", DQ]),
    ],
)
def test_unsigned_activations(domain, body, left):
    model = build(body, domain=domain)
    check(model, "unsigned-activations", None)
    result = check(model, "unsigned-activations", left, target="cpu")
    assert result.model.graph[0].inputs[2].const_value.numpy().dtype == np.uint8


@pytest.mark.parametrize(
    ("body", "more", "why"),
    [
        ("q = Q(x, s, i0) y = DQ(q, s)", ", int8[4,4] q", "an output"),
        ("q = Q(x, s, i0) y = Cast<to=1>(q)", "", "Cast reads"),
        ("q = Q(w, s, i0) d = DQ(q, s) y = MatMul(x, d)", "", ""),
        ("t = Transpose(w) q = Q(t, s, i0) d = DQ(q, s) y = MatMul(x, d)", "", ""),
    ],
)
def test_weights_and_visible_codes_stay_signed(body, more, why):
    check(build(body, more=more), "unsigned-activations", None, why, target="cpu")
