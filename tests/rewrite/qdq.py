"""Short text for graphs of Q and DQ nodes, and the checks that every rule on them gets."""

import re

import numpy as np
import onnx

import qwright
from tests.support import (
    apply_rules,
    as_proto,
    assert_same_outputs,
    fired,
    operators,
    parse,
    reasons,
)

CONTRIB = "com.microsoft."
_LONG = {"Q": "QuantizeLinear", "DQ": "DequantizeLinear"}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.3, shape).astype("f")


def codes(dtype, *shape, low=-50, high=50):
    return np.random.default_rng(1).integers(low, high, shape).astype(dtype)


def build(signature, body, constants, domain="", **options):
    """`Q` and `DQ` are spelled out, and only the constants that the body names are stored."""
    body = re.sub(r"\bD?Q\b", lambda found: domain + _LONG[found[0]], body)
    used = {name: array for name, array in constants.items() if re.search(rf"\b{name}\b", body)}
    return parse(f"g {signature} {{ {body} }}", weights=used, **options)


def outline(model):
    return " ".join(operators(model)).replace(_LONG["DQ"], "DQ").replace(_LONG["Q"], "Q")


def check(model, rule, expected, *, min_sqnr=None, target="onnx"):
    """The rule alone leaves these operators, keeps the numbers, and has no more to do."""
    result = apply_rules(model, rule, target=target)
    assert rule in fired(result), reasons(result, rule)
    assert outline(result) == expected
    assert_same_outputs(model, result, min_sqnr=min_sqnr)
    assert not fired(apply_rules(result.model, rule, target=target))
    return as_proto(result)


def check_declines(model, rule, why="", target="onnx"):
    onnx.checker.check_model(model)
    result = apply_rules(model, rule, target=target)
    assert not fired(result)
    assert why in reasons(result, rule)


def optimize_twice(model, **options):
    """The whole verified command, after which a second run must find nothing to do."""
    result = qwright.optimize(model, **options)
    assert result.report.verification.status in ("verified", "measured")
    again = qwright.optimize(result.model, **options, verify=False)
    assert not fired(again)
    assert as_proto(again).SerializeToString() == as_proto(result).SerializeToString()
    return result


def stored(model, op_type, index):
    """The constants that the DQ before this input of each such operator reads."""
    graph = as_proto(model).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    readers = [node for node in graph.node if node.op_type == op_type]
    return [[arrays[name] for name in makers[node.input[index]].input] for node in readers]
