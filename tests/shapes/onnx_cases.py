"""onnx's operator cases as a test of inference. The benchmark prints what the test asserts."""

from collections import Counter

import onnx

import qwright
from tests import support
from tests.shapes.oracle import contradiction

SMALL = 16


def prepared(case, *, symbolic):
    """Output shapes erased and small inputs constant. With `symbolic`, other dims get names."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, sizes = model.graph, {}
    for value, given in list(zip(graph.input, case.data_sets[0][0], strict=False)):
        if not value.type.HasField("tensor_type"):
            continue
        array = support.as_array(given)
        if array.size <= SMALL:
            graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
            graph.input.remove(value)
        elif symbolic:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value > 1:
                    sizes[f"n{dim.dim_value}"] = dim.dim_value
                    dim.dim_param = f"n{dim.dim_value}"
    model.ir_version = max(model.ir_version, 4)
    del graph.value_info[:]
    for value in graph.output:
        value.ClearField("type")
    return model, sizes


def judge(case, *, symbolic=False):
    model, sizes = prepared(case, symbolic=symbolic)
    try:
        outputs = qwright.infer_shapes(model).report.shapes.outputs
    except qwright.InputError as error:
        return f"wrong: {error}"
    names, verdict = set(sizes), "resolved"
    for info, expected in zip(outputs, case.data_sets[0][1], strict=False):
        info.type = info.type.split(" of ")[-1]
        items = expected if isinstance(expected, list) else [] if expected is None else [expected]
        for item in items:
            if fault := contradiction(info, support.as_array(item), sizes):
                return f"wrong: {fault}"
        if info.shape is None or None in info.shape or set(sizes) != names or info.type == "?":
            verdict = "unresolved"
    return verdict


def tally(*, symbolic):
    verdicts = {case.name: judge(case, symbolic=symbolic) for case in support.operator_cases()}
    wrong = {name: verdict for name, verdict in verdicts.items() if verdict.startswith("wrong")}
    return Counter(verdict.partition(":")[0] for verdict in verdicts.values()), wrong
