"""Every layout, however the array lies in memory and however many threads work on it."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qwright.kernels import dequantize_linear, pack, quantize_linear, unpack, value_range
from tests.kernels import formula
from tests.kernels.formula import SPECIALS, assert_same_bits, every_code

pytestmark = pytest.mark.usefixtures("path")
many = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@st.composite
def cases(draw):
    """An array in some memory layout, with an axis, a block size and the shape of its scale."""
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 8, 9, 33, 70]), max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    memory = [shape[axis] * abs(steps[axis]) for axis in order]
    x = np.where(rng.random(memory) < 0.05, rng.choice(SPECIALS, memory), rng.normal(0, 9, memory))
    x = x.astype("f").transpose(np.argsort(order).astype(int))
    x = x[(*(slice(None, None, step) for step in steps), ...)]
    x.flags.writeable = False
    if not shape or draw(st.integers(0, 4)) == 0:
        return x, None, 0, ()
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    block = draw(st.sampled_from([0, 0, 0, 1, 2, 3, 8, 32, 100]))
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // (block or 1))
    return x, axis, block, tuple(blocked) if block else (shape[axis],)


@many
@given(cases(), st.integers(1, 3), st.sampled_from(["new", "dense", "strided"]))
def test_both_directions(case, threads, result):
    x, axis, block, shape = case
    rng = np.random.default_rng(0)
    scale = np.asarray(rng.uniform(0.05, 1, shape), "f")
    zero = np.asarray(rng.integers(-50, 50, shape), "int8")
    where = {"axis": axis or 0, "block_size": block}
    guarded = np.full((x.size + 2, 2 if result == "strided" else 1), 99, "int8")
    out = None if result == "new" else guarded[1:-1, 0].reshape(x.shape)

    codes = quantize_linear(x, scale, zero, out=out, threads=threads, **where)

    assert_same_bits(codes, formula.quantize(x, scale, zero, **where))
    assert out is None or codes is out
    assert (guarded[[0, -1]] == 99).all()
    assert (guarded[:, 1:] == 99).all()
    found = dequantize_linear(codes, scale, zero, threads=threads, **where)
    assert_same_bits(found, formula.dequantize(codes, scale, zero, **where))


@many
@given(cases(), st.integers(1, 3), st.sampled_from(["float32", "float16", "bfloat16"]))
def test_value_range(case, threads, dtype):
    x, axis, block, shape = case
    with np.errstate(over="ignore"):
        x = x.astype(dtype, copy=False)
    found = value_range(x, axis=axis, block_size=block, threads=threads)

    groups = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    groups = np.broadcast_to(formula.expand(groups, x.shape, axis, block), x.shape)
    values = x.astype("f")
    finite = np.isfinite(values)
    low, high, count = (
        np.full(shape, np.inf, "f"),
        np.full(shape, -np.inf, "f"),
        np.zeros(shape, int),
    )
    np.minimum.at(low.reshape(-1), groups[finite], values[finite])
    np.maximum.at(high.reshape(-1), groups[finite], values[finite])
    np.add.at(count.reshape(-1), groups[~finite], 1)
    for part, expected in zip(found, (low, high, count), strict=True):
        assert_same_bits(part, np.asarray(expected + 0))


@pytest.mark.parametrize("dtype", ["int2", "uint2", "int4", "uint4", "float4_e2m1fn"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (7,), (5, 67), (4, 64)])
def test_packing_is_that_of_onnx_files(dtype, shape):
    from onnx import numpy_helper

    codes = np.asarray(np.random.default_rng(0).choice(every_code(dtype), shape[::-1]), dtype).T
    packed = pack(codes, threads=2)
    assert packed.tobytes() == numpy_helper.from_array(codes.copy()).raw_data
    assert_same_bits(unpack(packed, dtype, shape, threads=2), codes)


def test_broadcast_and_memory_mapped_arrays(tmp_path):
    rows = np.broadcast_to(np.arange(40, dtype="f"), (50, 40))
    np.save(tmp_path / "x.npy", rows)
    out = np.memmap(tmp_path / "codes", "uint8", "w+", shape=rows.shape)
    quantize_linear(np.load(tmp_path / "x.npy", mmap_mode="r"), 0.5, out=out)
    assert (out == 2 * rows).all()
    assert (quantize_linear(rows, 0.5) == 2 * rows).all()


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(("width", "block"), [(64, 0), (67, 0), (128, 32), (128, 33), (67, 64)])
def test_writing_past_the_cache_at_any_alignment(monkeypatch, offset, width, block):
    monkeypatch.setattr("qwright.kernels.linear.LARGER_THAN_CACHE", 0)
    codes = np.random.default_rng(0).integers(256, size=(9, width)).astype("uint8")
    scale = np.full((9, -(-width // block)) if block else width, 0.5, "f")
    out = np.zeros(codes.size + offset, "f")[offset:].reshape(codes.shape)
    assert (
        dequantize_linear(codes, scale, block_size=block, out=out, threads=1) == codes / 2
    ).all()


def test_out_may_overlap_the_input():
    memory = np.zeros(400, "f")
    codes = memory.view("uint8")[:400]
    codes[:] = np.arange(400) % 251
    assert (dequantize_linear(codes, 2.0, out=memory) == np.arange(400) % 251 * 2).all()
