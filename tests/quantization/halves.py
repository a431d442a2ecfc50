"""What the float16 tests share. onnx.reference is the judge, since it rounds every tensor."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

import qwright
from tests.support import as_proto, parse, random_feed, run, sqnr

F16, F32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
WEIGHT = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32) / 3


def model_of(graph, **options):
    """`w` is an 8 x 8 weight. A MatMul with it is converted wherever it may be."""
    return parse(graph, weights={"w": WEIGHT}, **options)


def run_truly(model, feed):
    evaluator = ReferenceEvaluator(as_proto(model))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))


def convert(model, to="fp16", **options):
    result = qwright.quantize(model, to=to, **{"verify": False} | options)
    proto = as_proto(result)
    onnx.checker.check_model(proto, full_check=True)
    assert _interface(proto) == _interface(model)
    return result


def assert_close(model, feed=None, *, min_sqnr=45, judge=run_truly, **options):
    """Convert, and hold the result against the original, on the CPU provider and in float16."""
    result, feed = convert(model, **options), feed or random_feed(model, spread=1)
    expected = run(model, feed)
    for found in (run(result, feed, optimized=True), judge(result, feed)):
        for name, wanted in expected.items():
            assert np.asarray(found[name]).dtype == np.asarray(wanted).dtype, name
            assert sqnr(wanted, np.asarray(found[name])) >= min_sqnr, name
    return result


def nodes(result, op_type):
    proto = onnx.shape_inference.infer_shapes(as_proto(result))
    return [node for node in ir.from_proto(proto).graph.all_nodes() if node.op_type == op_type]


def types(result, op_type):
    """The type that each such node gives."""
    return [node.outputs[0].dtype for node in nodes(result, op_type)]


def why(result):
    return " | ".join(decline.reason for decline in result.report.declined)


def _interface(proto):
    stored = {tensor.name for tensor in proto.graph.initializer if proto.ir_version <= 3}
    graph = ir.from_proto(proto).graph
    return [(v.name, v.type) for v in (*graph.inputs, *graph.outputs) if v.name not in stored]
