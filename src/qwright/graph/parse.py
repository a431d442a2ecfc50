"""A model file as a proto, or an error that says what the file is instead."""

import itertools
import mmap
import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from qwright.graph import wire
from qwright.graph.validate import MAX_NESTING, too_deep
from qwright.report import InputError, brief

LFS_POINTER = b"version https://git-lfs"
READ_WHOLE = 1 << 22  # bytes. A model this small does not depend on its file once it is loaded.

_EXPORT = "Export the model to ONNX first, for example with torch.onnx.export."
_IMPOSTORS = {
    LFS_POINTER: "a Git LFS pointer. Run `git lfs pull` to fetch the model.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)": (
        "a web page. Download the raw file, or give its name as hf://OWNER/REPO/FILE."
    ),
    rb"(?s)PK\x03\x04.*data\.pkl|\x80[\x02-\x05]": f"a PyTorch checkpoint or a pickle. {_EXPORT}",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive. Unpack it, and give the .onnx file inside.",
    rb"\x1f\x8b": "a gzip archive. Unpack it, and give the .onnx file inside.",
    rb'(?s).{8}\{"': f"a safetensors file, which holds weights but no graph. {_EXPORT}",
    rb"(?s).{4}ORTM": "in ONNX Runtime's .ort format. Give the .onnx file that it was made from.",
    rb"(\xef\xbb\xbf)?\s*(#.*\n\s*)*<\s*ir_version": (
        "in ONNX's text format. Rename it to end in .onnxtxt."
    ),
}


def is_text(path: Path) -> bool:
    return path.suffix.lower() in (".onnxtxt", ".onnxtext")


def parse(path: Path) -> onnx.ModelProto:
    try:
        if path.is_dir():
            inside = next(path.glob("*.onnx"), path / "model.onnx")
            raise InputError(f"{path} is a folder. Give the model file in it, such as {inside}.")
        if path.stat().st_size == 0:
            raise InputError(f"{path} is empty. Download or export the model again.")
        return _parse_text(path) if is_text(path) else _parse_binary(path)
    except FileNotFoundError as error:
        raise InputError(
            f"{path} does not exist. Give the path of an ONNX model, or hf://OWNER/REPO/FILE."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _parse_binary(path: Path) -> onnx.ModelProto:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            small = len(content) < READ_WHOLE
            proto = onnx.ModelProto.FromString(
                content[:] if small else wire.without_weights(content)
            )
            if proto.HasField("graph") and proto.ir_version:
                return proto
        except (DecodeError, ValueError) as error:
            if "MaxDepth" in str(error):
                raise too_deep() from error
        head = content[:256]
    for signature, description in _IMPOSTORS.items():
        if re.match(signature, head):
            raise InputError(f"{path} is not a binary ONNX model: it is {description}")
    raise InputError(f"{path} is cut off, or is not an ONNX model. Download or export it again.")


def _parse_text(path: Path) -> onnx.ModelProto:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8 or, if it is a binary model, as .onnx."
        ) from error
    if text.startswith(LFS_POINTER.decode()):
        raise InputError(f"{path} is {_IMPOSTORS[LFS_POINTER]}")
    # onnx's parser recurses without a limit, and would take the process down with it.
    brackets = re.findall(r"[{}()]", re.sub(r'"(?:\\.|[^"\\])*"|#.*', "", text))
    depths = itertools.accumulate(1 if bracket in "{(" else -1 for bracket in brackets)
    if max(depths, default=0) > MAX_NESTING + 3:
        raise too_deep()
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0]
        cause = brief(
            ValueError(detail.decode(errors="replace") if isinstance(detail, bytes) else detail)
        )
        raise InputError(f"{path} is not valid ONNX text: {cause}. Mend that line.") from error
