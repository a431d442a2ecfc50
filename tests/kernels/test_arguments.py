import numpy as np
import pytest

from qwright.kernels import dequantize_linear, pack, quantize_linear, unpack, value_range
from qwright.kernels.params import QuantParams

X = np.zeros((4, 6), "f")


def ones(*shape):
    return np.ones(shape, "f")


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: quantize_linear(X, ones(5)), ["(5,)", "(4, 6)", "(6,)"]),
        (lambda: quantize_linear(X, ones(4, 2)), ["(4, 2)", "(4, 6)"]),
        (lambda: quantize_linear(X, ones(4, 3), block_size=4), ["(4, 3)", "(4, 2)"]),
        (lambda: quantize_linear(X, ones(6), axis=2), ["axis 2", "(4, 6)"]),
        (lambda: quantize_linear(X, ones(4), axis=-3), ["axis -3", "(4, 6)"]),
        (lambda: quantize_linear(X, 1.0, block_size=-1), ["block_size is -1"]),
        (lambda: quantize_linear(X, ones(6), np.zeros(4, "int8")), ["(4,)", "(6,)"]),
        (lambda: quantize_linear(X, 1.0, np.int8(0), dtype="uint8"), ["int8", "uint8"]),
        (lambda: quantize_linear(X, 1.0, 300), ["300", "uint8"]),
        (lambda: quantize_linear(X, 1.0, out=np.zeros((6, 4), "uint8")), ["(6, 4)", "(4, 6)"]),
        (lambda: quantize_linear(X, 1.0, out=np.zeros((4, 6), "int8")), ["int8", "uint8"]),
        (lambda: quantize_linear(X, 1.0, out=np.broadcast_to(np.uint8(0), (4, 6))), ["writable"]),
        (lambda: quantize_linear(X.astype("d"), 1.0), ["float64", "float32"]),
        (lambda: quantize_linear(X.astype(">f4"), 1.0), [">f4", "float32"]),
        (lambda: quantize_linear(X, 1.0, dtype="int32"), ["int32", "int16"]),
        (lambda: quantize_linear(X, 1.0, threads=0), ["threads is 0"]),
        (lambda: dequantize_linear(X, 1.0), ["float32", "int8"]),
        (lambda: dequantize_linear(X.astype("int8"), 1.0, np.uint8(0)), ["uint8", "int8"]),
        (
            lambda: dequantize_linear(X.astype("int8"), 1.0, out=X.astype("e")),
            ["float16", "float32"],
        ),
        (lambda: value_range(X, block_size=2), ["axis"]),
        (lambda: pack(X.astype("int8")), ["int8", "int4"]),
        (lambda: unpack(np.zeros(3, "uint8"), "int4", (7,)), ["(3,)", "(4,)"]),
    ],
)
def test_a_wrong_argument_is_named_beside_what_would_be_right(call, named):
    with pytest.raises(ValueError) as raised:
        call()
    assert all(text in str(raised.value) for text in named), raised.value


def test_python_numbers_take_the_types_that_the_operator_implies():
    codes = quantize_linear([[1, -2]], [0.5, 0.25], 3, dtype="int8")
    assert (codes.dtype, codes.tolist()) == (np.int8, [[5, -5]])
    assert dequantize_linear(codes, [0.5, 0.25], 3).tolist() == [[1, -2]]


def test_parameters_compare_by_value_and_type():
    plain = QuantParams(np.array(0.5, "f"), np.array(0, "int8"))
    spelled_out = QuantParams(np.array([0.5], "f"), np.array([0], "int8"), axis=1)
    assert plain == spelled_out
    assert hash(plain) == hash(spelled_out)
    assert "scale types" in plain.difference(QuantParams(np.array(0.5, "e"), np.array(0, "int8")))
    assert "storage" in plain.difference(QuantParams(np.array(0.5, "f"), np.array(0, "uint8")))
    by_axis = [QuantParams(ones(2), np.zeros(2, "int8"), axis) for axis in (0, 1)]
    assert by_axis[0] != by_axis[1]
