"""Run models on WebGPU in Chromium, under one import of onnxruntime-web."""

import base64
import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np

from tests.browser import WEBGPU_FLAGS, chromium, served
from tests.support import as_proto

PACKAGE = Path(__file__).parents[1] / "examples/browser/node_modules/onnxruntime-web"
_RUN = """async (bytes, feed, onlyGpu) => {
    const ort = await import(window.build);
    const model = Uint8Array.from(atob(bytes), (c) => c.charCodeAt(0));
    const session = await ort.InferenceSession.create(model, {
        executionProviders: ["webgpu"],
        extra: { session: { disable_cpu_ep_fallback: onlyGpu ? "1" : "0" } },
    });
    try {
        if (feed === null) return [];
        const tensors = Object.entries(feed).map(([name, [type, data, dims]]) =>
            [name, new ort.Tensor(type, type === "int64" ? data.map(BigInt) : data, dims)]);
        const { y } = await session.run(Object.fromEntries(tensors));
        return Array.from(y.data, Number);
    } finally {
        await session.release();
    }
}"""


@contextlib.contextmanager
def imported(name):
    """A function that gives a model's output `y`, flat, or raises the page's error.

    Without a feed it only loads the model. With `only_gpu`, a node left to the CPU is an error.
    """
    assert PACKAGE.is_dir(), "run: npm ci --prefix examples/browser"
    exports = json.loads((PACKAGE / "package.json").read_text())["exports"]
    build = exports[name.replace("onnxruntime-web", ".")]["import"]["default"]  # as a bundler does

    def run(model, feed=None, *, only_gpu=False):
        encoded = base64.b64encode(as_proto(model).SerializeToString()).decode()
        tensors = feed and {n: (x.dtype.name, x.ravel().tolist(), x.shape) for n, x in feed.items()}
        arguments = json.dumps([encoded, tensors, only_gpu])
        try:
            return np.float32(page.evaluate(f"({_RUN})(...{arguments})"))
        except RuntimeError as error:
            if "recursively" not in str(error):
                raise
        page.open(origin)  # an earlier model's error has left JSEP unusable
        return run(model, feed, only_gpu=only_gpu)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "dist").symlink_to(PACKAGE / "dist")
        Path(folder, "index.html").write_text(
            f"<script>window.build = {json.dumps(build)}</script>"
        )
        with served(folder) as origin, chromium(*WEBGPU_FLAGS) as page:
            page.open(origin)
            yield run
