"""Open whatever the user gave as a model."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import TypeAlias

import onnx
import onnx_ir as ir

from qwright.graph import hub, wire
from qwright.graph.parse import LFS_POINTER, is_text, parse
from qwright.graph.skeleton import Skeleton, set_location
from qwright.graph.validate import check_inline_data, check_length, invalid, stored_size, validate
from qwright.graph.walk import inline_only_tensors, proto_tensors
from qwright.graph.weights import StoredTensor, WeightFile
from qwright.report import InputError, brief

ModelLike: TypeAlias = str | os.PathLike[str] | onnx.ModelProto | ir.Model


@dataclass(frozen=True)
class Source:
    """A model as the user gave it, which nothing changes. `load` gives a copy to work on."""

    skeleton: Skeleton
    name: str | None = None  # the path or hub name, as it was typed
    file: Path | None = None  # the binary model file, which a runtime can load as it is
    sidecars: frozenset[Path] = field(default_factory=frozenset)

    def load(self) -> ir.Model:
        try:
            return self.skeleton.model()
        except ir.serde.SerdeError as error:
            raise invalid(brief(error)) from error


def user_path(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises on a file named ~draft.onnx)


def open_model(model: ModelLike) -> Source:
    if isinstance(model, ir.Model):
        return _from_ir(model)
    if isinstance(model, onnx.ModelProto):
        proto = Skeleton(model, []).copy_of_proto()
        validate(proto)
        return Source(_Sidecars(None).set_apart(proto))
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"A model is a path, a ModelProto or an onnx_ir.Model, not {type(model).__name__}."
        )
    name = os.fspath(model)
    remote = hub.HubFile.named(name) if name.startswith(hub.PREFIX) else None
    path = remote.download() if remote else user_path(name)
    proto = parse(path)
    validate(proto)
    sidecars = _Sidecars(path, remote)
    skeleton = sidecars.set_apart(proto)
    return Source(skeleton, name, None if is_text(path) else path.absolute(), sidecars.paths())


def _from_ir(model: ir.Model) -> Source:
    try:
        skeleton = Skeleton.of(model)
    except ir.serde.SerdeError as error:
        raise invalid(brief(error)) from error
    validate(skeleton.proto)
    sidecars: set[Path] = set()
    for index, tensor in enumerate(skeleton.weights):
        if isinstance(tensor, ir.ExternalTensor):
            folder = _Sidecars(Path(tensor.base_dir, "model.onnx"), follow_links=True)
            skeleton.weights[index] = folder.tensor(ir.serde.serialize_tensor(tensor))
            sidecars |= folder.paths()
    return Source(skeleton, sidecars=frozenset(sidecars))


@dataclass
class _Sidecars:
    """Finds and checks the files that hold one model's external data."""

    model_file: Path | None
    remote: hub.HubFile | None = None
    follow_links: bool = False
    _files: dict[str, WeightFile] = field(default_factory=dict)

    def paths(self) -> frozenset[Path]:
        return frozenset(f.path for name, f in self._files.items() if name != wire.THIS_FILE)

    def set_apart(self, proto: onnx.ModelProto) -> Skeleton:
        weights: list[ir.TensorProtocol] = []
        for tensor in proto_tensors(proto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                weights.append(self.tensor(tensor))
                set_location(tensor, location=len(weights) - 1)
            else:
                check_inline_data(tensor)
        for tensor in inline_only_tensors(proto):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = self.tensor(tensor).tobytes()
                set_location(tensor)
        return Skeleton(proto, weights)

    def tensor(self, tensor: onnx.TensorProto) -> StoredTensor:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, size = entries.get("location", ""), stored_size(tensor)
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not (location and offset.isdecimal() and length.isdecimal()):
            raise invalid(f"tensor '{tensor.name}' gives its external data as {entries}")
        check_length(tensor, int(length) or size)
        if location not in self._files:
            self._files[location] = WeightFile.at(self._find(location))
        file = self._files[location]
        if int(offset) + size > file.size:
            if file.read(0, len(LFS_POINTER)).tobytes() == LFS_POINTER:
                raise InputError(
                    f"The sidecar {file.path} is a Git LFS pointer. Run `git lfs pull`."
                )
            raise InputError(
                f"The sidecar {file.path} is cut short: it has {file.size:,} bytes, but"
                f" '{tensor.name}' ends at {int(offset) + size:,}. Copy or download it again."
            )
        return StoredTensor(file, int(offset), ir.serde.TensorProtoTensor(tensor))

    def _find(self, location: str) -> Path:
        if self.model_file is None:
            raise InputError(
                f"The model keeps its weights in '{location}', but a ModelProto does not say in"
                " which folder. Pass the model's path instead."
            )
        if location == wire.THIS_FILE:
            return self.model_file
        outside = InputError(
            f"The sidecar '{location}' lies outside the model's folder, so qwright will not read"
            " it. Put the weights beside the model, under a relative name."
        )
        written = PureWindowsPath(os.path.normpath(location))  # it knows both kinds of separator
        if written.anchor or ".." in written.parts or "\0" in location:
            raise outside
        if self.remote:
            self.remote.sibling(location).download()
        path = self.model_file.parent / location
        if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on a name that is too long)
            raise InputError(
                f"The model keeps its weights in the sidecar {path}, which is missing."
                " Copy or download it into the model's folder."
            )
        # A cache without Xet storage links the model and its sidecar into one folder of blobs.
        homes = (self.model_file.parent.resolve(), self.model_file.resolve().parent)
        is_near = any(path.resolve().is_relative_to(home) for home in homes)
        if not (self.follow_links or is_near or hub.in_one_cache(self.model_file, path)):
            raise outside
        return path
