"""One plan may mix int8's schemes, within the bounds that the options set."""

import numpy as np
import pytest

import qwright
from qwright.quantization.calibration.hessians import block_widths
from tests.support import fired, operators, parse, run, sqnr

RNG = np.random.default_rng(0)
WIDTH = 512


def text_model(outlier):
    """Every eighth token is `outlier` times the others, and so sets a whole tensor's range."""
    table = RNG.standard_normal((400, WIDTH), "f")
    table[::8] *= outlier
    weights = {name: RNG.standard_normal((WIDTH, WIDTH), "f") / 20 for name in "wv"}
    return parse(
        f"""g (int64[N,S] input_ids) => (float[N,S,{WIDTH}] y) {{
            e = Gather(table, input_ids) [hard] p = MatMul(e, w)
            n = LayerNormalization(p, gain) y = MatMul(n, v) }}""",
        weights=weights | {"table": table, "gain": np.ones(WIDTH, "f")},
    )


UNSEEN, *TEXTS = ({"input_ids": ids} for ids in RNG.integers(0, 400, (17, 1, 48)))


@pytest.mark.parametrize("options", [{}, {"data": TEXTS}, {"data": TEXTS, "min_sqnr": 30}])
def test_a_layer_with_outlier_tokens_gets_8_bit_blocks(options):
    model = text_model(300)
    result = qwright.quantize(model, latency_at={"S": 1}, **options)
    assert fired(result)["int8-blocked"] and "MatMulNBits" in operators(result)
    assert sqnr(run(model, UNSEEN)["y"], run(result, UNSEEN, optimized=True)["y"]) > 30
    assert result.report.after.bytes < 0.27 * result.report.before.bytes


@pytest.mark.parametrize("options", [{}, {"data": TEXTS}])
def test_on_many_rows_blocks_are_slower_than_float_and_give_way_to_it(options):
    result = qwright.quantize(text_model(300), **options)
    assert "MatMulNBits" not in operators(result) and fired(result)["int8-weight"] == 1


@pytest.mark.parametrize("outlier, kept_from_integers", [(300, 1), (1, 0)])
def test_a_plan_that_nothing_repairs_still_guards_against_outliers(outlier, kept_from_integers):
    model = text_model(outlier)
    result = qwright.quantize(model, data=TEXTS, verify=False)
    assert fired(result).get("int8-weight", 0) == kept_from_integers
    assert sqnr(run(model, UNSEEN)["y"], run(result, UNSEEN, optimized=True)["y"]) > 30


def test_without_outliers_every_layer_keeps_the_fastest_kernel():
    assert fired(qwright.quantize(text_model(1))) == {"int8-dynamic": 2, "int8-table": 1}


@pytest.mark.parametrize(
    "options", [{"target": "onnx"}, {"ranges": "dynamic"}, {"reduce_range": True}], ids=str
)
def test_an_option_that_names_the_integers_rules_blocks_out(options):
    result = qwright.quantize(text_model(300), data=TEXTS, **options)
    assert "MatMulNBits" not in operators(result) and fired(result)["int8-weight"] == 1


def test_the_default_for_4_bits_spends_a_tied_tables_bytes_where_they_gain_most():
    weights = {f"w{i}": RNG.standard_normal((64, 64), "f") / 8 for i in range(4)}
    weights |= {"table": RNG.standard_normal((128, 64), "f"), "faint": np.float32(1e-3)}
    model = parse(
        """g (int64[N,S] input_ids, float[N,S,64] x) => (float[N,S,64] y, float[N,S,128] z) {
            e = Gather(table, input_ids) f = Mul(e, faint) h = Add(x, f)
            a = MatMul(h, w0) b = MatMul(a, w1) c = MatMul(b, w2) y = MatMul(c, w3)
            t = Transpose(table) l = MatMul(x, t) m = Mul(l, faint)
            k = Concat<axis = 2>(y, y) z = Add(k, m) }""",
        weights=weights,
    )
    data = [
        {"input_ids": RNG.integers(0, 128, (1, 32)), "x": RNG.standard_normal((1, 32, 64), "f")}
        for _ in range(8)
    ]
    plain, fitted = (
        qwright.quantize(model, data=x, to="int4", task="tensor") for x in (None, data)
    )
    assert fired(plain) == {"int4-blocked": 4, "int8-blocked": 1, "int8-blocked-table": 1}
    assert fired(fitted) == {"int4-blocked": 3, "int8-blocked": 2, "int4-blocked-table": 1}


@pytest.mark.parametrize(
    ("rows", "columns"), [(14336, 32), (3072, 768), (4608, 512), (40000, 9000)]
)
def test_a_hessian_grows_with_its_weight(rows, columns):
    widths = block_widths(rows, columns)
    assert sum(widths) == rows and not any(width % 256 for width in widths[:-1])
    assert sum(width**2 for width in widths) <= rows * max(4 * columns, 1024)


def test_a_norms_smoothing_never_reaches_a_shared_weight():
    gain = np.float32([4] * 16 + [1] * (WIDTH - 16))
    weights = {name: RNG.standard_normal((WIDTH, WIDTH), "f") for name in "wv"}
    model = parse(
        f"""g (int64[N,S] input_ids) => (float[N,S,{WIDTH}] y) {{
            e = Gather(table, input_ids) n = LayerNormalization(e, gain)
            a = MatMul(n, w) b = MatMul(n, v) c = MatMul(e, v) y = Sum(a, b, c) }}""",
        weights=weights | {"table": RNG.standard_normal((400, WIDTH), "f"), "gain": gain},
    )
    result = qwright.quantize(model, verify=False)
    assert sqnr(run(model, UNSEEN)["y"], run(result, UNSEEN)["y"]) > 25
