import inspect
import re
import typing
from pathlib import Path

import pytest
import typer

import qwright
from qwright.cli.commands import app
from qwright.pipeline.recipes import steps
from tests.graph.models import answer, linear, listing, store
from tests.recipes.writing import HEAD, OUT, write


def refused(recipe, **arguments):
    with pytest.raises(qwright.InputError) as caught:
        qwright.run(recipe, **arguments)
    assert "\n" not in str(caught.value)
    assert not OUT.parent.exists()
    return str(caught.value)


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr("qwright.pipeline.recipes.chain.Chain.take", None)


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("quantise", "step 2: There is no command named 'quantise'. Did you mean 'quantize'?"),
        ("quantize; min_sqrn = 3", "no key named 'min_sqrn'. Did you mean 'min-sqnr'?"),
        ("quantize; min-sqnr = 3; min_sqnr = 4", "'min-sqnr' is given in two spellings"),
        ("quantize; min-sqnr = '3'", "'min-sqnr' must be a number, not '3'"),
        ("quantize; min-sqnr = nan", "key 'min-sqnr'"),
        ("quantize; block-size = true", "'block-size' must be a whole number"),
        ("quantize; block-size = 32", "'block-size': --block-size is for blocked weights"),
        ("quantize; keep = ['a', 3]", "each value of 'keep' must be a string, not 3"),
        ("quantize; keep = '('", "key 'keep': --keep '(' is not a regular expression"),
        ("quantize; to = 'int3'", "step 2 (quantize), key 'to': There is no format named"),
        ("quantize; ranges = 'static'", "key 'ranges': Static ranges are measured on samples"),
        ("quantize; data = 'd.npz'", "'data' is for the whole recipe"),
        ("optimize; skip = 'fold-constant'", "key 'skip': There is no rule named 'fold-constant'"),
        ("optimize; target = 'cup'", "Did you mean 'cpu'?"),
        ("optimize; opset = 99", "key 'opset': There is no opset 99"),
        ("optimize; optional = 'yes'", "'optional' must be true or false"),
        ("cast-io; from = 'flaot16'", "key 'from'"),
        ("cast-io; from = true", ": 'from' must be a string"),
        ("cast-io; match = '['", "key 'match'"),
        ("shapes; dim = 'n=1'", "'dim' must be a table"),
        ("shapes; dim = { n = 1.5 }", "each value of 'dim' must be a whole number"),
        ("shapes; dim = { nn = 1 }", "key 'dim': There is no symbolic dim named 'nn'"),
        ("shapes; dim = { n = -1 }; optional = true", "is no size"),
        ("shapes; target = 'cpu'", "no key named 'target'"),
    ],
)
def test_a_bad_last_step_is_found_before_the_first(step, message, cache):
    assert message in refused(write("quantize", step), cache=cache)


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("model = 'm.onnx'", "'version' is missing"),
        ("version = 2; novelty = 1", "reads only version 1"),
        ("version = true; model = 'm.onnx'", "'version' must be a whole number"),
        ("version = 1; modle = 'm.onnx'", "Did you mean 'model'?"),
        ("version = 1", "'model' is missing"),
        ("version = 1; model = ''", "'model' must be a name"),
        ("version = 1; model = 'm.onnx'", "'output' is missing. Add it, or give -o"),
        ("version = 1; model = 'absent.onnx'", "'model' names absent.onnx, which does not exist"),
        ("version = 1; model = 'm.onnx'; output = 'out/'", "is a folder"),
        ("version = 1; model = 'm.onnx'; output = 'weights'", "holds the input model's weights"),
        ("version = 1; model = 'd.npz'; output = 'o.onnx'", "not a binary ONNX model"),
        (f"{HEAD}; data = 'absent.npz'", "'data' names absent.npz"),
        (f"{HEAD}; tokenizer = 'tokenizer.json'", "'tokenizer' names tokenizer.json"),
        (f"{HEAD}; target = 'cup'", "key 'target'"),
        (f"{HEAD}; mean = ['a']", "each value of 'mean' must be a number"),
        (f"{HEAD}; min-sqnr = inf", "'min-sqnr' must be a finite number"),
        (f"{HEAD}; min-sqnr = 20; verify = false", "needs verification on"),
        (f"{HEAD}; external-data = true", "'external-data' must be a table"),
        (f"{HEAD}; [external_data]; enable = true", "Did you mean 'external-data.enabled'?"),
        (f"{HEAD}; [external-data]; name = '../w'", "'external-data.name' must be a file's name"),
        (f"{HEAD}; [external-data]; name = 'o.onnx'", "would overwrite the model"),
        (f"{HEAD}; [external-data]; size-threshold = -1", "must be 0 or more"),
        (f"{HEAD}; model = 'twice'", "is not valid TOML"),
    ],
)
def test_a_bad_top_is_found_before_any_work(head, message):
    assert message in refused(write("optimize", head=head))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.toml", HEAD, "'steps' is missing"),
        ("r.toml", f"{HEAD}; [steps]; command = 'shapes'", "'steps' must be a list"),
        ("r.toml", f"{HEAD}; steps = ['optimize']", "each value of 'steps' must be a table"),
        ("r.toml", f"{HEAD}; [[steps]]; to = 'int8'", "step 1: 'command' is missing"),
        ("r.toml", "a = " + "[" * 5000, "not valid TOML"),
        ("r.toml", HEAD.encode("utf-16"), "not UTF-8"),
        ("r.json", "{", "not valid JSON"),
        ("r.json", "[]", "holds no JSON object"),
        ("m.onnx", None, "is no recipe"),
        ("absent.toml", None, "Cannot read absent.toml"),
        (".", None, "Cannot read"),
    ],
    ids=range(11),
)
def test_a_file_that_is_no_recipe(name, content, message):
    if content is not None:
        text = content if isinstance(content, bytes) else content.replace(";", "\n").encode()
        Path(name).write_bytes(text)
    assert message in refused(name)


def test_a_bad_step_is_found_before_a_download(monkeypatch):
    monkeypatch.setattr("qwright.graph.hub.HubFile.download", None)
    head = HEAD.replace("m.onnx", "hf://me/net/m.onnx")
    assert "no format" in refused(write("quantize; to = 'int3'", head=head))


def test_a_file_from_windows_with_either_spelling():
    path = Path(
        write(
            "quantize; keep = 'z'; reduce_range = true; min-sqnr = 20", "cast_io; from = 1; to = 11"
        )
    )
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    report = qwright.run(path).report
    assert [step.command for step in report.steps] == ["quantize", "cast-io"]
    assert [decline.nodes for decline in report.declined] == [["z"]]


def test_paths_are_relative_to_the_recipe_and_arguments_to_the_caller(folder):
    store(linear(7), folder / "sub" / "m.onnx")
    recipe = write("optimize", top="data = '../d.npz'", name="sub/r.toml")
    assert qwright.run(recipe).report.verification.samples == 16
    assert answer(folder / "sub" / OUT) == answer(linear(7))
    before = listing(folder)
    assert qwright.run(recipe, "here.onnx", data="d.npz").report.after.path == "here.onnx"
    assert listing(folder).keys() - before.keys() == {"here.onnx"}


def test_each_verb_that_makes_a_model_is_a_command_with_the_same_options():
    verbs = {
        name
        for name in qwright.__all__
        if inspect.isfunction(verb := getattr(qwright, name))
        and name != "run"
        and typing.get_type_hints(verb)["return"] is qwright.Result
    }
    assert verbs == set(steps.COMMANDS.values())
    elsewhere = {"output", "data", "tokenizer", "preprocessor", "mean", "std", "no-verify"}
    elsewhere |= {"verify-on", "precompile", "soc", "layers", "eval-data", "no-cache"}
    elsewhere |= {"text-field", "state"}
    presentation = {"json", "report", "quiet", "verbose"}
    for name in steps.COMMANDS:
        params = typer.main.get_command(app).commands[name].params
        flags = {flag[2:] for p in params for flag in p.opts if flag.startswith("--")}
        keys = {field.alias for field in steps._table_of(name).model_fields.values()}
        assert keys - {"command", "optional"} == flags - elsewhere - presentation


def test_the_example_in_the_manual_runs(folder):
    page = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    Path("r.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    model = linear(columns=512)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch_size"
    store(model, folder / "model.onnx")
    Path("d.npz").rename("samples.npz")
    assert qwright.run("r.toml").report.verification.status == "measured"
