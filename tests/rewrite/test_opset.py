import numpy as np
import onnx
import pytest

import qwright
from qwright.report import InputError
from tests.rewrite.qdq import build, check, optimize_twice, outline
from tests.support import as_proto, assert_same_outputs, parse

SIGNATURE = "(float[N,4] x) => (float[N,4] y)"
CONSTANTS = {"s": np.float32(0.1), "z": np.int8(3), "wide": np.int16(3), "w": np.eye(4, dtype="f")}
PAIR = "m = MatMul(x, w) q = Q(m, s, z) y = DQ(q, s, z)"


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        (PAIR, 13, 21),
        (PAIR, 21, 13),
        (PAIR, 21, 23),
        ("m = ReduceMax<axes=[1]>(x) y = Sub(x, m)", 11, 21),
        ("y = Clip<min=0.5>(x)", 9, 13),
        ("m = Softmax<axis=0>(x) y = Neg(m)", 11, 13),
    ],
)
def test_up_and_down(body, old, new):
    model = build(SIGNATURE, body, CONSTANTS, opset=old)
    result = as_proto(optimize_twice(model, opset=new))
    assert {entry.domain: entry.version for entry in result.opset_import}[""] == new
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert_same_outputs(model, result)


@pytest.mark.parametrize(
    ("body", "new", "message"),
    [
        ("y = Gelu(x)", 17, "Gelu"),
        ("q = Q(x, s, wide) y = DQ(q, s, wide)", 19, "uantizeLinear"),
        (PAIR, 99, "no opset 99"),
    ],
)
def test_an_impossible_conversion_names_the_operator(body, new, message):
    with pytest.raises(InputError, match=message):
        qwright.optimize(build(SIGNATURE, body, CONSTANTS), opset=new, verify=False)


def test_metadata_survives():
    def described(model):
        graph = model.graph
        return [
            model,
            graph,
            graph.node[0],
            graph.input[0],
            graph.initializer[0],
            graph.value_info[0],
        ]

    model = build(SIGNATURE, "m = MatMul(x, w) y = Sin(m)", CONSTANTS, opset=13)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("m", 1, ["N", 4]))
    for part in described(model):
        part.doc_string = "about"
        part.metadata_props.add(key="key", value="value")
    result = as_proto(qwright.optimize(model, opset=21))
    result.graph.value_info.sort(key=lambda value: value.name != "m")
    found = [(p.doc_string, {entry.value for entry in p.metadata_props}) for p in described(result)]
    assert found == [("about", {"value"})] * 6


def test_a_function_is_converted_too():
    graph = f"""g {SIGNATURE} {{ y = local.f(x) }} <domain: "local", opset_import: ["" : 11]>
        f (a) => (b) {{ m = ReduceMax<axes=[1]>(a) b = Sub(a, m) }}"""
    result = optimize_twice(model := parse(graph, opset=11), opset=18)
    assert outline(result) == "ReduceMax Sub"
    assert_same_outputs(model, result)


@pytest.mark.parametrize("opset", [21, 23])
def test_a_float16_quantizer_is_folded_as_the_runtime_divides(opset):
    constants = {"w": np.linspace(-12, 12, 4096).astype("float16"), "s": np.float16(0.0973)}
    halves, singles = (np.rint(constants["w"].astype(t) / constants["s"]) for t in ("e", "f"))
    assert (halves != singles).any()
    signature, body = "(float[1] x) => (int8[4096] y)", "y = Q(w, s, z)"
    model = build(signature, body, constants | {"z": np.int8(0)}, opset=opset, ir_version=11)
    check(model, "fold-quantize", "Identity")


def test_an_operator_without_a_schema_passes_through():
    body = "n = SimplifiedLayerNormalization(x, g) m = ReduceMax<axes=[1]>(n) y = Sub(n, m)"
    model = build(SIGNATURE, body, {"g": np.ones(4, "f")}, opset=17)
    result = optimize_twice(model, opset=21)
    assert outline(result) == outline(model)
    assert set(result.model.opset_imports) <= {entry.domain for entry in model.opset_import}
