import pytest

from qwright.verification import latency


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(latency, "_MOST_ROUNDS", 1)
