"""One model loaded in ONNX Runtime on the CPU."""

import ctypes
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from qwright.kernels.formats import Array
from qwright.report import brief
from qwright.runtime.interruption import interruptibly, stopped_by

Feed: TypeAlias = Mapping[str, Any]
"""Values by name: arrays or, for sequences, maps and optionals, lists, dicts and None."""

_BEYOND_NUMPY = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")
_FATAL_ONLY = 4
CPU = "CPUExecutionProvider"


@functools.cache
def runtime() -> Any:
    """Imported on use: much work needs no run, and the import takes a while."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class RunError(Exception):
    """ONNX Runtime would not load or run a model. Its own errors share no base class."""

    def __init__(self, error: Exception | str) -> None:
        text = re.sub(
            r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
        )
        text = re.sub(r"/\S+\.(cc|h):\d+ (.*?\)( const)? )?", "", text)  # C++ source and signature
        super().__init__(brief(ValueError(text)))


class LoadError(RunError):
    """It would not load the model, whatever the inputs."""


class Session:
    """With `optimized` off, the graph runs node by node as written, which shows what it means."""

    def __init__(
        self, model: Path | bytes, *, optimized: bool, threads: int = 0, spins: bool = True
    ) -> None:
        ort = runtime()
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        if not spins:  # idle threads would take the cores from the work between two runs
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimized:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            # A prepacked weight takes another kernel, whose last bits differ.
            options.add_session_config_entry("session.disable_prepacking", "1")
        source = model if isinstance(model, bytes) else _RawPath(model)
        try:
            providers = self._providers(options)
            self._session = ort.InferenceSession(source, options, providers, enable_fallback=False)
        except Exception as error:
            raise LoadError(error) from None
        outputs = self._session.get_outputs()
        self._names = [output.name for output in outputs]
        self._beyond_numpy = any(_BEYOND_NUMPY.match(output.type) for output in outputs)

    def _providers(self, options: Any) -> list[str] | None:
        """A back end from a plugin has no name to give here, and adds itself to `options`."""
        return [CPU]

    def run(self, feed: Feed) -> dict[str, Any]:
        return dict(zip(self._names, interruptibly(lambda: self._run(feed)), strict=True))

    def _run(self, feed: Feed) -> list[Any]:
        options = runtime().RunOptions()
        options.log_severity_level = _FATAL_ONLY
        try:
            with stopped_by(functools.partial(setattr, options, "terminate", True)):
                if not self._beyond_numpy:
                    values = {n: _to_runtime(v) if _is_ml_dtype(v) else v for n, v in feed.items()}
                    return list(self._session.run(self._names, values, options))
                values = {name: _to_runtime(value) for name, value in feed.items()}
                results = self._session.run_with_ort_values(self._names, values, options)
                return list(map(_from_runtime, results))
        except Exception as error:
            raise RunError(error) from None


@dataclass(frozen=True)
class _RawPath(os.PathLike[bytes]):
    """The runtime takes bytes for a model, and refuses a `str` that is not UTF-8."""

    path: Path

    def __fspath__(self) -> bytes:
        return os.fsencode(self.path)


def _is_ml_dtype(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def _to_runtime(array: Array) -> Any:
    if not _is_ml_dtype(array):
        return runtime().OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    tensor = ir.Tensor(array)
    value = runtime().OrtValue.ortvalue_from_shape_and_type(array.shape, int(tensor.dtype))
    ctypes.memmove(value.data_ptr(), tensor.tobytes(), tensor.nbytes)
    return value


def _from_runtime(value: Any) -> Array:
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return onnx.numpy_helper.to_array(tensor)
