import os
import uuid

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    """Each test has an empty cache of recipes, and none touches the user's."""
    home = tmp_path_factory.getbasetemp() / f"cache-{uuid.uuid4().hex}"
    monkeypatch.setenv("QWRIGHT_CACHE", str(home))
    monkeypatch.delenv("QWRIGHT_CACHE_GB", raising=False)
    return home
