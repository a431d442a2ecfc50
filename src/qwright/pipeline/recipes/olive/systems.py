"""From a workflow's systems to a target."""

from collections.abc import Iterator
from typing import Any

from qwright.pipeline.recipes.olive.findings import Findings, nearest, shown
from qwright.pipeline.recipes.olive.options import Json, flattened

STANDARD = "onnx"
TARGET_FOR = {
    "CPUExecutionProvider": "cpu",
    "QNNExecutionProvider": "qnn",
    "prepare_qnn_config": "qnn",
    "WebGpuExecutionProvider": "webgpu",
    "JsExecutionProvider": "webgpu",
    "CUDAExecutionProvider": STANDARD,
    "DmlExecutionProvider": STANDARD,
    "MIGraphXExecutionProvider": STANDARD,
    "NvTensorRTRTXExecutionProvider": STANDARD,
    "OpenVINOExecutionProvider": STANDARD,
    "ROCMExecutionProvider": STANDARD,
    "TensorrtExecutionProvider": STANDARD,
    "VitisAIExecutionProvider": STANDARD,
}
PROVIDER_FOR = {  # a device that names none
    "cpu": "CPUExecutionProvider",
    "gpu": "CUDAExecutionProvider",
    "npu": "QNNExecutionProvider",
}


def target_for(request: str, findings: Findings) -> str | None:
    target = TARGET_FOR.get(request)
    if target is None:
        findings.refuse(
            request,
            f"qwright has no target for this{nearest(request, TARGET_FOR)}, so leave it out",
        )
        return None
    if target == STANDARD:
        findings.note(request, "qwright has no target for this, and uses standard ONNX's")
    return target


def providers_of(engine: Json, findings: Findings) -> list[str]:
    """Those of the engine's target system. With none named, Olive works for the CPU."""
    _system("host", engine, findings)
    accelerators = _system("target", engine, findings).get("accelerators")
    found = engine["execution_providers"] or _providers(accelerators)
    return list(dict.fromkeys(found)) or [PROVIDER_FOR["cpu"]]


def _system(role: str, engine: Json, findings: Findings) -> Json:
    if (system := engine[role]) is None:
        return {}
    if isinstance(system, str):
        if system not in (systems := engine["systems"] or {}):
            findings.refuse(f"{role}={shown(system)}", "'systems' has none of that name")
            return {}
        system = systems[system]
    if (system := flattened(system)).get("type", "LocalSystem") != "LocalSystem":
        findings.note(f"{role} of type {shown(system['type'])}", "qwright works in this process")
    return system


def _providers(accelerators: Any) -> Iterator[str]:
    for accelerator in _as_list(accelerators):
        fields = accelerator if isinstance(accelerator, dict) else {"device": accelerator}
        device = str(fields.get("device") or "cpu").lower()
        for provider in _as_list(
            fields.get("execution_providers") or PROVIDER_FOR.get(device, device)
        ):
            # One that has to be loaded is a pair, with its library.
            yield from map(str, _as_list(provider)[:1])


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
