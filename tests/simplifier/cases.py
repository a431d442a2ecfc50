"""One way to state what a rule does to a graph, and to hold it to that."""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx

from qwright.report import Fidelity
from qwright.rewrite.rules import all_rules
from tests import support


def normal(*shape, dtype="f", scale=1.0):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def ints(*items):
    return np.array(items, np.int64)


@dataclass
class Case:
    """`left` is the operators that remain, or None where the rules must not fire.

    As a node's input, `[1, 2]` is an int64 constant, and `0.5` a float like the first input.
    """

    inputs: str
    body: str
    left: str | None
    why: str = ""
    outputs: str = "y"
    opset: int = 21
    ir_version: int = 10
    weights: dict = field(default_factory=dict)
    symbols: tuple = (0, 1, 3)

    def model(self):
        weights = dict(self.weights)
        dtype = "float16" if self.inputs.startswith("float16") else "float32"

        def named(match):
            text, name = match[0], f"k{len(weights)}"
            items = re.findall(r"-?\d+", text)
            weights[name] = ints(*map(int, items)) if text[0] == "[" else np.array(text, dtype)
            return name

        literal = r"(?:(?<=\()|(?<=, ))(\[[-\d, ]*\]|-?\d+\.\d+(e-?\d+)?|-inf)(?=[,)])"
        body = re.sub(literal, named, self.body)
        graph = f"g ({self.inputs}) => () {{ {body} }}"
        model = support.parse(graph, opset=self.opset, ir_version=self.ir_version, weights=weights)
        if self.ir_version == 3:
            for tensor in model.graph.initializer:
                declare = onnx.helper.make_tensor_value_info
                model.graph.input.append(declare(tensor.name, tensor.data_type, tensor.dims))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs.split())
        for name, array in support.run(model, support.random_feed(model)).items():
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            declared = onnx.helper.make_tensor_type_proto(dtype, [None] * array.ndim)
            next(v for v in model.graph.output if v.name == name).type.CopyFrom(declared)
        return model

    def check(self, *rules):
        model = self.model()
        result = support.apply_rules(model, *rules)
        assert not result.report.warnings
        assert self.why in support.reasons(result, rules[0])
        if self.left is None:
            assert not support.fired(result)
            return result
        assert rules[0] in support.fired(result)
        assert support.operators(result) == self.left.split()
        is_exact = all(r.fidelity is Fidelity.EXACT for r in all_rules() if r.name in rules)
        floor = None if is_exact else 50 if self.inputs.startswith("float16") else 110
        feeds = [support.random_feed(model, seed=size, symbol=size) for size in self.symbols]
        support.assert_same_outputs(model, result, feeds, min_sqnr=floor)
        assert not support.fired(support.apply_rules(support.as_proto(result), *rules))
        return result


def by_rule(table):
    """Parameters for a test of `rules` and `case`. The rule under test is a key's first word."""
    return {
        "argnames": ("rules", "case"),
        "argvalues": [(key.split(), case) for key, cases in table.items() for case in cases],
        "ids": [f"{key.split()[0]}-{i}" for key, cases in table.items() for i in range(len(cases))],
    }
