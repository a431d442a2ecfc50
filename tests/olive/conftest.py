import numpy as np
import onnx
import pytest

from tests.olive.workflows import decoder, feed, network


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current folder, with m.onnx, half.onnx and samples for the first. Nothing is timed."""
    onnx.save(network(), tmp_path / "m.onnx")
    onnx.save(decoder(), tmp_path / "half.onnx")
    np.savez(tmp_path / "d.npz", **feed(32))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("qwright.pipeline.timing.take_turns", lambda *_: [[2], [1]])
    return tmp_path
