"""Benchmarks of qwright beside its rivals. Run one with `python -m benchmarks.NAME`."""

import os
import tempfile

# The rivals phone home by default.
os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true", NNCF_CI="1", OLIVE_DISABLE_TELEMETRY="1")
# No benchmark reads or fills the user's cache.
_CACHE = tempfile.TemporaryDirectory()
os.environ["QWRIGHT_CACHE"] = _CACHE.name
