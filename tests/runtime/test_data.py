import io
import tracemalloc

import numpy as np
import onnx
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
        ("float[2, 4] x, float[n] s", {"x": ones(4, 4), "s": ones(4)}, [[(2, 4), (2,)]] * 2),
        ("float[2, 4] x, float s", [{"x": ones(4), "s": 1.0}] * 5, [[(2, 4), ()]] * 2),
        ("float[n, 4] x", {"x": ones(4)}, [[(1, 4)]]),
        ("float[n] x, float[n, m] s", {"x": ones(2), "s": ones(2, 0)}, [[(1,), (1, 0)]] * 2),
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
        ("float[4, 4] x", {"x": ones(3, 4)}, "3 samples .* batch of 4"),
        ("float[2, n] x", [{"x": ones(3)}, {"x": ones(4)}], "sample 1.* share a batch"),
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


def values(data, inputs):
    return [feed["x"].tolist() for feed in read_data(data, model(inputs)).feeds]


@pytest.mark.parametrize("order", "CF")
def test_a_stacked_npy_is_cut_into_rows(tmp_path, order):
    np.save(tmp_path / "d.npy", np.array([[0, 1], [2, 3], [4, 5]], ">i4", order=order))
    feeds = read_data(tmp_path / "d.npy", model("int64[n, 2] x")).feeds
    assert (len(feeds), feeds[-1]["x"].tolist(), feeds[1]["x"].tolist()) == (3, [[4, 5]], [[2, 3]])
    with pytest.raises(qwright.InputError, match=r"d\.npy holds one array"):
        read_data(tmp_path / "d.npy", model("int64[n, 2] x, float s"))


def test_a_folder_in_natural_order_fills_batches_across_files(tmp_path):
    np.save(tmp_path / "10.npy", [[3.0, 3], [4, 4]])
    np.savez(tmp_path / "2.npz", x=[[2.0, 2]])
    np.save(tmp_path / "1.npy", [1.0, 1])
    for stray in ("README.txt", "._1.npy"):
        (tmp_path / stray).write_text("no array")
    assert values(tmp_path, "float[n, 2] x") == [[[i, i]] for i in (1, 2, 3, 4)]
    assert values(tmp_path, "float[2, 2] x") == [[[1, 1], [2, 2]], [[3, 3], [4, 4]]]
    assert "._1.npy, README.txt" in read_data(tmp_path, model("float[n, 2] x")).notes[0]
    np.save(tmp_path / "11.npy", ones(3))
    with pytest.raises(qwright.InputError, match=r"'x' in .*11\.npy .*\[3\].*float32\[n, 2\]"):
        read_data(tmp_path, model("float[n, 2] x"))


def test_a_file_is_one_sample_where_the_model_has_no_batch_axis(tmp_path):
    for length in (2, 3):
        np.save(tmp_path / f"{length}.npy", ones(length))
    assert values(tmp_path, "float[samples] x") == [[1, 1], [1, 1, 1]]


def test_onnx_test_data_goes_by_name_or_else_by_place(tmp_path):
    for index, names in [(10, ["s", "x"]), (9, ["", "stale"])]:
        (folder := tmp_path / f"test_data_set_{index}").mkdir()
        (folder / "output_0.pb").touch()
        for place, name in enumerate(names):
            tensor = onnx.numpy_helper.from_array(ones(2) * (index + place), name)
            onnx.save_tensor(tensor, folder / f"input_{place}.pb")
    data = read_data(tmp_path, model("float[n] x, float[n] s"))
    assert ([(f["x"][1], f["s"][1]) for f in data.feeds], data.notes) == ([(9, 10), (11, 10)], [])


def test_a_calibration_reader_may_reuse_its_buffer():
    class Reader:
        buffer = np.zeros(1, np.float32)

        def get_next(self):
            self.buffer += 1
            return {"x": self.buffer} if self.buffer[0] <= 4 else None

    assert values(Reader(), "float[2, 1] x") == [[[1], [2]], [[3], [4]]]


def test_memory_does_not_hold_all_the_samples(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", x=ones(100, 25_000))
    wide = model("float[n, m] x")
    tracemalloc.start()
    total = sum(feed["x"].nbytes for feed in read_data(tmp_path / "d.npz", wide).feeds)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 10_000_000 > 5 * peak
