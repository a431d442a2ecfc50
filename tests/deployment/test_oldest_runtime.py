"""The oldest ONNX Runtime in a report. `benchmarks.releases` ran such models on the real ones."""

import numpy as np
import onnx_ir as ir
import pytest

import qwright
from qwright.cli.terminal import print_report
from qwright.graph.skeleton import Skeleton
from qwright.pipeline.summary import summarize
from qwright.targets import TARGETS, releases
from tests.rewrite.encoders import encoder
from tests.support import parse


def layer(kind, width=128):
    weight = np.random.default_rng(0).standard_normal((width, width)).astype("f")
    given, call = ("int64[3]", "Gather(w, x)")
    if kind == "product":
        given, call = f"float[3,{width}]", "MatMul(x, w)"
    graph = f"g ({given} x) => (float[3,{width}] y) {{ y = {call} }}"
    return parse(graph, weights={"w": weight}, opset=17, ir_version=8)


def oldest(body, dtype="float", opset=17, ir_version=8):
    graph = f"g ({dtype}[1,4,32] x, bool flag) => ({dtype}[1,4,32] y) {{ {body} }}"
    model = ir.from_proto(parse(graph, opset=opset, ir_version=ir_version))
    return summarize(Skeleton.of(model), None, 0).min_onnxruntime


@pytest.mark.parametrize(
    ("model", "options", "release"),
    [
        (layer("product"), {}, "1.16"),
        (layer("product"), {"to": "int4"}, "1.17"),
        (layer("product"), {"to": "int4,fp16"}, "1.20"),
        (layer("product"), {"to": "int4", "target": "onnx"}, "1.19"),
        (layer("product"), {"weight_only": True}, "1.23"),
        (layer("product"), {"to": "int2"}, "1.24"),
        (layer("product"), {"to": "int2,fp16"}, "1.28"),
        (layer("table"), {"to": "int4"}, "1.23"),
        (layer("table", 96), {"to": "int4"}, "1.27"),  # before which its values are wrong
        (layer("table", 96), {"to": "int4", "symmetric": True}, "1.23"),
        (layer("table"), {"to": "int2"}, "1.27"),
    ],
)
def test_each_format_names_its_release(model, options, release):
    report = qwright.quantize(model, verify=False, **options).report.to_dict()
    assert [report[side]["min_onnxruntime"] for side in ("before", "after")] == ["1.16", release]


def test_the_ir_version_and_the_opset_count():
    assert oldest("y = Neg(x)", ir_version=11) == "1.23"
    assert oldest("y = Neg(x)", opset=22) == "1.21"


def test_a_type_counts_where_it_is_computed_on():
    body = "a = Cast<to=3>(x) b = {}(a, a) y = Cast<to=1>(b)"
    assert oldest(body.format("Add")) == "1.21"
    assert oldest(body.format("Concat<axis=0>")) == "1.16"


def test_a_subgraph_counts():
    branch = "b () => (int8[1,4,32] z) { z = Max(x, x) }"
    body = f"y = If<then_branch = {branch}, else_branch = {branch}>(flag)"
    assert oldest(body, "int8") == "1.24"


def test_an_attribute_of_a_contrib_operator_counts():
    call = "y = com.microsoft.MultiHeadAttention<num_heads=2 {}>(x, x, x)"
    assert [oldest(call.format(more)) for more in ("", ", unidirectional=1")] == ["1.16", "1.17"]


@pytest.mark.parametrize(
    "case",
    [
        {"body": "y = custom.Neg(x)"},
        {"body": "y = com.microsoft.MoE(x, x, x)"},
        {"body": "y = com.microsoft.Gelu<novel=1>(x)"},
        {"body": "y = com.microsoft.Gelu(x, x)"},
        {"body": "y = com.microsoft.MatMulNBits<bits=3>(x)"},
        {"body": "y = com.microsoft.MatMulNBits(x)"},
        {"body": "y = Relu(x)", "dtype": "int16"},  # no release has that kernel
        {"body": "y = Neg(x)", "ir_version": 99},
        {"body": "y = Neg(x)", "opset": 99},
    ],
)
def test_nothing_is_named_for_what_the_table_lacks(case):
    assert oldest(**case) is None


def test_the_table_reaches_the_release_of_the_cpu_target():
    cpu = TARGETS["cpu"]
    assert cpu.checked_against == f"onnxruntime 1.{releases.NEWEST}"
    assert max(releases.OPSETS[""]) == cpu.newest_opset


def test_the_terminal_and_the_page_name_it_only_if_it_is_known(capsys):
    report = qwright.quantize(layer("table"), to="int4").report
    print_report(report, verbose=False)
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "ONNX Runtime" in line)
    assert row.split()[-2:] == ["1.16+", "1.23+"]
    assert "ONNX Runtime 1.23 and later (the original: 1.16)" in report.to_html()
    report.after.min_onnxruntime = None
    print_report(report, verbose=False)
    assert "1.16" not in capsys.readouterr().out and "and later" not in report.to_html()


def test_packed_attention_names_a_release():
    model = encoder()
    model.ir_version, model.opset_import[0].version = 8, 17
    report = qwright.optimize(model, target="cpu", verify=False).report
    assert (report.before.min_onnxruntime, report.after.min_onnxruntime) == ("1.16", "1.20")
