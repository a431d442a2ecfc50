import gzip
import io
import pickle
import random
import zipfile

import onnx
import pytest

import qwright
from qwright.graph.validate import MAX_NESTING
from tests.graph.models import linear, listing, relocate, store
from tests.support import parse

WHOLE = linear().SerializeToString()
LARGE = linear(columns=40_000).SerializeToString()
HEAD = b'<ir_version: 10, opset_import: ["" : 21]>\n'


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, WHOLE)
    return content.getvalue()


def refused(model, folder, message):
    before = listing(folder)
    with pytest.raises(qwright.InputError, match=message) as caught:
        qwright.optimize(model, folder / "new" / "o.onnx")
    assert "\n" not in str(caught.value)
    assert listing(folder) == before


FILES = {
    "empty.onnx": (b"", "is empty"),
    "half.onnx": (WHOLE[:4000], "cut off"),
    "large_half.onnx": (LARGE[:5_000_000], "cut off"),
    "large_zeros.onnx": (bytes(5_000_000), "cut off"),
    "lfs.onnx": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "lfs.onnxtxt": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "page.onnx": (b"\n\n<!DOCTYPE html><html>", "web page"),
    "zip.onnx": (zipped("model.onnx"), "zip archive"),
    "gzip.onnx": (gzip.compress(WHOLE), "gzip"),
    "torch.onnx": (zipped("archive/data.pkl"), "PyTorch"),
    "pickle.onnx": (pickle.dumps({"a": 1}, 2), "PyTorch"),
    "text.onnx": (HEAD + b"g () => () {}", "Rename it"),
    "banner.onnx": (b"# " * 100 + b"\nhello", "not an ONNX model"),
    "binary.onnxtxt": (WHOLE, "not UTF-8"),
    "typo.onnxtxt": (HEAD + b"g (float x) => (float y) { y = Add(x x) }", "not valid ONNX text"),
    "number.onnxtxt": (HEAD + b"g (float[" + b"9" * 30 + b"] x) => () {}", "not valid ONNX text"),
    "deep.onnxtxt": (HEAD + b"g (" + b"seq(" * 100_000, "deep"),
    "name.onnx": (WHOLE.replace(b"\x01z", b"\x01\xff"), "not valid|cut off"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_no_model(tmp_path, name):
    content, message = FILES[name]
    (tmp_path / name).write_bytes(content)
    refused(tmp_path / name, tmp_path, message)


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.onnx", "does not exist"), ("", "is a folder"), ("x" * 300, "too long")],
    ids=["absent", "folder", "long"],
)
def test_a_path_that_is_no_file(tmp_path, name, message):
    refused(tmp_path / name, tmp_path, message)


def test_bytes_are_no_model(tmp_path):
    refused(WHOLE, tmp_path, "not bytes")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "other"}, "other, which is missing"),
        ({"location": "x" * 300}, "missing"),
        ({"location": "d\0"}, "outside"),
        ({"location": "pointer"}, "git lfs pull"),
        ({"offset": "5000"}, "cut short"),
        ({"offset": "-1"}, "external data"),
        ({"length": "8"}, "shape needs 4,096"),
    ],
)
def test_a_bad_sidecar(tmp_path, entries, message):
    (tmp_path / "pointer").write_bytes(FILES["lfs.onnx"][0])
    relocate(store(linear(), tmp_path / "m.onnx", "d"), **entries)
    refused(tmp_path / "m.onnx", tmp_path, message)


BRANCH = "y = If(c) <then_branch = t () => (float r) { r = Neg(%s) }, else_branch = e () => (float s) { s = Neg(x) }>"  # noqa: E501


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t = Add(x, y) y = Neg(t)", "cycle through '[ty]', '[ty]'"),
        ("y = Add(x, y)", "cycle through 'y'"),
        (BRANCH % "y", "cycle"),
        ("y = Add(x, ghost)", "undefined tensor 'ghost'"),
        (BRANCH % "ghost", "undefined tensor 'ghost'"),
        ("t = Neg(x)", "undefined tensor 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Constant<value = float[3] {1, 2}>()", "do not fill"),
        ('y = Constant<value = string[3] {"a"}>()', "do not fill"),
    ],
)
def test_a_graph_without_meaning(tmp_path, body, message):
    refused(parse(f"g (float x, bool c) => (float y) {{ {body} }}"), tmp_path, message)


def nested(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        body = f"""y{level + 1} = If(c) <then_branch = t () => (float y{level}) {{ {body} }},
            else_branch = e () => (float s{level}) {{ s{level} = Abs(x) }}>"""
    return f"g (float x, bool c) => (float y{depth}) {{ {body} }}"


def test_the_limit_on_nesting(tmp_path):
    (tmp_path / "m.onnxtxt").write_bytes(HEAD + nested(MAX_NESTING).encode())
    assert qwright.optimize(tmp_path / "m.onnxtxt").report.verification.status == "verified"
    refused(parse(nested(MAX_NESTING + 1)), tmp_path, f"more than {MAX_NESTING} deep")
    model = linear()
    graph = model.graph
    for _ in range(200):
        graph = graph.node.add().attribute.add(name="g", type=onnx.AttributeProto.GRAPH).g
    refused(model, tmp_path, "deep")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    refused(tmp_path / "m.onnx", tmp_path, "deep")


@pytest.mark.parametrize(("last", "message"), [("Neg", "deep"), ("local.F0", "calls itself")])
def test_functions_that_call_too_deep(tmp_path, last, message):
    callees = [f"local.F{index + 1}" for index in range(MAX_NESTING)] + [last]
    text = "g (float x) => (float y) { y = local.F0(x) }" + "".join(
        f'<domain: "local", opset_import: ["" : 21]> F{index} (x) => (y) {{ y = {callee}(x) }}'
        for index, callee in enumerate(callees)
    )
    refused(parse(text), tmp_path, message)


def test_a_damaged_file_loads_or_is_refused(tmp_path):
    text = nested(1).replace("Neg(x)", "Constant<value = float[1] {2}>()")
    whole, rng, outcomes = parse(text, weights={"w": [1]}).SerializeToString(), random.Random(0), []
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([rng.randrange(32), rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            qwright.optimize(tmp_path / "m.onnx", verify=False)
        except qwright.InputError:
            outcomes.append("refused")
    assert 0 < len(outcomes) < 1500
