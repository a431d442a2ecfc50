import io

import numpy as np
import onnx_ir as ir
import pytest

import qwright
from qwright.runtime.data import read_data
from tests.support import parse


def model(inputs):
    return ir.from_proto(parse(f"g ({inputs}) => (float y) {{ y = custom.Op(x) }}"))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("inputs", "data", "shapes"),
    [
        ("float[n, 4] x", {"x": ones(3, 4)}, [[(1, 4)]] * 3),
        ("float[-1, 4] x", {"x": ones(3, 4)}, [[(1, 4)]] * 3),
        ("float[n, 4] x", {"x": ones(3, 5, 4)}, [[(5, 4)]] * 3),
        ("float[2, 4] x", {"x": ones(5, 4)}, [[(2, 4)]] * 2),
        ("float x", {"x": ones(2)}, [[()]] * 2),
        ("float[] x", {"x": ones(2, 4)}, [[(1, 4)]] * 2),
        ("float[n, 4] x, float[1] s", {"x": ones(2, 4), "s": 1.5}, [[(1, 4), (1,)]] * 2),
        ("float[n, 4] x, float[m] s", {"x": ones(2, 4), "s": ones(3)}, [[(2, 4), (3,)]]),
        ("float[n, m] x", [{"x": ones(2, 3)}, {"x": ones(5)}], [[(2, 3)], [(1, 5)]]),
        ("float[n] x, float s = {1}", iter([{"x": [1.0, 2.0]}]), [[(2,)]]),
    ],
)
def test_samples_are_cut_to_the_models_shapes(inputs, data, shapes):
    feeds = read_data(data, model(inputs)).feeds
    assert [[array.shape for array in feed.values()] for feed in feeds] == shapes


@pytest.mark.parametrize(
    ("declared", "given", "wanted"),
    [
        ("float", [0.5, np.inf], "float32"),
        ("float", np.array([0.5], ">f4"), "float32"),
        ("float", np.array([0.5], ir.DataType.BFLOAT16.numpy()), "float32"),
        ("bfloat16", [0.5], "bfloat16"),
        ("int32", [7], "int32"),
        ("bool", [0, 1], "bool"),
        ("string", ["é"], "object"),
    ],
)
def test_types_convert_where_nothing_is_lost(declared, given, wanted):
    array = read_data([{"x": given}], model(f"{declared}[n] x")).feeds[0]["x"]
    assert (array.dtype.name, array.tolist()) == (wanted, list(given))


@pytest.mark.parametrize(
    ("inputs", "data", "message"),
    [
        ("float[n, 4] x", {"arr_0": ones(1, 4)}, r"no 'x' .* holds 'arr_0'.* x: float32\[n, 4\]"),
        ("float[n, 4] x", {"x": ones(3, 5)}, r"shape \[3, 5\]"),
        ("float[n, 4] x", {"x": ones(3, 2, 5)}, r"shape \[3, 2, 5\]"),
        ("float[4, 4] x", {"x": ones(3, 4)}, r"shape \[3, 4\]"),
        ("float[n, 4] x", {"x": ones(0, 4)}, "no samples"),
        ("float[n, 4] x", [], "no samples"),
        ("float[n, 4] x", ones(3, 4), "not a dict"),
        ("float[n, 4] x", {"x": [[1.0], [1.0, 2.0]]}, "rectangular"),
        ("float[n] x, float[n] s", {"x": ones(2), "s": ones(3)}, "counts .* differ"),
        ("float[n] x", {"x": ones(2, dtype=np.uint8)}, "type uint8"),
        ("float[n] x", {"x": ["a"]}, "type"),
        ("float16[n] x", {"x": [1e6]}, "float64.* cannot hold"),
        ("int64[n] x", {"x": [1.0]}, "type float64"),
        ("int8[n] x", {"x": [300]}, "int64.* cannot hold"),
        ("string[n] x", {"x": [1]}, "type int64"),
    ],
)
def test_data_that_does_not_fit_says_what_the_model_wants(inputs, data, message):
    with pytest.raises(qwright.InputError, match=message) as caught:
        read_data(data, model(inputs))
    assert "The model wants x: " in str(caught.value)


def test_what_is_left_out_is_noted():
    notes = read_data({"x": ones(5, 4), "labels": ones(5)}, model("float[2, 4] x")).notes
    assert "'labels'" in notes[0]
    assert "batch of 2" in notes[1]


def saved(save, *arrays, **named):
    save(content := io.BytesIO(), *arrays, **named)
    return content.getvalue()


GOOD = saved(np.savez, x=ones(3, 4))
FILES = {
    "missing": None,
    "empty": b"",
    "cut off": GOOD[:-30],
    "npy": saved(np.save, ones(3, 4)),
    "pickled": saved(np.savez, x=np.array([{}])),
    "damaged": GOOD.replace(b"\x80?", b"\x80!"),
    "unknown compression": GOOD.replace(b"-\x00\x00\x00\x00\x00", b"-\x00\x00\x00\x09\x00"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_that_is_no_npz(tmp_path, kind):
    if FILES[kind] is not None:
        (tmp_path / "d.npz").write_bytes(FILES[kind])
    with pytest.raises(qwright.InputError, match=r"numpy\.savez"):
        read_data(tmp_path / "d.npz", model("float[n, 4] x"))


def test_verification_runs_on_the_data(tmp_path):
    (tmp_path / "d.npz").write_bytes(GOOD)
    double = parse("g (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }")
    record = qwright.optimize(double, data=tmp_path / "d.npz").report.verification
    assert (record.status, record.inputs, record.samples) == ("verified", "data", 3)
