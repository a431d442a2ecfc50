import errno
import itertools
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import qwright
from qwright.graph import encode
from tests.graph.models import answer, linear, listing, store


@pytest.mark.parametrize("sidecar", [None, "weights.bin"])
def test_a_saved_model_loads_from_anywhere_and_keeps_its_metadata(tmp_path, sidecar):
    model = linear()
    model.producer_name, model.producer_version, model.domain = "me", "1", "org.example"
    model.model_version = 7
    graph = model.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float32), "small"))
    graph.output.append(onnx.helper.make_tensor_value_info("small", 1, [1]))
    graph.input[0].type.denotation = "TENSOR"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    note = graph.quantization_annotation.add(tensor_name="y")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="small")
    for part in (model, graph, *graph.node, *graph.input, *graph.output[:2], *graph.initializer):
        part.doc_string = "about"
        part.metadata_props.add(key="k", value="é")
    path = store(onnx.ModelProto.FromString(model.SerializeToString()), tmp_path / "m", sidecar)
    qwright.optimize(path, tmp_path / "a" / "b" / "o.onnx")
    moved = (tmp_path / "a" / "b").rename(tmp_path / "moved")
    assert set(listing(moved)) == ({"o.onnx", "o.onnx.data"} if sidecar else {"o.onnx"})
    saved = onnx.load(moved / "o.onnx")
    for tensor in saved.graph.initializer:
        tensor.ClearField("data_location")
    for proto in (model, saved):
        proto.ClearField("opset_import")
        proto.graph.ClearField("value_info")
        for node in proto.graph.node:
            node.ClearField("domain")
    assert saved == model


def test_a_model_past_the_size_limit_gets_a_sidecar(tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "SINGLE_FILE_LIMIT", 8000)
    report = qwright.optimize(linear(), tmp_path / "o.onnx").report
    files = listing(tmp_path)
    assert len(files["o.onnx"]) < 1000 < len(files["o.onnx.data"])
    assert report.after.bytes == sum(map(len, files.values()))
    assert answer(tmp_path / "o.onnx") == answer(linear())


@pytest.fixture(params=itertools.product(["itself", "other"], [None, "o.onnx.data"]), ids=str)
def overwrite(request, tmp_path):
    """Replace `o.onnx` with a model whose weights lie at other offsets."""
    source, sidecar = request.param
    model = linear()
    model.graph.initializer.insert(0, linear(5).graph.initializer[0])
    model.graph.initializer[0].name = "dead"
    path = store(model, tmp_path / "out" / "o.onnx", sidecar)
    if source == "other":
        path = store(linear(1, 64), tmp_path / "m.onnx", sidecar)
    return lambda: qwright.optimize(path, tmp_path / "out" / "o.onnx", verify=False)


def test_a_kill_at_any_rename_leaves_a_whole_model(tmp_path, overwrite, monkeypatch):
    """What a kill would leave is the folder as it is at that moment."""
    moments = []

    def watched(step):
        def watch(*args, **options):
            moments.append(shutil.copytree(tmp_path / "out", tmp_path / f"at{len(moments)}"))
            return step(*args, **options)

        return watch

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        overwrite()
    old, new = answer(linear()), answer(tmp_path / "out" / "o.onnx")
    assert new in (old, answer(linear(1, 64)))
    assert moments
    assert all(answer(onnx.load(folder / "o.onnx")) in (old, new) for folder in moments)
    assert set(listing(tmp_path / "out")) <= {"o.onnx", "o.onnx.data"}


def fill_disk(patch, owner, name, after):
    real, calls = getattr(owner, name), itertools.count()

    def step(*args, **options):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args, **options)

    patch.setattr(owner, name, step)


@pytest.mark.parametrize("step", [(encode.Content, "write"), (os, "fsync")], ids=["write", "flush"])
def test_a_full_disk_changes_nothing(tmp_path, overwrite, monkeypatch, step):
    before = listing(tmp_path)
    for after in range(9):
        with monkeypatch.context() as patch:
            fill_disk(patch, *step, after)
            try:
                overwrite()
                break
            except qwright.InputError as error:
                assert "No space left" in str(error)
                assert ".qwright-" not in str(error)
        assert listing(tmp_path) == before
    assert 0 < after < 8


def test_a_disk_that_fills_during_verification(tmp_path, monkeypatch):
    fill_disk(monkeypatch, pickle, "dump", 0)
    with pytest.raises(qwright.InputError, match="No space left"):
        qwright.optimize(linear(), tmp_path / "o.onnx")
    assert not listing(tmp_path)


@pytest.mark.parametrize(
    "name", ["file/o.onnx", "dangling/o.onnx", "folder", "/", "o.onnxtxt", "x" * 300, "x" * 253]
)
def test_an_output_that_cannot_be_written_is_found_before_the_work(tmp_path, monkeypatch, name):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    monkeypatch.setattr("qwright.pipeline.optimizing.run_stages", None)
    with pytest.raises(qwright.InputError, match=r"Cannot write|is a folder"):
        qwright.optimize(linear(), tmp_path / name, verify=False)


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("output", ["o.onnx", "o.onnx.data"])
def test_the_inputs_sidecar_is_never_overwritten(tmp_path, output, linked):
    path = store(linear(), tmp_path / "m.onnx", "o.onnx.data")
    if linked:
        (tmp_path / "o.onnx.data").rename(tmp_path / "blob")
        (tmp_path / "o.onnx.data").symlink_to("blob")
    with pytest.raises(qwright.InputError, match="holds the input model's weights"):
        qwright.optimize(path, tmp_path / output)


def test_files_keep_their_permissions(tmp_path):
    path = store(linear(), tmp_path / "m.onnx")
    usual = path.stat().st_mode
    path.chmod(0o440)
    for output in (tmp_path / "o.onnx", path):
        qwright.optimize(path, output, verify=False)
    assert (path.stat().st_mode & 0o777, (tmp_path / "o.onnx").stat().st_mode) == (0o440, usual)


@pytest.mark.parametrize("output", [None, "o.onnx", "m.onnx"])
@pytest.mark.parametrize(("sidecar", "columns"), [("m.onnx.data", 32), (None, 40_000)])
def test_a_result_saves_again_and_again(tmp_path, monkeypatch, output, sidecar, columns):
    store(linear(0, columns), tmp_path / "m.onnx", sidecar)
    monkeypatch.chdir(tmp_path)
    result = qwright.optimize("m.onnx", output, verify=False)
    monkeypatch.chdir(tmp_path.parent)
    result.model.metadata_props["edited"] = "yes"
    for name in ("a.onnx", "m.onnx", "o.onnx", "m.onnx", "new/b.onnx"):
        result.save(str(tmp_path / name))
        assert answer(Path(tmp_path, name)) == answer(result) == answer(linear(0, columns))
        assert onnx.load(tmp_path / name).metadata_props[0].key == "edited"


def test_a_result_never_gives_a_model_that_replaced_its_own(tmp_path):
    first = qwright.optimize(linear(), tmp_path / "o.onnx", verify=False)
    qwright.optimize(linear(1, 64), tmp_path / "o.onnx", verify=False)
    with pytest.raises(qwright.InputError, match="has changed"):
        first.save(tmp_path / "first.onnx")
