"""The back ends that extras add to ONNX Runtime: Qualcomm's NPU or its simulator, and WebGPU."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qwright.report import BackendRun, InputError, brief, missing_extra
from qwright.runtime.session import CPU, Feed, RunError, Session, runtime
from qwright.runtime.socs import DEFAULT_SOC, soc_name

_SIMULATED_SAMPLES = 4  # a real model takes 3 to 20 s for each
_STDOUT, _STDERR = 1, 2

# Quantized, because older NPUs run nothing in float.
_PROBE = """
<ir_version: 10, opset_import: ["" : 21]>
probe (float[1,4] x) => (float[1,4] y) <float s = {0.00390625}, uint8 z = {0}> {
    xq = QuantizeLinear(x, s, z)
    xd = DequantizeLinear(xq, s, z)
    t = Sigmoid(xd)
    yq = QuantizeLinear(t, s, z)
    y = DequantizeLinear(yq, s, z)
}"""


@dataclass(frozen=True)
class Backend:
    """One that has been seen to start on this machine."""

    name: str
    description: str
    device: Any
    options: Mapping[str, str]
    most_samples: int | None = None


class BackendSession(Session):
    """A model on a back end, with the CPU behind it for the nodes that the back end declines."""

    def __init__(
        self, model: Path | bytes, backend: Backend, *, compile_to: Path | None = None
    ) -> None:
        self._backend, self._compile_to = backend, compile_to
        with _hushed(_STDOUT, _STDERR):
            super().__init__(model, optimized=True)

    def _providers(self, options: Any) -> None:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        if self._compile_to is not None:
            options.add_session_config_entry("ep.context_enable", "1")
            options.add_session_config_entry("ep.context_embed_mode", "1")
            options.add_session_config_entry("ep.context_file_path", str(self._compile_to))
        options.add_provider_for_devices([self._backend.device], dict(self._backend.options))

    def run(self, feed: Feed) -> dict[str, Any]:
        with _hushed(_STDOUT):  # stderr has the progress of a slow run
            return super().run(feed)

    def placement(self) -> BackendRun:
        """Where the nodes went, as they were after the runtime's optimizer."""
        taken, declined = 0, Counter[str]()
        for partition in self._session.get_provider_graph_assignment_info():
            if partition.ep_name == CPU:
                declined.update(node.op_type for node in partition.get_nodes())
            else:
                taken += len(partition.get_nodes())
        backend = self._backend
        return BackendRun(backend.name, backend.description, taken, dict(declined.most_common()))


def start_qnn(soc: int | None) -> Backend:
    plugin, device = _register("qnn", "onnxruntime_qnn")
    if device is None:
        raise InputError("The qnn extra finds no NPU or simulator here. Use x86-64 Linux.")
    is_simulated, soc = _is_cpu(device), DEFAULT_SOC if soc is None else soc
    backend = Backend(
        "qnn",
        f"Qualcomm's {'simulator of the ' * is_simulated}{soc_name(soc)} NPU",
        device,
        {
            "backend_path": plugin.get_qnn_htp_path(),
            "soc_model": str(soc),
            "offload_graph_io_quantization": "0",
        },
        _SIMULATED_SAMPLES if is_simulated else None,
    )
    if fault := _probe(backend):
        raise InputError(
            f"Qualcomm's compiler does not start for {soc_name(soc)}: {fault}."
            " Check --soc, or upgrade the qnn extra."
        )
    return backend


def start_webgpu(_soc: int | None) -> Backend:
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    _, device = _register("webgpu", "onnxruntime_ep_webgpu")
    if device is not None:
        backend = Backend("webgpu", "WebGPU" + " (software adapter)" * _is_cpu(device), device, {})
        if not _probe(backend):
            return backend
    raise InputError(
        "WebGPU finds no adapter that works here. Install a Vulkan driver: without a GPU, that is"
        " lavapipe from Mesa 25 or later."
    )


BACKENDS: Mapping[str, Callable[[int | None], Backend]] = {"qnn": start_qnn, "webgpu": start_webgpu}
"""How to start the back end of each target that has one."""


def _register(extra: str, module: str) -> tuple[Any, Any]:
    """The plugin, and the best of its devices or None."""
    try:
        plugin = importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, "This back end") from error
    if not _devices(plugin):  # the program that calls us may have registered it
        _load_library(plugin)
    return plugin, min(_devices(plugin), key=_is_cpu, default=None)


@functools.cache
def _load_library(plugin: Any) -> None:
    name = plugin.get_ep_name()
    try:
        with _hushed(_STDOUT, _STDERR):
            runtime().register_execution_provider_library(name, plugin.get_library_path())
    except Exception as error:
        raise InputError(f"Cannot load {name}: {brief(error)}. Reinstall its extra.") from error


def _devices(plugin: Any) -> list[Any]:
    return [found for found in runtime().get_ep_devices() if found.ep_name == plugin.get_ep_name()]


def _is_cpu(device: Any) -> bool:
    return bool(device.device.type == runtime().OrtHardwareDeviceType.CPU)


def _probe(backend: Backend) -> str | None:
    """What is wrong. A back end that fails to start may just leave every node to the CPU."""
    try:
        session = BackendSession(onnx.parser.parse_model(_PROBE).SerializeToString(), backend)
        session.run({"x": np.zeros((1, 4), np.float32)})
    except RunError as error:
        return str(error)
    return None if session.placement().nodes else "it takes no node"


@contextlib.contextmanager
def _hushed(*descriptors: int) -> Iterator[None]:
    """The back ends print from C, past any log level, and that would break --json."""
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in descriptors}
    try:
        with Path(os.devnull).open("wb") as nowhere:
            for descriptor in descriptors:
                os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        _flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
