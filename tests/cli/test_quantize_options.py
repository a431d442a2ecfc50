import pytest
import typer
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.pipeline.planning import Planner
from tests.graph.models import linear, store


class Planned(Exception):
    """Carries the settings that reached the planner."""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def stop(_self, _job, _fitted, request, **_):
        raise Planned(request.settings)

    store(linear(columns=512), tmp_path / "m.onnx", "weights")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Planner, "__init__", stop)
    return tmp_path


def invoke(line):
    return CliRunner().invoke(app, line, prog_name="qwright", catch_exceptions=False)


def test_rules_reach_the_settings_from_python_and_from_a_recipe(folder):
    (folder / "r.toml").write_text(
        'version = 1\nmodel = "m.onnx"\noutput = "o.onnx"\n[[steps]]\ncommand = "quantize"\n'
        'allow = "fold-pad"\nskip = ["fuse-gelu"]'
    )
    for call in (
        lambda: qwright.quantize("m.onnx", allow="fold-pad", skip=iter(["fuse-gelu"])),
        lambda: qwright.run("r.toml"),
    ):
        with pytest.raises(Planned) as stopped:
            call()
        (settings,) = stopped.value.args
        assert (settings.allow, settings.skip) == (["fold-pad"], ["fuse-gelu"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--allow fold-pads", "Did you mean 'fold-pad'?"),
        ("--skip nothing", "no rule named 'nothing'"),
        ("--allow fold-pad --skip fold-pad", "both allowed and skipped"),
        ("--allow integer-io", "`qwright optimize --allow integer-io` afterwards"),
        ("--allow lower-qdq", "`qwright optimize --allow lower-qdq` afterwards"),
        ("--allow raise-qoperators", "`qwright optimize --allow raise-qoperators` afterwards"),
    ],
)
def test_bad_rules_are_refused(options, message):
    done = invoke(f"quantize m.onnx -o o.onnx {options}")
    assert done.exit_code == 2
    assert message in done.stderr


def test_the_help_lists_every_option_once_and_the_main_ones_first():
    panels = invoke("quantize --help").stdout.split("\n\n")
    main = next(panel for panel in panels if "  --" in panel)
    assert main.startswith("Main options:") and "--data" in main and "--soc" not in main
    rows = [line.split()[:2] for panel in panels for line in panel.splitlines() if line[2] == "-"]
    for option in typer.main.get_command(app).commands["quantize"].params[1:]:
        assert sum(option.opts[0] in row for row in rows) == 1
