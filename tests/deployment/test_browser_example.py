import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.browser import WEBGPU_FLAGS, chromium, served
from tests.support import operators, run, sqnr

pytestmark = pytest.mark.backend
EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    assert (EXAMPLE / "node_modules").is_dir(), "run: npm ci --prefix examples/browser"
    folder = tmp_path_factory.mktemp("site")
    for name in ("index.html", "main.js", "node_modules"):
        (folder / name).symlink_to(EXAMPLE / name)
    runpy.run_path(str(EXAMPLE / "make_models.py"))["main"](folder / "models")
    return folder


def in_python(site, name):
    position = json.loads((site / "models/sample.json").read_text())["position"]
    feed = {"position": np.float32(position).reshape(-1, 2)}
    return run(site / f"models/{name}.onnx", feed, optimized=True)["colour"].ravel()


def test_three_formats_run_on_webassembly_as_in_python(site, tmp_path):
    kernels = {"int8": "MatMulInteger", "int4": "MatMulNBits", "fp16": "Cast"}
    with served(site) as origin, chromium() as page:
        page.open(origin)
        outputs = page.evaluate("window.outputs")
        assert page.evaluate("document.querySelector('#status').textContent").startswith("Ran 3")
        assert page.errors() == []
        requests = page.requests()
        page.screenshot(tmp_path / "page.png")
    for name, kernel in kernels.items():
        assert kernel in operators(site / f"models/{name}.onnx")
        assert f"{origin}/models/{name}.onnx" in requests
        assert sqnr(in_python(site, name), outputs[name]) > 35, name
    assert all(url.startswith(origin) for url in requests)
    with Image.open(tmp_path / "page.png") as shot:  # text alone has a few hundred colours
        assert len(shot.getcolors(1 << 24)) > 5000


def test_four_bit_weights_run_on_webgpu_as_in_python(site, tmp_path):
    count_dispatches = """
        window.dispatches = 0;
        const { dispatchWorkgroups } = GPUComputePassEncoder.prototype;
        GPUComputePassEncoder.prototype.dispatchWorkgroups = function (...sizes) {
            window.dispatches++;
            return dispatchWorkgroups.apply(this, sizes);
        };"""
    with served(site) as origin, chromium(*WEBGPU_FLAGS) as page:
        page.call("Page.addScriptToEvaluateOnNewDocument", source=count_dispatches)
        page.open(f"{origin}/?provider=webgpu")
        outputs = page.evaluate("window.outputs")
        page.screenshot(tmp_path / "page.png")
        assert page.evaluate("window.dispatches") >= 4  # so it did not fall back to WebAssembly
    assert sqnr(in_python(site, "int4"), outputs["int4"]) > 35


def test_the_driver_reports_what_a_page_does_wrong(tmp_path):
    (tmp_path / "index.html").write_text("<img src=missing.png><script>null.x</script>")
    with served(tmp_path) as origin, chromium() as page:
        page.open(origin)
        assert f"{origin}/missing.png" in page.requests()
        assert [error.split(":")[0] for error in page.errors()] == ["TypeError"]
        with pytest.raises(RuntimeError, match="ReferenceError"):
            page.evaluate("undeclared")
