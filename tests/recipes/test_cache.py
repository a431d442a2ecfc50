import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import qwright
from qwright.graph import cache as caching
from qwright.graph.cache import Cache, Entry, key_of
from qwright.pipeline.recipes.reuse import REUSED_NOTE
from tests.graph.models import answer, linear, listing, store, weight
from tests.recipes.writing import HALVE_Y, HEAD, OUT, WIDEN, cached, write
from tests.support import parse

STEPS, DATA = ("optimize", "quantize", HALVE_Y), "data = 'd.npz'"


def is_reused(recipe, *arguments, **options):
    return REUSED_NOTE in qwright.run(recipe, *arguments, **options).report.notes


def rewrite_in_place(path):
    """Other content, of the same size and with the same times."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 8 * 4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_editing_a_step_reruns_from_there():
    assert cached(*STEPS, top=DATA) == [False, False, False]
    assert cached("optimize", "quantize; effort = 'normal'", WIDEN, top=DATA) == [True, True, False]
    assert cached("optimize", "quantize; keep = 'z'", WIDEN, top=DATA) == [True, False, False]


def test_the_cache_changes_no_byte(cache_home):
    qwright.run(recipe := write(*STEPS, top=DATA), cache=False)
    assert not cache_home.exists()
    expected = listing(OUT.parent)
    for verify in (False, True, True):  # from nothing, from the steps, and from the result
        shutil.rmtree(OUT.parent)
        qwright.run(recipe, verify=verify)
        assert listing(OUT.parent) == expected
    assert cached(*STEPS, top=DATA, cache=False) == [False] * 3


@pytest.mark.parametrize("steps", [STEPS, ["optimize"]])
def test_an_unchanged_rerun_gives_the_same_report_and_a_usable_result(steps):
    first, again = (qwright.run(write(*steps, top=DATA)) for _ in range(2))
    assert again.report.notes.pop(0) == REUSED_NOTE
    for step in first.report.steps:
        step.cached = True
    assert again.report == first.report
    again.save("copy.onnx")
    assert answer(again) == answer(Path("copy.onnx")) == answer(OUT)


def test_an_unchanged_rerun_imports_nothing_heavy():
    qwright.run(recipe := write(*STEPS, top=DATA))
    code = f"""import atexit, runpy, sys
atexit.register(lambda: print(*sys.modules))
sys.argv[1:] = ["run", "{recipe}", "--report", "r.json"]
runpy.run_module("qwright", run_name="__main__")"""
    *shown, modules = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert "steps: optimize (cached), quantize (cached), cast-io (cached)" in shown
    assert not {"onnx", "onnx_ir", "onnxruntime", "numpy", "numba"} & set(modules.split())


def test_content_counts_and_names_do_not(folder, tmp_path_factory):
    qwright.run(write(*STEPS, top=DATA))
    moved = shutil.copytree(folder, tmp_path_factory.mktemp("moved"), dirs_exist_ok=True)
    assert is_reused(moved / "r.toml")
    assert not is_reused("r.toml", "p.onnx")  # whose sidecar has another name
    assert answer(Path("p.onnx")) == answer(OUT)
    rewrite_in_place(folder / "weights")
    assert cached(*STEPS, top=DATA)[:2] == [False, False]
    np.savez("d.npz", x=2 * np.load("d.npz")["x"])
    assert cached(*STEPS, top=DATA)[:2] == [True, False]


def test_a_single_file_serves_any_output_that_may_be_written():
    qwright.run(recipe := write("optimize", top="[external-data]; enabled = false"))
    assert is_reused(recipe, "p.onnx")
    Path("folder.onnx").mkdir()
    for output in ("p.onnxtxt", "folder.onnx"):
        with pytest.raises(qwright.InputError):
            qwright.run(recipe, output)


def test_another_version_shares_nothing(monkeypatch):
    cached("optimize")
    monkeypatch.setattr(qwright, "__version__", "99")
    monkeypatch.setattr(caching, "_software", caching._software.__wrapped__)
    assert cached("optimize") == [False]


def test_an_unverified_result_never_passes_for_a_verified_one():
    recipe = write("optimize")
    statuses = [qwright.run(recipe, verify=v).report.verification.status for v in (0, 1, 0)]
    assert statuses == ["unchecked", "verified", "unchecked"]


def test_a_sidecar_that_now_links_elsewhere(folder):
    store(linear(3, 512), folder / "other.onnx", "new")
    Path("weights").rename("old")
    for blob in ("old", "new"):
        Path("weights").unlink(missing_ok=True)
        Path("weights").symlink_to(blob)
        assert cached("optimize") == [False]
    assert answer(OUT) == answer(linear(3, 512))


def test_a_folder_of_samples_that_grows():
    Path("samples/more").mkdir(parents=True)
    Path("samples/more/loop").symlink_to("..")
    recipe = write("optimize", top="data = 'samples'")
    for count in (1, 2):
        np.save(f"samples/more/{count}.npy", weight(count)[:1])
        assert qwright.run(recipe).report.verification.samples == count
        assert is_reused(recipe)


def test_samples_from_python_are_cached_by_content():
    for seed, expected in ((0, False), (0, True), (1, False)):
        samples = ({"x": row} for row in weight(seed))
        assert cached("quantize", data=samples) == [expected]


@pytest.mark.parametrize("named", ["", "tokenizer = '.'", "tokenizer = 'me/words'"])
def test_the_tokenizer_counts_wherever_it_comes_from(monkeypatch, named):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: file)
    graph = "g (int64[n, s] input_ids) => (float[n, s, 32] y) { y = Gather(w, input_ids) }"
    store(parse(graph, weights={"w": weight()}), Path("m.onnx"))
    Path("d.txt").write_text("a b\nb")
    recipe = write("optimize", top=f"data = 'd.txt'; {named}")
    for words in ({"a": 1, "b": 2}, {"a": 3, "b": 4}):
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="a"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save("tokenizer.json")
        assert [is_reused(recipe) for _ in range(2)] == [False, True]
    Path("tokenizer_config.json").write_text('{"model_max_length": 1}')
    assert not is_reused(recipe)


def test_an_argument_overrides_its_key_and_counts_like_it():
    graph = "g (float[n, 3, 4, 4] x) => (float[n, 3, 4, 4] y) { y = Sin(x) }"
    store(parse(graph), Path("m.onnx"))
    Path("photos").mkdir()
    Image.new("RGB", (4, 4), "olive").save("photos/1.png")
    qwright.run(write("optimize", top="data = 'photos'; mean = 0.5; std = [1, 2, 3]"))
    recipe = write("optimize", top="data = 'photos'; mean = 0; std = 1")
    assert not is_reused(recipe)
    assert is_reused(recipe, mean=(0.5,), std=np.arange(1, 4))


def test_a_model_from_the_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: file)
    recipe = write("optimize", head=HEAD.replace("m.onnx", "hf://me/net/m.onnx"))
    assert [is_reused(recipe) for _ in range(2)] == [False, True]
    rewrite_in_place(Path("weights"))
    assert not is_reused(recipe)


def test_data_that_changes_during_a_run_leaves_no_verdict(monkeypatch):
    original = Path("d.npz").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("qwright.pipeline.job.progress", lambda _: np.savez("d.npz", x=weight()))
        qwright.run(recipe := write("optimize", top=DATA))
    Path("d.npz").write_bytes(original)
    assert qwright.run(recipe).report.verification.samples == 16


def _cut(path):
    path.write_bytes(path.read_bytes()[:-1])


def _flip(path):
    if path.stat().st_size:
        rewrite_in_place(path)


@pytest.mark.parametrize("damage", [_cut, _flip, Path.unlink])
@pytest.mark.parametrize("files", ["manifest", "0", "1"])
def test_a_damaged_entry_is_recomputed_and_mended(cache_home, damage, files):
    qwright.run(recipe := write("quantize", HALVE_Y))
    expected = listing(OUT.parent)
    for path in list(cache_home.rglob(files)):
        damage(path)
    assert cached("quantize", HALVE_Y)[0] is False
    assert listing(OUT.parent) == expected
    assert is_reused(recipe)


def test_a_cache_that_cannot_be_written_is_a_warning(cache_home):
    cache_home.write_text("a file")
    report = qwright.run(write("optimize", "quantize")).report
    assert [w for w in report.warnings if "QWRIGHT_CACHE" in w] == report.warnings[-1:] != []
    assert OUT.exists()


def test_the_limit_comes_from_the_environment(cache_home, monkeypatch):
    monkeypatch.setenv("QWRIGHT_CACHE_GB", "0.00001")
    assert "its limit is 10.0 kB" in qwright.run(write("quantize")).report.warnings[-1]
    assert sum(path.stat().st_size for path in cache_home.rglob("*") if path.is_file()) <= 10_000
    monkeypatch.setenv("QWRIGHT_CACHE_GB", "lots")
    with pytest.raises(qwright.InputError, match="QWRIGHT_CACHE_GB"):
        qwright.run("r.toml")


def test_the_default_place_is_the_users_cache(monkeypatch, folder):
    monkeypatch.delenv("QWRIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    assert Cache.of_user().folder == folder / "qwright" / "recipes"


def test_the_entries_used_longest_ago_go_first_and_nothing_else(folder):
    cache, (a, b, c) = Cache(folder / "cache", 2500), map(key_of, "abc")
    Path("blob").write_bytes(bytes(1000))
    for name in (".unfinished-old", "not-ours", a, b):
        cache.store(name, Entry(name, [Path("blob")]))
    for age, name in enumerate((".unfinished-old", "not-ours", a, b)):
        os.utime(cache.folder / name, (age, age))
    assert cache.fetch(a, folder).record == a
    cache.store(c, Entry(c, [Path("blob")]))
    assert {path.name for path in cache.folder.iterdir()} == {a, c, "not-ours"}


def test_runs_that_share_a_crowded_cache_get_the_right_entry_or_none(folder):
    for number in range(4):
        Path(str(number)).write_bytes(bytes([number]) * 1000)

    def work(start):
        cache, hits = Cache(folder / "cache", 3500), 0
        for number in np.random.default_rng(start).integers(4, size=60).tolist():
            if (entry := cache.fetch(key_of(number), folder)) is None:
                cache.store(key_of(number), Entry(number, [Path(str(number))]))
            else:
                hits += 1
                assert (entry.record, entry.files[0].read_bytes()) == (
                    number,
                    bytes([number]) * 1000,
                )
        assert not cache.warnings
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) > 0


def test_a_run_survives_the_loss_of_the_cache_under_it(cache_home, monkeypatch):
    cached("quantize")
    fetch = Cache.fetch

    def fetch_and_evict(self, key, scratch):
        if (entry := fetch(self, key, scratch)) is not None:
            shutil.rmtree(cache_home)
        return entry

    monkeypatch.setattr(Cache, "fetch", fetch_and_evict)
    assert cached("quantize", HALVE_Y) == [True, False]
