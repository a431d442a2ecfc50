"""Recipes from a line for each step."""

from pathlib import Path

import qwright

HEAD = "version = 1; model = 'm.onnx'; output = 'out/o.onnx'"
OUT = Path("out/o.onnx")
HALVE_Y = "cast-io; from = 'float32'; to = 'float16'; match = 'y'"
WIDEN = "cast-io; from = 'float32'; to = 'float64'"


def write(*steps, top="", head=HEAD, name="r.toml"):
    """A step is its command and then its keys. A semicolon ends a line."""
    tables = [
        f"[[steps]]; command = '{c}';{keys}" for c, _, keys in (s.partition(";") for s in steps)
    ]
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join([head, top, *tables]).replace(";", "\n"))
    return name


def cached(*steps, top="", **arguments):
    """Runs them, and says which came from the cache."""
    return [step.cached for step in qwright.run(write(*steps, top=top), **arguments).report.steps]
