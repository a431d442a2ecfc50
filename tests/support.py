"""What tests share. Models are run here directly, so that qwright never judges itself."""

import functools
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import qwright

TRAPS = Path(__file__).parent / "traps"


def parse(graph, *, opset=21, ir_version=10, weights=None):
    """A model from a text-format graph. `weights` adds initializers that are too big for text."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1, "custom" : 1'
    model = onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{graph}"
    )
    for name, array in (weights or {}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def trap(name):
    return onnx.parser.parse_model((TRAPS / f"{name}.onnxtxt").read_text())


def as_proto(model):
    if isinstance(model, qwright.Result):
        model = model.model
    if isinstance(model, ir.Model):
        return ir.to_proto(model)
    return model if isinstance(model, onnx.ModelProto) else onnx.load(model)


def run(model, feed, *, optimized=False):
    """The outputs by name, by default with the runtime's optimizations off."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    source = model if isinstance(model, Path) else as_proto(model).SerializeToString()
    session = ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))


def random_feed(model, *, seed=0, spread=4.0, symbol=3):
    """Normal values for each input without a default, with every symbolic dim set to `symbol`."""
    graph, rng, feed = as_proto(model).graph, np.random.default_rng(seed), {}
    defaults = {tensor.name for tensor in graph.initializer}
    for value in graph.input:
        if value.name not in defaults:
            declared = value.type.tensor_type
            shape = [d.dim_value if d.HasField("dim_value") else symbol for d in declared.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
            values = np.asarray(spread * rng.standard_normal(shape))
            if dtype.kind in "biu":
                values = values > 0 if dtype.kind == "b" else values.astype(np.int64)
            feed[value.name] = np.asarray(values).astype(dtype)
    return feed


def operators(model):
    """Every operator but Constant, in order, through subgraphs and then functions."""
    model = ir.from_proto(as_proto(model))
    graphs = [model.graph, *model.functions.values()]
    return [n.op_type for graph in graphs for n in graph.all_nodes() if n.op_type != "Constant"]


def assert_same_outputs(before, after, feeds=None, *, min_sqnr=None):
    """The same bits or, given `min_sqnr`, at least that many dB."""
    onnx.checker.check_model(as_proto(after), full_check=True)
    for feed in feeds or [random_feed(before, seed=seed, symbol=2 + seed) for seed in range(3)]:
        expected, found = run(before, feed), run(after, feed)
        assert list(found) == list(expected)
        for name, wanted in expected.items():
            assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape), name
            if min_sqnr is None:
                np.testing.assert_array_equal(found[name], wanted, err_msg=name)
                numbers = wanted == wanted
                assert found[name][numbers].tobytes() == wanted[numbers].tobytes(), name
            else:
                assert sqnr(wanted, found[name]) >= min_sqnr, name


def sqnr(expected, found):
    expected = np.asarray(expected, np.float64)
    noise = np.sum((expected - found) ** 2)
    return np.inf if noise == 0 else 10 * np.log10(np.sum(expected**2) / noise)


def apply_rules(model, *names, target="onnx"):
    """Optimize with these rules alone, and without qwright's own verification."""
    from qwright.rewrite.rules import all_rules

    others = [rule.name for rule in all_rules() if rule.name not in names]
    return qwright.optimize(model, target=target, allow=names, skip=others, verify=False)


def fired(result):
    return {change.rule: change.count for change in result.report.changes}


def reasons(result, rule):
    """Why the rule declined, all in one string."""
    return " | ".join(d.reason for d in result.report.declined if d.rule == rule)


@functools.cache
def operator_cases():
    """onnx's own test case for each behaviour of each operator."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)
