"""Tiny models, and workflows on them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import qwright
from qwright.pipeline.recipes.olive import translate
from tests.support import parse

OUT = Path("out/model.onnx")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "f") / 4


def network():
    """Two named products and a table. One name would be a pattern, were it not escaped."""
    graph = """g (float[N,64] x, int64[N] ids) => (float[N,64] logits, float[N,64] hidden) {
        [lookup] rows = Gather(table, ids)
        [add] sum = Add(x, rows)
        ["fc(1)"] product = MatMul(sum, w1)
        [relu] hidden = Relu(product)
        ["fc(1)0"] logits = MatMul(hidden, w2)
    }"""
    weights = {name: normal(64, 64, seed=k) for k, name in enumerate(["table", "w1", "w2"])}
    return parse(graph, opset=17, weights=weights)


def decoder():
    graph = """g (float16[N,4] x, float16[N,4] past) => (float16[N,4] lm_logits, float16[N,4] now) {
        now = Add(x, past)
        lm_logits = Mul(now, now)
    }"""
    return parse(graph)


def feed(count=5):
    return {"x": normal(count, 64, seed=9), "ids": np.arange(count)}


def of(kind, **options):
    return {"type": kind, **options}


def workflow(*passes, model="m.onnx", **keys):
    return {
        "input_model": {"type": "ONNXModel", "model_path": model},
        "passes": {f"p{number}": given for number, given in enumerate(passes, 1)},
        "output_dir": "out",
        **keys,
    }


def on(provider):
    accelerators = [{"device": "gpu", "execution_providers": [provider]}]
    return {"target": "s", "systems": {"s": {"type": "LocalSystem", "accelerators": accelerators}}}


def saved(given, name="w.json"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(given))
    return name


def execute(*passes, data=None, **keys):
    report = qwright.run(saved(workflow(*passes, **keys)), data=data).report
    onnx.checker.check_model(OUT, full_check=True)
    return report


def steps(*passes, has_data=False, **keys):
    return translate(workflow(*passes, **keys), Path(), has_data=has_data)[0]["steps"]


def notes(*passes, has_data=False, **keys):
    return " ".join(translate(workflow(*passes, **keys), Path(), has_data=has_data)[1])


def refusal(given, *, has_data=False):
    with pytest.raises(qwright.InputError) as raised:
        translate(given, Path(), has_data=has_data)
    return str(raised.value)
