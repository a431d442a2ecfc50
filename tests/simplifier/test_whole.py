"""What holds of the rules together: the traps, memory, time and reproducibility."""

import gc
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import qwright
from qwright.rewrite import terms
from tests import support
from tests.simplifier import test_folding, test_fusion, test_layout
from tests.simplifier.cases import Case, normal
from tests.support import apply_rules, as_proto, assert_same_outputs, fired, operators, trap

CASES = [
    case
    for module in (test_folding, test_fusion, test_layout)
    for cases in module.CASES.values()
    for case in cases
]


@pytest.mark.parametrize(
    ("name", "rules", "gone"),
    [
        ("lossy_cast_chains", "merge-casts", {"dbl"}),
        ("reshape_zero_minus_one", "merge-reshapes", {"a", "b"}),
        ("initializer_is_input", "remove-neutral-operand merge-equal-initializers", set()),
        ("if_outer_scales", "inline-if merge-equal-initializers merge-equal-nodes", set()),
        ("input_is_output", "remove-identity merge-equal-nodes", set()),
        ("fp16_range_and_cast", "fold-constants remove-no-op", {"pos", "wave", "same"}),
        ("contrib_qdq", "fold-constants remove-no-op merge-reshapes", set()),
    ],
)
def test_trap(name, rules, gone):
    model = trap(name)
    result = apply_rules(model, *rules.split())
    before, after = ({node.output[0] for node in as_proto(m).graph.node} for m in (model, result))
    assert before - after == gone
    assert bool(fired(result)) == bool(gone)
    feeds = [support.random_feed(model, seed=size, symbol=size) for size in (1, 3)]
    if name == "initializer_is_input":
        feeds[0] |= {"s2": np.array(0.3, "f"), "gain": np.array([2], "f")}
    assert_same_outputs(model, result, feeds)


def test_a_second_run_changes_nothing():
    for case in CASES:
        once = as_proto(qwright.optimize(case.model(), verify=False))
        onnx.checker.check_model(once, full_check=True)
        twice = qwright.optimize(once, verify=False)
        assert not fired(twice), case.body
        assert as_proto(twice).SerializeToString() == once.SerializeToString(), case.body


def test_the_same_bytes_in_every_process(tmp_path):
    for index, case in enumerate(case for case in CASES if case.left):
        onnx.save(case.model(), tmp_path / f"{index}.onnx")
    script = """import hashlib, pathlib, sys, onnx_ir, qwright
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    model = onnx_ir.to_proto(qwright.optimize(path, verify=False).model)
    print(hashlib.sha256(model.SerializeToString()).hexdigest())"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path], env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
        for seed in "12"
    )
    assert first == second
    assert len(first) == len(list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("t = Transpose(w) y = Add(x, t)", "Add"),
        ("t = Neg(w) y = Add(x, t)", "Add"),
        ("a, b = Split<num_outputs=2>(w) m = MatMul(a, x) y = Add(m, b)", "Gemm"),
        ("c = Gemm(x, w) y = Mul(c, 3.0)", "Gemm"),
        ("t = Transpose(x) a = Add(t, w) y = Transpose(a)", "Add"),
    ],
)
def test_a_changed_weight_does_not_stay_in_memory(body, left, tmp_path):
    weight, path = normal(768, 768), tmp_path / "in.onnx"
    case = Case("float[768,768] x", body, left, weights={"w": weight})
    onnx.save(case.model(), path, save_as_external_data=True)
    qwright.optimize(path, verify=False)  # imports what it needs
    tracemalloc.start()
    try:
        result = qwright.optimize(path, verify=False)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < weight.nbytes / 4
    # The runtime's arrays escape tracemalloc.
    assert all(
        type(v.const_value).__name__ != "Tensor" for v in result.model.graph.initializers.values()
    )
    assert operators(result) == [left]
    result.save(tmp_path / "out.onnx")
    feed = support.random_feed(path)
    assert_same_outputs(path, tmp_path / "out.onnx", [feed], min_sqnr=110)


def test_a_chain_of_scalings_takes_linear_time(monkeypatch):
    asked, scalar = [], terms.scalar
    monkeypatch.setattr(terms, "scalar", lambda value: asked.append(value) or scalar(value))
    body = " ".join(f"v{i + 1} = Mul(v{i}, k)" for i in range(300))
    model = support.parse(f"g (float[2] v0) => (float[2] v300) <float k = {{1.01}}> {{ {body} }}")
    assert not fired(apply_rules(model, "fuse-gelu"))
    assert 300 < len(asked) < 50 * 300
