import inspect
import re
from pathlib import Path

import pytest
import typer

import qwright
from qwright.cli.commands import app
from qwright.cli.rule_list import manual_page

DOCS = Path(__file__).parents[2] / "docs"


def test_the_page_of_rules_is_current():
    assert (DOCS / "rules.md").read_text() == manual_page(), "see the page's first line"


def test_the_reference_lists_all_that_is_public():
    commands = typer.main.get_command(app).commands
    flags = [flag for c in commands.values() for p in c.params for flag in p.opts if flag[0] == "-"]
    functions = [getattr(qwright, name) for name in qwright.__all__]
    functions += [getattr(qwright.kernels, name) for name in qwright.kernels.__all__]
    arguments = [
        a for f in filter(inspect.isfunction, functions) for a in inspect.signature(f).parameters
    ]
    listed = set(re.findall(r"[\w-]+", (DOCS / "api.md").read_text()))
    assert {*commands, *flags, *arguments, *qwright.__all__, *qwright.kernels.__all__} <= listed


@pytest.mark.parametrize("page", ["kernels.md", "api.md", "search.md"])
def test_python_examples_run(page, tmp_path, monkeypatch):
    import numpy as np
    import onnx

    from tests.support import parse

    graph = "g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }"
    onnx.save(parse(graph, weights={"w": np.eye(64, dtype="f")}), tmp_path / "model.onnx")
    np.savez(tmp_path / "samples.npz", x=np.random.default_rng(0).standard_normal((8, 64)))
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
