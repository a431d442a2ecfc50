"""onnx's own cases for the operators, and ONNX Runtime's bits."""

import numpy as np
import onnx
import pytest

from qwright import kernels
from tests import support
from tests.kernels.formula import SPECIALS, assert_same_bits

pytestmark = pytest.mark.usefixtures("path")
KERNELS = {
    "QuantizeLinear": kernels.quantize_linear,
    "DequantizeLinear": kernels.dequantize_linear,
    "DynamicQuantizeLinear": kernels.dynamic_quantize_linear,
}


def test_operator_cases():
    cases = [
        c
        for c in support.operator_cases()
        if [n.op_type in KERNELS for n in c.model.graph.node] == [True]
    ]
    assert len(cases) >= 30
    for case in cases:
        node = case.model.graph.node[0]
        options = {a.name: a.i for a in node.attribute}
        for attribute, option in (("output_dtype", "dtype"), ("precision", "precision")):
            if attribute in options:
                options[option] = onnx.helper.tensor_dtype_to_np_dtype(options.pop(attribute))
        inputs, outputs = ([support.as_array(v) for v in values] for values in case.data_sets[0])
        found = KERNELS[node.op_type](*inputs, **options)
        for result, expected in zip(found if len(outputs) > 1 else [found], outputs, strict=True):
            assert result.dtype == expected.dtype, case.name
            np.testing.assert_array_equal(result.astype("f"), expected.astype("f"), case.name)


@pytest.mark.parametrize("storage", ["int8", "uint8", "uint16"])
@pytest.mark.parametrize("real", ["float", "float16"])
@pytest.mark.parametrize(
    ("shape", "axis", "block"),
    [((), 0, 0), ((40,), 0, 0), ((70,), 1, 0), ((3, 70), 0, 16), ((40, 3), 1, 32)],
)
def test_the_same_bits_as_onnx_runtime(storage, real, shape, axis, block):
    rng, dtype = np.random.default_rng(0), "f" if real == "float" else "e"
    x = rng.normal(0, 3, (40, 70)).astype(dtype)
    if real == "float" and not shape:
        x[0, : len(SPECIALS)] = SPECIALS
    scale = np.asarray(rng.uniform(0.01, 0.1, shape), dtype)
    zero = np.asarray(rng.integers(0, 100, shape), storage)
    model = support.parse(
        f"""g ({real}[40,70] x) => ({storage}[40,70] q, {real}[40,70] y) {{
            q = QuantizeLinear<axis = {axis}, block_size = {block}>(x, s, z)
            y = DequantizeLinear<axis = {axis}, block_size = {block}>(q, s, z)
        }}""",
        opset=25,
        weights={"s": scale, "z": zero},
    )
    expected, where = support.run(model, {"x": x}), {"axis": axis, "block_size": block}
    assert_same_bits(kernels.quantize_linear(x, scale, zero, **where), expected["q"])
    assert_same_bits(kernels.dequantize_linear(expected["q"], scale, zero, **where), expected["y"])


@pytest.mark.parametrize("offset", [-9, 0, 9])
def test_dynamic_quantization_has_the_same_bits_as_onnx_runtime(offset):
    model = support.parse(
        "g (float[N] x) => (uint8[N] q, float s, uint8 z) { q, s, z = DynamicQuantizeLinear(x) }"
    )
    x = np.random.default_rng(0).normal(offset, 1, 999).astype("f")
    expected = support.run(model, {"x": x}).values()
    for found, wanted in zip(kernels.dynamic_quantize_linear(x), expected, strict=True):
        assert_same_bits(found, wanted)
