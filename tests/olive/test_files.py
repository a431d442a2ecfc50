"""Recipes and workflows in each language, as editors save them and people type them."""

import json
import os
import time
from pathlib import Path

import pytest

import qwright
from qwright.pipeline.recipes.recipe import load_recipe
from tests.olive.workflows import of, saved, workflow
from tests.support import operators

TEXTS = {
    "toml": """version = 1
model = MODEL
output = OUTPUT
[[steps]]
command = "quantize"
keep = "größe"
""",
    "json": """{
"input_model": {"type": "ONNXModel", "model_path": MODEL},
"output_dir": OUTPUT,
"passes": {"q": {"type": "OnnxDynamicQuantization", "nodes_to_exclude": ["größe"]}}
}
""",
    "yaml": """input_model: {type: ONNXModel, model_path: MODEL}
output_dir: OUTPUT
passes:
  q:
    type: OnnxDynamicQuantization
    nodes_to_exclude: [größe]
""",
}
each_language = pytest.mark.parametrize("language", TEXTS)


@pytest.fixture(autouse=True)
def models(folder):
    Path("models").mkdir()
    Path("m.onnx").rename("models/m.onnx")


def text_in(language, model='"models/m.onnx"', output='"out/o.onnx"'):
    return TEXTS[language].replace("MODEL", model).replace("OUTPUT", output)


def read(suffix, content):
    (path := Path(f"r.{suffix}")).write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    recipe = load_recipe(path, None, None, {})
    return Path(recipe.document.model).resolve(), recipe.output.resolve(), recipe.document.steps


def refused(suffix, content):
    with pytest.raises(qwright.InputError) as raised:
        read(suffix, content)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("suffix", ["yaml", "yml", "YAML"])
def test_yaml_means_what_json_does(suffix, folder):
    assert read(suffix, text_in("yaml")) == read("json", text_in("json"))
    qwright.run(f"r.{suffix}")
    assert "MatMulInteger" in operators(folder / "out/o.onnx")


def test_yaml_with_aliases_dates_and_keys_that_look_like_other_types(folder):
    text = """input_model: {type: ONNXModel, model_path: models/m.onnx}
output_dir: 2025-01-31
passes:
  1: &half {type: OnnxFloatToFloat16, keep_io_types: yes, min_positive_val: 1e-7}
  on: {<<: *half, op_block_list: [Add]}
  2025-01-31: *half
"""
    half = of("OnnxFloatToFloat16", keep_io_types=True)
    same = workflow(half, half | {"op_block_list": ["Add"]}, half, model="models/m.onnx")
    assert read("yaml", text) == read("json", json.dumps(same | {"output_dir": "2025-01-31"}))


def nested(line):
    lines = (f"a{n + 1}: &a{n + 1} " + line.replace("*", f"*a{n}") for n in range(60))
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (nested("[*, *]"), "aliases expand"),
        (nested("{<<: [*, *]}"), "aliases expand"),
        ("a: &a " + "x" * 10_000 + "\nb: [" + "*a," * 1000 + "]", "aliases expand"),
        ("passes: &a {p: *a}", "without end"),
        ("a: 1\n" * 300_000, "may have 1 MB"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("a: !!python/name:os.getcwd ''", "no use for the tag !!python/name"),
        ("a: !!binary AAAA", "no use for the tag !!binary"),
        ("a: !!bool maybe", "does not fit its tag"),
        ("? [a]\n: 1", "unhashable key"),
        ("a: 1\n---\nb: 2", "expected a single document"),
        ("a: *b", "undefined alias 'b' (at line 1"),
        ("passes:\n\tq: 1", "Replace its tabs"),
        ("", "holds no YAML mapping"),
    ],
    ids=range(14),
)
def test_bad_yaml_is_refused_quickly(text, said):
    start = time.process_time()
    assert said in refused("yaml", text)
    assert time.process_time() - start < 5


@each_language
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_as_windows_editors_save_it(language, encoding):
    content = text_in(language).replace("\n", " \r\n").encode(encoding)
    if encoding == "cp1252" or (language, encoding) == ("toml", "utf-16"):
        assert "Save it as UTF-8" in refused(language, content)
    else:
        assert read(language, content) == read(language, text_in(language))
        assert "größe" in str(read(language, content)[2])


@pytest.mark.parametrize("language", ["toml", "yaml"])
def test_utf_16_without_a_mark(language):
    assert "as UTF-8" in refused(language, text_in(language).replace("öß", "o").encode("utf-16-le"))


@each_language
def test_backslashes_part_folders(language):
    typed = text_in(language, r'".\\models\\m.onnx"', r'"out\\o.onnx"')
    assert read(language, typed) == read(language, text_in(language))


def test_backslashes_in_the_other_paths(folder):
    Path("d.npz").rename("models/d.npz")
    Path("r.toml").write_text(r"data = 'models\d.npz'" + "\n" + text_in("toml"), "utf-8")
    assert Path(load_recipe("r.toml", None, None, {}).data) == Path("models/d.npz")
    given = of("ONNXModel", model_path=".", onnx_file_name=r"models\m.onnx")
    name = saved(workflow(of("OnnxPeepholeOptimizer"), input_model=given))
    assert Path(load_recipe(name, None, None, {}).document.model) == folder / "models/m.onnx"


@each_language
def test_a_file_with_a_backslash_in_its_name_is_still_found(language, folder):
    Path("half.onnx").replace(r"models\m.onnx")
    assert read(language, text_in(language, r'"models\\m.onnx"'))[0] == folder / r"models\m.onnx"


@each_language
@pytest.mark.parametrize(
    ("paths", "said"),
    [
        ({"model": r'"models\m.onnx"'}, "write paths with /"),
        ({"model": r'"models\net.onnx"'}, "write paths with /"),
        ({"output": r'"out\tiny.onnx"'}, "write paths with /"),
        *[({"output": r'"C:\\out\\o.onnx"'}, "Windows drive")] * (os.name != "nt"),
    ],
)
def test_a_path_that_cannot_be_meant_so(language, paths, said):
    assert said in refused(language, text_in(language, **paths))


def test_an_output_that_the_caller_replaces_is_not_judged():
    Path("r.toml").write_text(text_in("toml", output=r"'C:\o.onnx'"), "utf-8")
    assert load_recipe("r.toml", "o.onnx", None, {}).output == Path("o.onnx")


@pytest.mark.parametrize(
    ("suffix", "text", "said"),
    [
        ("toml", "version = 1\nmodel = \u201cm.onnx\u201d", "curly quotes"),
        ("json", '{\n"a": \u201cb\u201d}', "curly quotes"),
        ("toml", "version =\xa01", "non-breaking"),
        ("toml", "verify = False", "lower case"),
        ("json", "{\n  // the model\n}", "JSON has no comments"),
        ("json", '{"a": 1,\n}', "no comma before"),
        ("json", "", "is empty"),
        ("json", "```json\n{}\n```", "Markdown fence"),
        ("toml", "a = 1\rb = 2\r", "LF or CRLF"),
        ("yaml", "a: 1\nb:\xa02\nc: 3", "non-breaking"),
        ("json.txt", TEXTS["json"], "has to end in .json"),
        ("yaml.txt", TEXTS["yaml"], "has to end in .json"),
    ],
    ids=range(12),
)
def test_a_slip_in_typing_is_named(suffix, text, said):
    assert said in refused(suffix, text)
