import numpy as np
import pytest

import qwright
from qwright.report import Fidelity, InputError
from qwright.rewrite.rule import REGISTRY, Rule
from tests.support import (
    apply_rules,
    as_proto,
    assert_same_outputs,
    fired,
    operators,
    parse,
    reasons,
)

WORK = """i = Identity(v) dead = Sin(v) r = Relu(i) q = QuantizeLinear(r, s, z)
    d = DequantizeLinear(q, s, z) e = QuantizeLinear(d, s, z) out = DequantizeLinear(e, s, z)"""
SCALARS = "s = Constant<value_float=0.05>() z = Constant<value=int8 {-128}>()"
RULES = {
    "remove-identity",
    "remove-dead-node",
    "drop-relu-before-quantize",
    "drop-dq-q",
    "unsigned-activations",
}
PLACES = {
    "If": f"""g (float[3,4] v, bool c) => (float[3,4] y) {{ {SCALARS} y = If(c) <
        then_branch = a () => (float[3,4] out) {{ {WORK} }},
        else_branch = b () => (float[3,4] out) {{ {WORK} }}> }}""",
    "Loop": f"""g (float[3,4] x) => (float[3,4] y) {{ {SCALARS} n = Constant<value_int=2>()
        y = Loop(n, "", x) <body = b (int64 k, bool c, float[3,4] v) => (bool go, float[3,4] out)
        {{ go = Identity(c) {WORK} }}> }}""",
    "Scan": f"""g (float[3,4] x) => (float[3,4] y) {{ {SCALARS}
        y = Scan(x) <num_scan_inputs=1, body = b (float[4] v) => (float[4] out) {{ {WORK} }}> }}""",
    "function": f"""g (float[3,4] x) => (float[3,4] y) {{ t = local.f(x) y = local.f(t) }}
        <domain: "local", opset_import: ["": 21]> f (v) => (out) {{ {SCALARS} {WORK} }}""",
}


@pytest.mark.parametrize("place", PLACES)
def test_rules_work_inside_bodies(place):
    model = parse(PLACES[place])
    result = apply_rules(model, *RULES, target="cpu")
    assert set(fired(result)) == RULES
    assert not {"Sin", "Relu"} & set(operators(result))
    assert operators(result).count("QuantizeLinear") == (2 if place == "If" else 1)
    assert_same_outputs(model, result)


@pytest.mark.parametrize(
    ("outputs", "body", "left"),
    [
        ("y", "a = Identity(x) b = Neg(a) c = Identity(b) y = Identity(c)", ["Neg"]),
        ("y", "y = Identity(x)", ["Identity"]),
        ("y", "y = Identity(w)", ["Identity"]),
        ("ab", "a = Neg(x) b = Identity(a)", ["Neg", "Identity"]),
        ("ab", "n = Neg(x) a = Identity(n) b = Identity(n)", ["Neg", "Identity"]),
        ("aab", "n = Neg(x) a = Identity(n) b = Abs(a)", ["Neg", "Abs"]),
    ],
)
def test_remove_identity_keeps_output_names(outputs, body, left):
    declared = ", ".join(f"float[2] {name}" for name in outputs)
    model = parse(f"g (float[2] x) => ({declared}) <float[2] w = {{1, 2}}> {{ {body} }}")
    result = apply_rules(model, "remove-identity")
    assert operators(result) == left
    assert [value.name for value in result.model.graph.outputs] == list(outputs)
    assert_same_outputs(model, result)


def test_a_read_from_a_subgraph_is_a_consumer():
    model = parse("""g (float[2] x, bool c) => (float[2] y)
        <float[2] w = {1, 2}, float[2] unused = {3, 4}> { n = Neg(x)
        y = If(c) <then_branch = a () => (float[2] p) { p = Identity(n) },
                   else_branch = b () => (float[2] q) { q = Identity(w) }> }""")
    result = apply_rules(model, "remove-identity", "remove-dead-node", "remove-unused-initializer")
    assert operators(result) == operators(model)
    assert list(result.model.graph.initializers) == ["w"]
    assert_same_outputs(model, result)


def test_a_dead_subgraph_frees_what_it_read():
    model = parse("""g (float[2] x, bool c) => (float[2] y) { n = Neg(x) y = Abs(x)
        dead = If(c) <then_branch = a () => (float[2] p) { p = Sin(n) },
                      else_branch = b () => (float[2] q) { q = Cos(n) }> }""")
    result = apply_rules(model, "remove-dead-node")
    assert operators(result) == ["Abs"]
    assert_same_outputs(model, result)


@pytest.mark.parametrize(
    ("dead", "inner", "stays"),
    [("custom.Log", "Sin", True), ("local.f", "custom.Log", True), ("local.f", "Sin", False)],
)
def test_a_dead_custom_operator_stays(dead, inner, stays):
    model = parse(f"""g (float[2] x) => (float[2] y) {{ d = {dead}(x) y = Neg(x) }}
        <domain: "local", opset_import: ["": 21, "custom": 1]> f (a) => (b) {{ b = {inner}(a) }}""")
    result = apply_rules(model, "remove-dead-node")
    assert len(result.model.graph) == 1 + stays
    assert ("custom operator" in reasons(result, "remove-dead-node")) == stays


def test_an_attribute_from_the_caller_is_not_guessed():
    model = parse("""g (float[2,2] x) => (uint8[2,2] y) { y = local.f<along=0>(x) }
        <domain: "local", opset_import: ["": 21]> f <along> (a) => (c) {
        s = Constant<value_floats=[0.1, 0.5]>() w = Constant<value=float[2,2] {1, 2, 3, 4}>()
        c = QuantizeLinear<axis: int = @along>(w, s) }""")
    result = apply_rules(model, "fold-quantize")
    assert not fired(result)
    assert_same_outputs(model, result)


DEFAULTS = """g (float[2] x, float[2] w = {1, 2}, float s = {0.5}, float idle = {1}) => (float[2] y)
    { q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) y = Add(x, d) }"""


@pytest.mark.parametrize(
    ("ir_version", "allow", "inputs"),
    [(10, [], ["x", "w", "s", "idle"]), (10, ["freeze-default-input"], ["x"]), (3, [], ["x", "s"])],
)
def test_an_initializer_that_is_an_input(ir_version, allow, inputs):
    model = parse(DEFAULTS, opset=10, ir_version=ir_version)
    result = apply_rules(model, "fold-quantize", "remove-unused-initializer", *allow)
    assert [value.name for value in as_proto(result).graph.input] == inputs
    assert ("QuantizeLinear" in operators(result)) == ("w" in inputs)
    assert result.model.ir_version == ir_version
    assert_same_outputs(model, result)
    assert qwright.optimize(model, allow=allow).report.verification.status == "verified"


def test_rules_that_undo_each_other_end(monkeypatch):
    for old, new in (("Add", "Sum"), ("Sum", "Add")):

        def swap(node, edit, new=new):
            edit.replace(node.outputs[0], edit.op(node, new, *node.inputs))

        monkeypatch.setitem(REGISTRY, old, Rule(old, (old,), Fidelity.EXACT, "", swap, False))
    model = parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }")
    result = apply_rules(model, "Add", "Sum")
    assert "limit" in result.report.warnings[0]
    assert len(operators(result)) == 1
    assert_same_outputs(model, result)


def test_a_long_chain_needs_no_recursion():
    body = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(2000))
    model = parse(f"g (float[2] v0) => (float[2] y) {{ {body} y = Abs(v0) }}")
    assert operators(apply_rules(model, "remove-dead-node")) == ["Abs"]


def test_the_argument_is_not_changed():
    model = parse(DEFAULTS, weights={"big": np.ones(9999, "f")})
    before = model.SerializeToString()
    assert fired(qwright.optimize(model, allow="freeze-default-input", verify=False))
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "remove-identty"}, "Did you mean 'remove-identity'"),
        ({"allow": ["drop_dq_q"]}, "Did you mean 'drop-dq-q'"),
        ({"allow": "drop-dq-q", "skip": "drop-dq-q"}, "both allowed and skipped"),
        ({"target": "cpus"}, "Did you mean 'cpu'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        qwright.optimize(parse(DEFAULTS), **options)
