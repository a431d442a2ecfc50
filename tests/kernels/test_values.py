"""Every type, to the last bit."""

import numpy as np
import pytest

from qwright.kernels import dequantize_linear, dynamic_quantize_linear, quantize_linear
from tests.kernels import formula
from tests.kernels.formula import FLOAT8, SPECIALS, STORAGE, assert_same_bits, every_code

pytestmark = pytest.mark.usefixtures("path")
SCALES = np.array([1, 0.1, -0.37, 1e-41, 3e37, 0, np.inf, np.nan], "f")


@pytest.fixture(autouse=True)
def whole_tiles(path, monkeypatch):
    monkeypatch.setattr("qwright.kernels.execute.CACHED_TILE", 1 << 16)


def hard_values(storage):
    """Each code, each tie between two, and the floats on either side of those."""
    with np.errstate(invalid="ignore"):
        grid = np.unique(every_code(storage).astype("f"))
    grid = grid[np.isfinite(grid)]
    grid = np.concatenate([[2 * grid[0] - grid[1]], grid, [2 * grid[-1] - grid[-2]]])
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2]).astype("f")
    around = [np.nextafter(points, np.float32(side)) for side in (np.inf, -np.inf)]
    return np.concatenate([points, *around, np.array(SPECIALS, "f")])


@pytest.mark.parametrize(
    ("storage", "saturate"), [(s, True) for s in STORAGE] + [(s, False) for s in FLOAT8]
)
def test_quantize_to_each_storage_type(storage, saturate):
    with np.errstate(all="ignore"):
        x = hard_values(storage) * np.where(np.isfinite(SCALES) & (SCALES != 0), SCALES, 1)[:, None]
    for zero in (0, 1):
        zero_point = np.full(len(SCALES), zero, storage)
        found = quantize_linear(x, SCALES, zero_point, axis=0, saturate=saturate)
        assert_same_bits(found, formula.quantize(x, SCALES, zero_point, 0, saturate=saturate))


@pytest.mark.parametrize("storage", STORAGE)
def test_dequantize_every_code(storage):
    x = np.tile(every_code(storage), (len(SCALES), 1))
    for zero in (0, 1):
        zero_point = np.full(len(SCALES), zero, storage)
        found = dequantize_linear(x, SCALES, zero_point, axis=0)
        assert_same_bits(found, formula.dequantize(x, SCALES, zero_point, 0))


@pytest.mark.parametrize(
    ("data", "scale_type", "precision", "storage"),
    [
        ("float16", "float16", None, "int16"),
        ("float16", "float32", None, "int16"),
        ("float16", "float16", "float32", "uint16"),
        ("float32", "float16", None, "float8_e5m2"),
        ("float32", "float32", "bfloat16", "int16"),
        ("bfloat16", "bfloat16", None, "int16"),
        ("bfloat16", "float16", None, "int4"),
        ("int32", "float32", None, "int16"),
        ("float32", "float32", "float64", "int16"),
    ],
)
def test_division_is_done_in_the_precision(data, scale_type, precision, storage):
    rng = np.random.default_rng(0)
    x = every_code(data) if "16" in data else (rng.standard_normal(50_000) * 900).astype(data)
    scale, zero_point = np.array(0.0371, scale_type), np.array(1, storage)
    found = quantize_linear(x, scale, zero_point, precision=precision)
    assert_same_bits(found, formula.quantize(x, scale, zero_point, precision=precision))


@pytest.mark.parametrize("scale_type", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dequantize_rounds_once_to_the_result_type(scale_type, dtype):
    x, zero_point = np.tile(every_code("int16"), (3, 1)), np.array([0, -7, 300], "int16")
    scale = np.array([1e-7, 0.0371, 3.3], scale_type)
    found = dequantize_linear(x, scale, zero_point, axis=0, dtype=dtype)
    assert_same_bits(found, formula.dequantize(x, scale, zero_point, 0, dtype=dtype))


def test_every_e8m0_scale():
    scale, zero = every_code("float8_e8m0fnu"), np.zeros(256, "float4_e2m1fn")
    codes = np.tile(every_code("float4_e2m1fn")[:, None], 256)
    values = dequantize_linear(codes, scale)
    assert_same_bits(values, formula.dequantize(codes, scale, zero, dtype="float32"))
    found = quantize_linear(values, scale, dtype="float4_e2m1fn")
    assert_same_bits(found, formula.quantize(values, scale, zero, precision="float32"))


def test_int32_codes_and_scales():
    codes = np.array([-(2**31), -1, 0, 2**24 + 1, 2**31 - 1], "int32")
    assert dequantize_linear(codes, 0.5).tolist() == [-(2**30), -0.5, 0, 2**23, 2**30]
    x = np.array([5 * 2**26 + 1, 5 * 2**26], "int32")  # float32 cannot tell these apart
    assert quantize_linear(x, np.int32(2**27)).tolist() == [3, 2]


@pytest.mark.parametrize("axis", [0, 1])
def test_every_quotient_of_float16_mantissas_rounds_as_numpys(axis):
    """From 1,024 up each step of float16 is a whole number, so no misrounding hides in a code."""
    scale = np.arange(1024, 2048, dtype="float16") / 1024
    x = np.tile(np.arange(2048, 4096, 2, dtype="float16"), (1024, 1))
    found = quantize_linear(x.T.copy() if axis else x, scale, axis=axis, dtype="int16")
    assert_same_bits(found.T if axis else found, (x / scale[:, None]).astype("int16"))


def test_true_division_where_a_reciprocal_differs():
    scale = np.float32(0.0371)
    x = (np.arange(-30_000, 30_000, dtype="f") + 0.5) * scale
    assert (np.rint(x / scale) != np.rint(x * (1 / scale))).any()
    assert_same_bits(quantize_linear(x, scale, dtype="int16"), np.rint(x / scale).astype("int16"))


@pytest.mark.parametrize(
    ("storage", "saturate", "expected"),
    [
        ("int8", True, [-128, 127, -128, 0, 2, 4, 127]),
        ("float8_e4m3fn", True, [np.nan, 448, -448, -0.0, 2.5, 3.5, 448]),
        ("float8_e4m3fn", False, [np.nan, np.nan, np.nan, -0.0, 2.5, 3.5, np.nan]),
        ("float8_e4m3fnuz", True, [np.nan, 240, -240, 0, 2.5, 3.5, 240]),
        ("float8_e5m2", False, [np.nan, np.inf, -np.inf, -0.0, 2.5, 3.5, np.inf]),
        ("float4_e2m1fn", False, [6, 6, -6, -0.0, 2, 4, 6]),
    ],
)
def test_the_tables_of_the_spec(storage, saturate, expected):
    x = np.array([np.nan, np.inf, -np.inf, -0.0, 2.5, 3.5, 1e10], "f")
    found = quantize_linear(x, 1.0, np.zeros((), storage), saturate=saturate)
    assert_same_bits(found, np.array(expected, "f").astype(storage))


def test_dynamic_range_skips_non_finite_values():
    codes, scale, zero_point = dynamic_quantize_linear([np.nan, -1, 0, 4.1, np.inf])
    assert (codes.tolist(), zero_point) == ([0, 0, 50, 255, 255], 50)
    assert scale == pytest.approx(0.02)
    assert [a.tolist() for a in dynamic_quantize_linear(np.zeros(2, "f"))] == [[0, 0], 1, 0]
