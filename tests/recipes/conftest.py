import numpy as np
import pytest

from tests.graph.models import linear, store


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, with m.onnx, its sidecar, and 16 samples. Nothing is timed."""
    store(linear(columns=512), tmp_path / "m.onnx", "weights")
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).standard_normal((16, 32), "f"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qwright.pipeline.timing.take_turns", lambda *_: [[2], [1]])
    return tmp_path
