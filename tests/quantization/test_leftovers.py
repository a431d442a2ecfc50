"""`weights_left_float`, and the warnings about a result's size."""

import numpy as np
import pytest

import qwright
from tests.support import parse

RNG = np.random.default_rng(0)


def model_of(rest, size=64, **shapes):
    shapes |= {"w": (size, size), "b": (size,)}
    weights = {name: RNG.standard_normal(shape, "f") for name, shape in shapes.items()}
    body = f"p = MatMul(x, w) h = Add(p, b) {rest}"
    return parse(f"g (float[8,{size}] x) => (float[8,{size}] y) {{ {body} }}", weights=weights)


def left(report):
    return [(x["name"], x["bytes"], x["reason"]) for x in report.to_dict()["weights_left_float"]]


def size_warnings(report):
    return [text for text in report.warnings if "stay in float" in text or "bigger" in text]


def test_a_bias_is_no_leftover():
    report = qwright.quantize(model_of("y = Relu(h)")).report
    assert not left(report) and not size_warnings(report)


@pytest.mark.parametrize(("size", "warns"), [(64, True), (256, False)])
@pytest.mark.parametrize("to", ["int8", "int4"])
def test_a_weight_that_no_layer_reads_is_listed_and_over_a_tenth_warns(size, warns, to):
    report = qwright.quantize(model_of("y = Add(h, table)", size, table=(8, size)), to=to).report
    ((name, nbytes, reason),) = left(report)
    assert (name, nbytes, "Add" in reason) == ("table", 32 * size, True)
    assert ["'table'" in text for text in size_warnings(report)] == [True] * warns
    assert "Weights left in float" in report.to_html()


@pytest.mark.parametrize(
    "options",
    [{}, {"to": "int4"}, {"to": "fp16"}, {"target": "qnn", "data": {"x": RNG.random((9, 8, 64))}}],
    ids=["int8", "int4", "fp16", "qnn"],
)
def test_a_kept_weight_is_listed_without_a_warning(options):
    model = model_of("[second] y = MatMul(h, v)", v=(64, 64))
    report = qwright.quantize(model, keep="second", **options).report
    assert left(report) == [("v", 4 * 64 * 64, "--keep matches it")]
    assert not size_warnings(report)


def test_a_weight_that_is_stored_twice_says_so():
    report = qwright.quantize(model_of("[second] y = MatMul(h, w)"), keep="second").report
    assert [name for name, *_ in left(report)] == ["w"]
    assert ["bigger than the input" in text for text in size_warnings(report)] == [True]


def test_a_tiny_model_that_grows_says_so():
    report = qwright.quantize(model_of("y = Relu(h)", size=4)).report
    assert (
        report.after.bytes > report.before.bytes
        and "more than is saved" in size_warnings(report)[0]
    )
