"""Where a workflow's model is, and where its result goes.

Olive's paths are relative to the working folder, and a recipe's to its file. So these are absolute.
"""

import os
from pathlib import Path

from qwright.pipeline.recipes.olive.findings import Findings, setting, shown
from qwright.pipeline.recipes.olive.options import (
    Json,
    Option,
    OwnWay,
    Read,
    Refused,
    flattened,
    read,
)
from qwright.pipeline.recipes.windows_paths import portable

_OTHER_MODELS = {"compositemodel": "give each component its own workflow"}
_APART = Refused("qwright cannot verify a model whose weights are fed to it apart")
INPUT_MODEL = (
    Option("model_path", str | Json, None, Read("a file, a folder, or a resource of either type")),
    Option("onnx_file_name", str, None, Read("the file, if the folder has several")),
    Option("model_attributes", Json, None, OwnWay("none is read, and no other file is copied")),
    Option("inference_settings", Json, None, OwnWay("qwright verifies with its own, on the CPU")),
    Option(
        "use_ort_extensions",
        bool,
        False,
        OwnWay("no custom operator is loaded, so a model with one cannot be run", [False]),
    ),
    Option("external_initializers_file_name", str, None, _APART),
    Option("constant_inputs_file_name", str, None, _APART),
)


def locate(input_model: Json | None, folder: Path, findings: Findings) -> tuple[Path | None, Path]:
    """The model's file, and the folder that relative paths start from."""
    here, given = Path.cwd(), flattened(input_model or {})
    if input_model is None:
        findings.refuse("input_model", "this is missing")
        return None, here
    findings = findings.at("input_model")
    if str(kind := given.pop("type", None)).lower() != "onnxmodel":
        way_out = _OTHER_MODELS.get(str(kind).lower(), "write that as its type, or export it first")
        findings.refuse(setting("type", kind), f"qwright needs an ONNXModel, so {way_out}")
        return None, here
    values = read(given, INPUT_MODEL, findings).values
    if (name := _local_path(values["model_path"])) is None:
        findings.refuse("model_path", "this has to name a local file or folder")
        return None, here
    subject = setting("model_path", name)
    if (name := _portable("model_path", name, findings, here, here / folder)) is None:
        return None, here
    base = next((b for b in (here, here / folder) if os.path.exists(b / name)), None)  # noqa: PTH110
    if base is None:
        findings.refuse(subject, "there is no such path from the working folder or the workflow's")
        return None, here
    if base != here:
        findings.note(
            subject, "this is found only from the workflow's folder, so paths start there"
        )
    return _file_in(base / name, values["onnx_file_name"], findings), base


def _portable(key: str, name: str, findings: Findings, *folders: Path) -> str | None:
    try:
        return portable(name, *folders)
    except ValueError as error:
        findings.refuse(setting(key, name), str(error))
        return None


def _local_path(resource: str | Json | None) -> str | None:
    if not isinstance(resource, dict):
        return resource or None
    resource = flattened(resource)
    is_local = str(resource.get("type")).lower() in ("file", "folder")
    return path if is_local and isinstance(path := resource.get("path"), str) else None


def _file_in(path: Path, name: str | None, findings: Findings) -> Path | None:
    if not path.is_dir():
        return path
    if name:
        if (name := _portable("onnx_file_name", name, findings, path)) is None:
            return None
        if os.path.isfile(path / name):  # noqa: PTH113 (Path's may raise)
            return path / name
        findings.refuse(f"onnx_file_name={shown(name)}", "the folder has no such file")
    elif len(found := list(path.glob("*.onnx"))) == 1:
        return found[0]
    else:
        findings.refuse("model_path", f"the folder has {len(found)} models, so set onnx_file_name")
    return None


def output_in(output_dir: str | None, base: Path, findings: Findings) -> Path:
    path = base / (_portable("output_dir", output_dir or "", findings, base) or "")
    names_the_file = path.suffix == ".onnx" and not os.path.isdir(path)  # noqa: PTH112
    return path if names_the_file else path / "model.onnx"
