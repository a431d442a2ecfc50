"""What a Hugging Face preprocessor_config.json says to do to an image."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from qwright.report import InputError, brief

Size: TypeAlias = tuple[int, int]  # height, width

_FOLLOWED = "resize|center_crop|rescale|normalize|convert_rgb|convert_annotations|flip_channel.*"
# In the old configs of these families, a bare size is the shorter edge and not a square.
_BY_SHORTER_EDGE = "convnext|clip|bit|mobile|levit|poolformer|detr|yolos"
_CROP_FRACTIONS = {"convnext": 0.875, "levit": 0.875, "poolformer": 0.9}


@dataclass(frozen=True)
class Preprocessing:
    size: Size | None = None
    shorter: int | None = None
    longer: int | None = None
    crop: Size | None = None
    resample: int = 2  # Pillow's number for bilinear
    mean: Sequence[float] | None = None  # of pixels in 0..1
    std: Sequence[float] | None = None
    bgr: bool = False
    ignored: Sequence[str] = ()

    def resized(self, height: int, width: int) -> Size:
        if self.size:
            return self.size
        short, long = sorted((height, width))
        if self.shorter:
            short, long = self.shorter, int(self.shorter * long / short)
        if self.longer and (long > self.longer or not self.shorter):
            short, long = (
                max(1, round(self.longer * min(height, width) / max(height, width))),
                self.longer,
            )
        return (short, long) if height <= width else (long, short)

    def ending_at(self, size: Size) -> "Preprocessing":
        """The same view of the image, at the size that the model fixes."""
        if not self.crop:
            return replace(self, size=size) if self.size or self.shorter or self.longer else self
        zoom = max(size[0] / self.crop[0], size[1] / self.crop[1])
        return replace(
            self,
            size=self.size and (round(self.size[0] * zoom), round(self.size[1] * zoom)),
            shorter=round(self.shorter * zoom) if self.shorter else None,
            crop=size,
        )


def read_preprocessing(path: Path) -> Preprocessing:
    try:
        return _parse(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"Cannot read {path} as a preprocessor's config: {brief(error)}."
        ) from error


def _parse(given: dict[str, Any]) -> Preprocessing:
    config = {key: value for key, value in given.items() if value is not None}
    family = config.get("image_processor_type", config.get("feature_extractor_type", "")).lower()
    crop = (
        _size(config["crop_size"]) if config.get("do_center_crop", "crop_size" in config) else None
    )
    usual = next((part for name, part in _CROP_FRACTIONS.items() if name in family), None)
    fraction = config.get("crop_pct", usual)

    wanted = config.get("size", {}) if config.get("do_resize", True) else {}
    if isinstance(wanted, int) and (fraction or re.search(_BY_SHORTER_EDGE, family)):
        wanted = {"shortest_edge": wanted, "longest_edge": config.get("max_size")}
    size = shorter = longer = None
    if isinstance(wanted, dict) and "height" not in wanted:
        shorter, longer = (int(wanted.get(k) or 0) for k in ("shortest_edge", "longest_edge"))
    else:
        size = _size(wanted)
    if fraction and shorter and shorter >= 384 and "convnext" in family:
        size = (shorter, shorter)
    elif fraction and shorter:
        shorter, crop = int(shorter / fraction), crop or (shorter, shorter)
    elif fraction and size:
        size, crop = (int(size[0] / fraction), int(size[1] / fraction)), crop or size

    scale = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    bgr = config.get("do_flip_channel_order", config.get("do_flip_channels", False))
    plain = not config.get("do_normalize", "image_mean" in config or "mobilevit" not in family)
    mean, std = (0, 1) if plain else (config.get("image_mean"), config.get("image_std"))
    return Preprocessing(
        size,
        shorter,
        longer,
        crop,
        range(6)[config.get("resample", 3 if re.search("convnext|clip|bit", family) else 2)],
        _per_channel(mean, scale),
        _per_channel(std, scale),
        bgr,
        [
            key
            for key, value in config.items()
            if value and re.fullmatch(f"do_(?!{_FOLLOWED}).*|keep_aspect_ratio|size_divis.*", key)
        ],
    )


def _size(given: Any) -> Size:
    if isinstance(given, dict):
        given = [given["height"], given["width"]]
    height, width = map(int, given if isinstance(given, list) else [given, given])
    if min(height, width) < 1:
        raise ValueError(f"{given} is no size")
    return height, width


def _per_channel(given: Any, scale: float) -> list[float] | None:
    if given is None:
        return None
    return [number / scale for number in (given if isinstance(given, list) else [given])]
