import pytest

from qwright.kernels import execute


@pytest.fixture(params=["numpy", "compiled"])
def path(request, monkeypatch):
    """Run a test on both of a kernel's paths, with tiles and thread shares small enough to cut."""
    monkeypatch.setattr(execute, "COMPILE_AFTER", -1 if request.param == "compiled" else 2**62)
    monkeypatch.setattr(execute, "CACHED_TILE", 97)
    monkeypatch.setattr(execute, "THREAD_SHARE", 16)
