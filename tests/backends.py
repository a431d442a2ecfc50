"""Qualcomm's NPU simulator and native WebGPU, driven directly, so that qwright never judges itself.

A test that needs one of them, or a browser, carries the marker `backend`:

    pytestmark = pytest.mark.backend    # or @pytest.mark.backend on one test

Plain `pytest` leaves those out, because they need extras and system packages. `pytest -m backend`
runs them, and so does CI. Importing this module needs none of that, so start no session while
tests are being collected.
"""

import functools
import importlib
import os
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

from tests.support import as_proto

CPU = "CPUExecutionProvider"
_PLUGINS = {"qnn": "onnxruntime_qnn", "webgpu": "onnxruntime_ep_webgpu"}
_FATAL_ONLY = 4


class Partition(NamedTuple):
    """Nodes that went to one provider together, as they were after the runtime's optimizer."""

    provider: str
    names: list[str]
    operators: list[str]

    @property
    def on_cpu(self):
        return self.provider == CPU


@functools.cache
def _provider(backend):
    """The back end's device and its options."""
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    plugin = importlib.import_module(_PLUGINS[backend])
    name = plugin.get_ep_name()
    if not any(device.ep_name == name for device in ort.get_ep_devices()):  # qwright may have
        ort.register_execution_provider_library(name, plugin.get_library_path())
    device = next(device for device in ort.get_ep_devices() if device.ep_name == name)
    if backend == "webgpu":
        return device, {}
    return device, {
        "backend_path": plugin.get_qnn_htp_path(),
        "soc_model": "60",
        "htp_arch": "73",
        "offload_graph_io_quantization": "0",
    }


def session(model, backend, optimized=True, **provider_options):
    """The model on "qnn" or "webgpu", with the CPU behind it for the nodes that it declines."""
    device, settings = _provider(backend)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_provider_for_devices([device], settings | provider_options)
    source = model if isinstance(model, Path) else as_proto(model).SerializeToString()
    return ort.InferenceSession(source, options, enable_fallback=False)


def assignment(session):
    """The session's partitions. The CPU and WebGPU list each node as a partition of its own."""
    return [
        Partition(
            part.ep_name,
            [node.name for node in part.get_nodes()],
            [node.op_type for node in part.get_nodes()],
        )
        for part in session.get_provider_graph_assignment_info()
    ]


def on_cpu(session):
    """The operator of each node that fell back."""
    return [operator for part in assignment(session) if part.on_cpu for operator in part.operators]


def run(model, feed, backend, optimized=True):
    """The outputs by name."""
    loaded = session(model, backend, optimized)
    names = [output.name for output in loaded.get_outputs()]
    return dict(zip(names, loaded.run(names, feed), strict=True))
