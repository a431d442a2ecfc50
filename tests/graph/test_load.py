import tracemalloc

import huggingface_hub
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import qwright
from qwright.graph.hub import HubFile
from qwright.graph.load import open_model
from qwright.graph.weights import StoredTensor
from tests.graph.models import FEED, answer, linear, listing, relocate, store, weight
from tests.support import parse, run

WIDE = 40_000  # columns, which make a weight of 5 MB
TEXT = '<ir_version: 10, opset_import: ["" : 21]>\ng (float[2] x) => (float[2] y) {y = Add(x, x)}'


def holding(place):
    """A model with one big weight in `place`."""
    tensor = numpy_helper.from_array(weight(columns=WIDE), "w")
    body = "w = Constant<value = float {0}>()" * ("constant" in place) + " y = MatMul(x, w)"
    head = "g (float[n, 32] x) => (float[n, ?] y)"
    if "branch" in place:
        model = parse(f"""{head} {{
            zero = Constant<value = float {{0}}>()
            top = ReduceMax<keepdims = 0>(x)
            c = Greater(top, zero)
            y = If(c) <then_branch = t () => (float[n, ?] r) {{ {body.replace("y =", "r =")} }},
                       else_branch = e () => (float[n, ?] s) {{ s = Add(x, x) }}> }}""")
        home = model.graph.node[-1].attribute[0].g
    elif "function" in place:
        model = parse(f"""{head} {{ y = local.F(x) }}
            <domain: "local", opset_import: ["" : 21]> F (x) => (y) {{ {body} }}""")
        home = model.functions[0]
    else:
        model = parse(f"{head} {{ {body} }}")
        home = model.graph
    (home.node[0].attribute[0].t if "constant" in place else home.initializer.add()).CopyFrom(
        tensor
    )
    return model


@pytest.mark.parametrize("sidecar", [None, "weights.bin"])
@pytest.mark.parametrize(
    "place", ["initializer", "constant", "branch", "branch constant", "function constant"]
)
def test_weights_stay_on_disk_until_read(tmp_path, place, sidecar):
    path = store(holding(place), tmp_path / "m.onnx", sidecar, convert_attribute=True)
    tracemalloc.start()
    source = open_model(path)
    source.load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    assert source.skeleton.proto.ByteSize() < 2000
    qwright.optimize(path, tmp_path / "new" / "o.onnx", verify=False)
    assert answer(tmp_path / "new" / "o.onnx") == answer(holding(place))


@pytest.mark.parametrize("dtype", ["FLOAT16", "BFLOAT16", "INT4", "UINT2", "BOOL", "INT64"])
def test_stored_weights_read_back_in_every_width(tmp_path, dtype):
    array = (np.arange(4099) % 2).astype(ir.DataType[dtype].numpy())
    model = parse("g (float x) => (float y) { y = custom.Op(x, w) }", weights={"w": array})
    tensor = open_model(store(model, tmp_path / "m.onnx", "d")).load().graph.initializers["w"]
    assert isinstance(tensor.const_value, StoredTensor)
    np.testing.assert_array_equal(tensor.const_value.numpy(), array, strict=True)


def test_weights_that_changed_after_loading_are_not_read(tmp_path):
    result = qwright.optimize(store(linear(), tmp_path / "m.onnx", "d"), verify=False)
    (tmp_path / "d").write_bytes(bytes(9000))
    with pytest.raises(qwright.InputError, match="has changed"):
        result.save(tmp_path / "o.onnx")
    assert set(listing(tmp_path)) == {"m.onnx", "d"}


@pytest.mark.parametrize("name", ["m.onnxtxt", "M.ONNXTXT"])
@pytest.mark.parametrize(
    "text",
    [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), "# é {{\n" + TEXT],
    ids=["plain", "bom", "comment"],
)
def test_text_format(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    result = qwright.optimize(tmp_path / name, tmp_path / "o.onnx")
    assert result.report.verification.status == "verified"
    assert run(tmp_path / "o.onnx", {"x": np.float32([1, 2])})["y"].tolist() == [2, 4]


def test_nodes_out_of_order_are_sorted():
    model = parse("g (float[2] x) => (float[2] y) { y = Add(t, x) t = Mul(x, x) }")
    assert run(qwright.optimize(model), {"x": np.float32([1, 2])})["y"].tolist() == [2, 6]


@pytest.fixture
def cached(tmp_path):
    """A model as the Hugging Face cache holds it."""
    store(linear(), tmp_path / "blobs" / "m.onnx", "m.onnx_data")
    folder = tmp_path / "snapshots" / "abc" / "onnx"
    folder.mkdir(parents=True)
    for name, blob in (("m.onnx", "11"), ("m.onnx_data", "22")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    return folder / "m.onnx"


@pytest.mark.parametrize("in_place", [False, True])
def test_hugging_face_cache(tmp_path, cached, in_place):
    output, blobs = cached if in_place else tmp_path / "o.onnx", listing(tmp_path / "blobs")
    assert qwright.optimize(cached, output).report.verification.status == "verified"
    assert answer(onnx.load(output)) == answer(linear())
    assert listing(tmp_path / "blobs") == blobs


def test_hub_names_fetch_the_model_and_its_sidecar(cached, monkeypatch):
    asked = []

    def download(repository, file, revision, repo_type):
        asked.append((repository, file, revision))
        if not (path := cached.parent.parent / file).exists():
            raise OSError("404\nnot found")
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert answer(qwright.optimize("hf://me/net@v2/onnx/m.onnx")) == answer(linear())
    assert asked == [("me/net", "onnx/m.onnx", "v2"), ("me/net", "onnx/m.onnx_data", "v2")]
    with pytest.raises(qwright.InputError, match=r"Cannot fetch other\.onnx .* 404 not found"):
        qwright.optimize("hf://me/net/other.onnx")
    with pytest.raises(qwright.InputError, match="names no file"):
        qwright.infer_shapes("hf://me/net")


def xet_cache(folder, shared):
    """As huggingface_hub lays it out. Only the files in `shared` have Xet storage."""
    store(linear(), folder / "new" / "m.onnx", "m.onnx_data")
    cache = folder / "hub"
    repository = cache / "models--me--net"
    snapshot = repository / "snapshots" / "abc" / "onnx"
    for made in (snapshot, repository / "blobs", cache / "blobs"):
        made.mkdir(parents=True)
    (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    for name, digit in (("m.onnx", "1"), ("m.onnx_data", "2")):
        blob = repository / "blobs" / (digit * 40)
        (snapshot / name).symlink_to(f"../../../blobs/{blob.name}")
        if name in shared:
            blob.symlink_to(f"../../blobs/{digit * 2}/{digit * 64}")
            blob.resolve().parent.mkdir()
        (folder / "new" / name).rename(blob.resolve())
    return snapshot / "m.onnx"


@pytest.mark.parametrize("shared", [["m.onnx", "m.onnx_data"], ["m.onnx_data"], ["m.onnx"]])
def test_a_cache_with_xet_storage(tmp_path, shared):
    done = qwright.optimize(xet_cache(tmp_path, shared), tmp_path / "o.onnx")
    assert done.report.verification.status == "verified"
    assert answer(tmp_path / "o.onnx") == answer(linear())


@pytest.mark.parametrize("place", ["secret", "hub/token", "other/blobs/22/secret"])
def test_a_link_that_leaves_the_caches_blobs_is_refused(tmp_path, place):
    model = xet_cache(tmp_path, ["m.onnx", "m.onnx_data"])
    blob, elsewhere = model.with_name("m.onnx_data").resolve(), tmp_path / place
    elsewhere.parent.mkdir(parents=True, exist_ok=True)
    blob.symlink_to(blob.rename(elsewhere))
    with pytest.raises(qwright.InputError, match="outside the model's folder"):
        qwright.optimize(model)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("me/net@refs/pr/1/onnx/m.onnx", ("me/net", "refs/pr/1", "onnx/m.onnx")),
        ("me/net@a%2Fb/m.onnx", ("me/net", "a/b", "m.onnx")),
        ("models/me/net/m.onnx", ("me/net", None, "m.onnx")),
        ("datasets/me/net/m.onnx", ("me/net", None, "m.onnx", "dataset")),
    ],
)
def test_hub_names_mean_what_they_mean_to_the_hub(name, parts):
    assert HubFile.named(f"hf://{name}") == HubFile(*parts)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("gpt2@v1", ("gpt2", "v1", "tokenizer.json")),
        ("me/net@refs/pr/1", ("me/net", "refs/pr/1", "tokenizer.json")),
        ("hf://me/net/", ("me/net", None, "tokenizer.json")),
        ("hf://me/net/sub/words.json", ("me/net", None, "sub/words.json")),
        ("folder/words.json", None),
    ],
)
def test_a_tokenizer_is_named_in_the_same_ways(name, parts):
    assert HubFile.meant_by(name, "tokenizer.json") == (parts and HubFile(*parts))


@pytest.mark.parametrize("location", ["../d", "sub/../../d", "..\\d", "{}/d", "link", "up/d"])
def test_a_sidecar_outside_the_folder_is_refused(tmp_path, location):
    path = store(linear(), tmp_path / "in" / "m.onnx", "d")
    (tmp_path / "in" / "d").rename(tmp_path / "d")
    (tmp_path / "in" / "link").symlink_to("../d")
    (tmp_path / "in" / "up").symlink_to("..")
    relocate(path, location=location.format(tmp_path))
    with pytest.raises(qwright.InputError, match="outside the model's folder"):
        qwright.optimize(path)


def test_a_sidecar_in_a_subfolder_loads(tmp_path):
    (tmp_path / "sub").mkdir()
    path = store(linear(), tmp_path / "m.onnx", "sub/d")
    assert answer(qwright.optimize(path)) == answer(linear())


def sparse_model(place):
    values = numpy_helper.from_array(np.arange(1, 513, dtype=np.float32), "w")
    indices = numpy_helper.from_array(np.arange(0, 1024, 2))
    sparse = helper.make_sparse_tensor(values, indices, [32, 32])
    model = parse("""g (float[n, 32] x) => (float[n, 32] y) { y = local.F(x, w) }
        <domain: "local", opset_import: ["" : 21]> F (x, w) => (y) { y = MatMul(x, w) }""")
    if place == "initializer":
        model.graph.sparse_initializer.append(sparse)
        return model, model.graph.sparse_initializer[0].values
    home = model.graph
    if place == "function":
        home = model.functions[0]
        del home.input[1], model.graph.node[0].input[1]
    home.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    return model, home.node[0].attribute[0].sparse_tensor.values


@pytest.mark.parametrize("place", ["initializer", "constant", "function"])
def test_sparse_tensors_pass_through(tmp_path, place):
    model, values = sparse_model(place)
    qwright.optimize(model, tmp_path / "o.onnx")
    assert values.SerializeToString() in (tmp_path / "o.onnx").read_bytes()
    assert b"qwright.opaque" not in (tmp_path / "o.onnx").read_bytes()


@pytest.mark.parametrize("place", ["initializer", "constant", "default"])
def test_external_data_in_unusual_places_is_checked_and_carried(tmp_path, place):
    model, tensor = sparse_model(place)
    if place == "default":
        model.functions[0].attribute_proto.append(
            helper.make_attribute("unused", numpy_helper.from_array(weight()))
        )
        tensor = model.functions[0].attribute_proto[0].t
    raw = tensor.raw_data
    (tmp_path / "d").write_bytes(raw)
    onnx.external_data_helper.set_external_data(tensor, "d")
    tensor.ClearField("raw_data")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    qwright.optimize(tmp_path / "m.onnx", tmp_path / "new" / "o.onnx", verify=False)
    assert raw in b"".join(listing(tmp_path / "new").values())
    tensor.external_data[0].value = "../d"
    (tmp_path / "new" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(qwright.InputError, match="outside"):
        qwright.optimize(tmp_path / "new" / "m.onnx")


def test_map_types_pass_through(tmp_path):
    model = parse("""g (float[n, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(x) }""")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    result = qwright.optimize(model, tmp_path / "o.onnx")
    assert onnx.load(tmp_path / "o.onnx").graph.output == model.graph.output
    assert result.report.verification.status == "verified"
    qwright.optimize(result.model).save(tmp_path / "again.onnx")
    assert run(tmp_path / "again.onnx", {"x": np.float32([[1, 2]])})["y"] == [{4: 1, 7: 2}]


@pytest.mark.parametrize("verb", [qwright.optimize, qwright.quantize])
@pytest.mark.parametrize("kind", ["proto", "ir", "ir with a sidecar"])
def test_the_argument_is_never_changed(tmp_path, verb, kind):
    model = parse(
        "g (float[n, 32] x) => (float[n, 512] y) { y = MatMul(t, w) t = Identity(x) }",
        weights={"w": weight(columns=512), "unused": np.float32([1])},
    )
    if kind != "proto":
        model = ir.load(store(model, tmp_path / "m.onnx", "d" if "sidecar" in kind else None))

    def state():
        return (model if kind == "proto" else ir.to_proto(model)).SerializeToString()

    before = state()
    result = verb(model)
    for value in tuple(result.model.graph.initializers.values()):
        value.name += "_renamed"
    result.save(tmp_path / "o.onnx")
    assert state() == before
    assert run(tmp_path / "o.onnx", FEED)["y"].shape == (2, 512)


def test_a_proto_cannot_find_its_sidecar(tmp_path):
    model = onnx.load(store(linear(), tmp_path / "m.onnx", "d"), load_external_data=False)
    with pytest.raises(qwright.InputError, match="Pass the model's path"):
        qwright.optimize(model)
