"""What the files of a result's folder are called, and the configs that name them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from qwright.graph.bundle import Bundle, stem_of
from qwright.report import unknown_name
from qwright.runtime.readers.options import read_json

TRANSFORMERS_JS = "transformers.js"
_SETTINGS = "transformers.js_config"  # its key in config.json
_SUFFIXES = {"fp32": "", "q8": "_quantized", "q4": "_q4", "fp16": "_fp16", "q4f16": "_q4f16"}
_SUFFIXES |= {"q2": "_q2", "q2f16": "_q2f16"}
# The parts that transformers.js asks for by name, besides those that end in "model".
_PARTS = (
    "audio_encoder conditional_decoder decoder_model_merged embed_tokens encodec_decode"
    " gen_head gen_img_embeds image_decode latent_denoiser lm_head prepare_inputs_embeds"
    " prompt_encoder_mask_decoder speech_encoder text_encoder vision_encoder voice_decoder"
)


@dataclass(frozen=True)
class Layout:
    """Without a `name`, every file keeps its own."""

    name: str | None = None
    dtype: str = "fp32"  # as transformers.js calls the result's format

    def __post_init__(self) -> None:
        if self.name not in (None, TRANSFORMERS_JS):
            raise unknown_name("layout", str(self.name), [TRANSFORMERS_JS])

    def in_format(self, bits: int, *, is_half: bool) -> "Layout":
        narrow = f"q{bits}" + "f16" * (is_half and bits < 8)
        return Layout(self.name, "fp16" if bits == 16 else narrow)

    def graph(self, bundle: Bundle, file: str) -> str:
        if self.name is None:
            return file
        stem = "model" if _is_whole_model(bundle, file) else stem_of(file)
        return f"onnx/{stem}{_SUFFIXES[self.dtype]}.onnx"

    def sidecar(self, bundle: Bundle, file: str) -> str:
        """Return the name of a graph's sidecar, which lies beside it."""
        name = PurePosixPath(self.graph(bundle, file)).name
        if self.name is not None:
            return f"{name}_data"
        own = bundle.root / f"{file}_data"  # as optimum names it
        return own.name if own.resolve() in bundle.graphs[file].sidecars else f"{name}.data"

    def copy_others(self, bundle: Bundle, draft: Path) -> list[str]:
        """Returns notes. A link out of the folder stays a link: it could lead to anything."""
        notes = []
        for file in bundle.others:
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            if bundle.holds(file):
                shutil.copyfile(bundle.root / file, draft / file)
            else:
                (draft / file).symlink_to((bundle.root / file).resolve())
                notes.append(f"{file} leads out of the folder, and is a link in the result too.")
        return notes

    def update_configs(self, bundle: Bundle, draft: Path, earlier: Path | None) -> None:
        """Make the configs name the files as they now are, with any in the `earlier` folder."""
        if self.name is None:
            return
        names = {file: self.graph(bundle, file) for file in bundle.graphs}

        def rename_graphs(config: dict[str, Any]) -> None:
            for part in dict(config.get("model") or {}).values():
                if isinstance(part, dict) and part.get("filename") in names:
                    part["filename"] = names[part["filename"]]

        def describe_files(config: dict[str, Any]) -> None:
            # In both folders, since a result that is added leaves the other formats as they are.
            homes = {
                x.name: x for y in filter(None, (earlier, draft)) for x in y.glob("onnx/*.onnx")
            }
            external = {
                name: 1 for name, x in homes.items() if x.with_name(f"{name}_data").exists()
            }
            files = {"dtype": self.dtype, "use_external_data_format": external}
            own = config[_SETTINGS] = _as_dict(config.get(_SETTINGS)) | files
            # A device's own settings come first, and they describe the original's files.
            for device in map(_as_dict, _as_dict(own.get("device_config")).values()):
                for key in files:
                    device.pop(key, None)

        _edit(draft / "genai_config.json", rename_graphs)
        _edit(draft / "config.json", describe_files)


def _is_whole_model(bundle: Bundle, file: str) -> bool:
    """Return whether transformers.js looks for this graph as `model`, whatever it is called."""
    stem = stem_of(file)
    if stem == "decoder_model_merged":  # which older exports also call a decoder-only model
        inputs = {value.name for value in bundle.graphs[file].skeleton.proto.graph.input}
        is_alone = all(stem_of(other).startswith("decoder_") for other in bundle.graphs)
        return is_alone and "input_ids" in inputs and "encoder_hidden_states" not in inputs
    return len(bundle.graphs) == 1 and not (stem.endswith("model") or stem in _PARTS.split())


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _edit(path: Path, change: Callable[[dict[str, Any]], None]) -> None:
    if path.exists():
        change(config := read_json(path, "a config"))
        path.unlink()  # which may be a link
        path.write_text(json.dumps(config, indent=2) + "\n")
