"""What a config of transformers or timm says to do to an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qwright.report import InputError, brief, listed
from qwright.runtime.readers import geometry, processors
from qwright.runtime.readers.geometry import Crop, Pad, Resize, Size
from qwright.runtime.readers.options import read_json

_WHAT = "a preprocessor's config"
_WAY_OUT = "Prepare the pixels with the model's own processor, and give them as an .npz."
_RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's order


@dataclass(frozen=True)
class Preprocessing:
    """The steps, in their order."""

    upright: bool | None = None  # if set, an image that lies the other way gets a quarter turn
    resizes: Sequence[Resize] = ()
    crop: Crop | None = None
    mean: Sequence[float] | None = None  # of pixels in 0..1
    std: Sequence[float] | None = None
    bgr: bool = False
    pad: Pad = Pad()  # noqa: RUF009 (frozen)
    unknown_processor: str | None = None

    def ending_at(self, height: int | None, width: int | None) -> "Preprocessing":
        """Return the same view of the image, at the size that the model fixes."""
        size = (height or 0, width or 0)
        end = self.pad.size or (self.crop.size if self.crop else None)
        if not any(size) or (end and not all(size)):
            return self
        if end:
            # A crop needs an image that covers it, and padding needs one that fits.
            zoom = (min if self.pad.size else max)(size[0] / end[0], size[1] / end[1])
            crop = self.crop
            if crop and self.pad.size:
                crop = replace(crop, size=(int(crop.size[0] * zoom), int(crop.size[1] * zoom)))
            elif crop:
                crop = replace(crop, size=size)
            pad = Pad(size if self.pad.size else None)
            return replace(self, resizes=[r.zoomed(zoom) for r in self.resizes], crop=crop, pad=pad)
        if self.resizes and all(size):
            exact = Resize(geometry.exactly, size, self.resizes[0].resample)
            return replace(self, resizes=[exact], pad=Pad())
        resample = self.resizes[0].resample if self.resizes else Resize.resample
        cover = Resize(geometry.covering, size, resample, round)
        return replace(self, resizes=[cover], crop=Crop(size), pad=Pad())


def describes_images(config: dict[str, Any]) -> bool:
    """Return whether a config.json or a processor_config.json says how to prepare images."""
    is_old_timm = "architecture" in config and "input_size" in config
    return is_old_timm or "pretrained_cfg" in config or "image_processor" in config


def read_preprocessing(path: Path, height: int | None, width: int | None) -> Preprocessing:
    """Return the steps for an input of this size, in which None is an open side."""
    given = read_json(path, _WHAT)
    try:
        if "image_processor" in given or not describes_images(given):
            steps = _of_transformers(_stated(given.get("image_processor", given)), path)
        else:
            fixed = (height, width) if height and width else None
            steps = _of_timm(_stated(given.get("pretrained_cfg", given)), fixed)
        return steps.ending_at(height, width)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"Cannot read {path} as {_WHAT}: it lacks {error}.") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputError(f"Cannot read {path} as {_WHAT}: {brief(error)}.") from error


def _stated(given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value is not None}


def _of_timm(config: dict[str, Any], fixed: Size | None) -> Preprocessing:
    crop = fixed or _size(config["input_size"][-2:])
    fraction = config.get("crop_pct") or 0.875
    if list(crop) == config.get("test_input_size", [])[-2:] != config["input_size"][-2:]:
        fraction = config.get("test_crop_pct") or fraction
    mean = _per_channel(config.get("mean", processors.IMAGENET["image_mean"]))
    std = _per_channel(config.get("std", processors.IMAGENET["image_std"]))
    size = _size([math.floor(side / fraction) for side in crop])
    resample = _resample(config.get("interpolation", "bicubic"))
    match config.get("crop_mode", "center"):
        case "center" if size[0] == size[1]:
            resize = Resize(geometry.shorter_edge, (size[0], 0), resample)
        case "center":
            resize = Resize(geometry.covering, size, resample, round)
        case "squash":
            resize = Resize(geometry.exactly, size, resample)
        case "border":
            resize = Resize(geometry.within, size, resample, round)
        case other:
            raise ValueError(f"its crop_mode, {other!r}, is not center, squash or border")
    border = tuple(round(255 * part) for part in mean) if resize.rule is geometry.within else (0,)
    return Preprocessing(resizes=[resize], crop=Crop(crop, True, border), mean=mean, std=std)


def _of_transformers(given: dict[str, Any], path: Path) -> Preprocessing:
    name = given.get("image_processor_type", given.get("feature_extractor_type", ""))
    family = processors.family_of(name)
    if family in processors.REFUSED:
        raise InputError(f"qwright does not follow the {name} of {path}. {_WAY_OUT}")
    config = _with_defaults(given, family, path)
    crop = Crop(_size(config["crop_size"])) if config.get("do_center_crop") else None
    if family == "donut":
        steps = _donut_view(config)
    elif config.get("do_resize", True) and ("size" in config or family == "glpn"):
        resize, own_crop = _resize(config, family)
        steps = Preprocessing(resizes=[resize], crop=own_crop)
    else:
        steps = Preprocessing()
    if crop and steps.crop and crop.size != steps.crop.size:
        raise InputError(f"qwright does not follow do_center_crop in {path}. {_WAY_OUT}")
    mean, std = _normalization(config)
    return replace(
        steps,
        crop=steps.crop or crop,
        mean=mean,
        std=std,
        bgr=bool(config.get("do_flip_channel_order")),
        pad=_pad(config, family),
        unknown_processor=name if name and family not in processors.DEFAULTS else None,
    )


def _with_defaults(given: dict[str, Any], family: str, path: Path) -> dict[str, Any]:
    """Return the settings that count for this processor, or refuse those that we cannot follow."""
    is_known = family in processors.DEFAULTS
    defaults = processors.DEFAULTS.get(family, processors.UNNAMED)
    given = {processors.OLD_NAMES[k]: v for k, v in given.items() if k in processors.OLD_NAMES} | {
        key: value for key, value in given.items() if key not in processors.OLD_NAMES
    }
    if family == "swin2sr" and "pad_size" in given:
        given.setdefault("size_divisor", given.pop("pad_size"))
    own = {k: v for k, v in given.items() if k in defaults or processors.COMMON.fullmatch(k)}
    if family and not is_known:  # each processor pads in a way of its own
        own.pop("do_pad", None)
    unfollowed = [
        key
        for key, value in given.items()
        if value and key not in own and not processors.HARMLESS.fullmatch(key)
        if key.startswith("do_") or not is_known  # transformers ignores a stray key too
    ]
    if unfollowed:
        raise InputError(f"qwright does not follow {listed(unfollowed)} in {path}. {_WAY_OUT}")
    if words := [k for k, v in own.items() if k.startswith("do_") and isinstance(v, str)]:
        raise ValueError(f"{words[0]} must be true or false, without quotes")
    if not is_known:
        own.setdefault("do_center_crop", "crop_size" in own)
    skipped = {key: False for key, those in processors.SKIPPED.items() if family in those.split()}
    return _stated(defaults | own | skipped)


def _resize(config: dict[str, Any], family: str) -> tuple[Resize, Crop | None]:
    """Return the resize, and the crop that goes with it where it leaves a margin."""
    resample = _resample(config.get("resample", Resize.resample))
    if family == "glpn":
        return Resize(geometry.unchanged, (0, 0), resample, multiple=_divisor(config)), None
    rule, wanted = _rule(config)
    resize = Resize(rule, wanted, resample)
    is_by_edge = rule is geometry.shorter_edge
    if family == "convnext" and is_by_edge and wanted[0] >= 384:
        return Resize(geometry.exactly, (wanted[0], wanted[0]), resample), None
    if fraction := config.get("crop_pct"):
        crop = (wanted[0], wanted[0]) if is_by_edge else wanted
        larger = _size([int(side / fraction) for side in crop])
        if is_by_edge or (family == "poolformer" and crop[0] == crop[1]):
            resize = Resize(geometry.shorter_edge, (larger[0], 0), resample)
        else:
            resize = replace(resize, wanted=larger)
        leaves_crop = family == "poolformer" or (family != "convnext" and config["do_center_crop"])
        return resize, None if leaves_crop else Crop(crop)
    if family == "levit" and is_by_edge:
        resize = replace(resize, wanted=(int(256 / 224 * wanted[0]), 0))
    elif family == "yolos" and is_by_edge:
        resize = replace(resize, rule=geometry.yolos_shorter_edge, multiple=16)
    elif family == "dpt":
        rule = geometry.least_change if config["keep_aspect_ratio"] else rule
        resize = Resize(rule, wanted, resample, round, _divisor(config, "ensure_multiple_of"))
    elif family in ("maskformer", "mask2former"):
        resize = replace(resize, rounding=math.ceil, multiple=_divisor(config))
    return resize, None


def _rule(config: dict[str, Any]) -> tuple[geometry.Rule, Size]:
    size = [224, 224] if config.get("use_square_size") else config["size"]
    is_square = config.get("default_to_square", not {"crop_pct", "max_size"} & set(config))
    if isinstance(size, int | float) and not is_square:
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict):
        return geometry.exactly, _size(size)
    match sorted(size := _stated(size)):
        case ["height", "width"]:
            return geometry.exactly, _size(size)
        case ["shortest_edge"]:
            return geometry.shorter_edge, (_size(size["shortest_edge"])[0], 0)
        case ["longest_edge", "shortest_edge"]:
            return geometry.shorter_edge, _size([size["shortest_edge"], size["longest_edge"]])
        case ["longest_edge"]:
            return geometry.longer_edge, _size(size["longest_edge"])
        case ["max_height", "max_width"]:
            return geometry.within_whole, _size([size["max_height"], size["max_width"]])
    raise ValueError(f"{size} is no size")


def _donut_view(config: dict[str, Any]) -> Preprocessing:
    size = config["size"]
    size = _size(size[::-1] if isinstance(size, list) else size)  # a list has the width first
    resample = _resample(config.get("resample", Resize.resample))
    resizes = []
    if config.get("do_resize", True):
        resizes.append(Resize(geometry.shorter_edge, (min(size), 0), resample))
    if config["do_thumbnail"]:
        resizes.append(Resize(geometry.thumbnail, size, resample or _resample("bicubic")))
    upright = size[0] > size[1] if config["do_align_long_axis"] and size[0] != size[1] else None
    return Preprocessing(upright, resizes, Crop(size, True) if config["do_pad"] else None)


def _pad(config: dict[str, Any], family: str) -> Pad:
    if not config.get("do_pad") or family == "donut":
        return Pad()
    if family in ("dpt", "swin2sr"):
        return Pad(None, _divisor(config), centred=family == "dpt", mirrored=family == "swin2sr")
    return Pad(_size(config["pad_size"]) if "pad_size" in config else None)


def _normalization(config: dict[str, Any]) -> tuple[list[float] | None, list[float] | None]:
    """Return the one mean and std, of pixels in 0..1, that all the arithmetic comes to."""
    rescales, normalizes = config.get("do_rescale", True), config.get("do_normalize", True)
    scale = 255 * config.get("rescale_factor", 1 / 255) if rescales else 255
    offset = 1 if rescales and config.get("rescale_offset") else 0
    divisions = bool(normalizes) + bool(config.get("include_top"))  # EfficientNet divides twice
    mean = config.get("image_mean") if normalizes else 0
    std = config.get("image_std") if divisions else 1
    return (
        None if mean is None else [(part + offset) / scale for part in _per_channel(mean)],
        None if std is None else [part**divisions / scale for part in _per_channel(std)],
    )


def _size(given: Any) -> Size:
    if isinstance(given, dict):
        given = [given["height"], given["width"]]
    height, width = map(int, given if isinstance(given, list) else [given, given])
    if min(height, width) < 1:
        raise ValueError(f"{given} is no size")
    return height, width


def _divisor(config: dict[str, Any], key: str = "size_divisor") -> int:
    return _size(config.get(key) or 1)[0]


def _resample(given: int | str) -> int:
    for number, name in enumerate(_RESAMPLING):
        if given in (number, name):
            return number
    raise ValueError(f"{given!r} is none of Pillow's resampling filters")


def _per_channel(given: Any) -> list[float]:
    return [float(number) for number in (given if isinstance(given, list) else [given])]
