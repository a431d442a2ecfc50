"""Image files become the pixels that a model wants."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from qwright.graph.hub import HubFile
from qwright.kernels.formats import Array
from qwright.report import InputError, brief, missing_extra
from qwright.runtime.readers.fitting import Fitter, Sample, sizes_of
from qwright.runtime.readers.geometry import check_size
from qwright.runtime.readers.options import (
    DataOptions,
    find_beside,
    find_named,
    home_of,
    read_json,
)
from qwright.runtime.readers.preprocessing import (
    Preprocessing,
    describes_images,
    read_preprocessing,
)
from qwright.runtime.signature import InputRole, Signature

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_STORED_PIXELS = 175_000_000  # Pillow itself refuses a little more
_CONFIG, *_OTHER_CONFIGS = "preprocessor_config.json", "processor_config.json", "config.json"


def read_images(
    files: list[Path], fitter: Fitter, signature: Signature, options: DataOptions
) -> Iterator[Sample]:
    roles = {value: signature.inputs[str(value.name)].role for value in fitter.required}
    candidates = [value for value in roles if len(sizes_of(value)) in (3, 4)]
    value = min(candidates, key=lambda value: roles[value] is not InputRole.IMAGE, default=None)
    if value is None or value.dtype is None:
        raise fitter.misfit(f"{files[0]} is an image, and no input takes one")
    channels_last, channels, height, width = _layout(value)
    steps = _preprocessing(fitter, options, height, width)
    if is_float := value.dtype.is_floating_point():
        mean = _numbers("mean", steps.mean if options.mean is None else options.mean, channels)
        std = _numbers("std", steps.std if options.std is None else options.std, channels)
    elif options.mean is not None or options.std is not None:
        fitter.note(f"'{value.name}' takes raw pixels, so --mean and --std were ignored.")
    for file in files:
        image = _open(file, channels)
        try:
            pixels = np.atleast_3d(np.asarray(_sized(image, steps)))
            if is_float:
                pixels = (pixels.astype(np.float32) / 255 - mean) / std
            pixels, real = steps.pad.apply(pixels[..., ::-1] if steps.bgr else pixels)
            masks = _masks(signature, real)
        except (ValueError, OverflowError) as error:
            raise InputError(
                f"Cannot bring {file}, of {image.width:,} x {image.height:,}, to the size wanted:"
                f" {brief(error)}. Remove it, or check the sizes in the preprocessor's config."
            ) from error
        pixels = pixels if channels_last else pixels.transpose(2, 0, 1)
        yield str(file), {str(value.name): np.ascontiguousarray(pixels), **masks}


def _masks(signature: Signature, real: Array) -> dict[str, Array]:
    """Return the masks that tell an image from its padding, as DETR's `pixel_mask` does."""
    masks = {}
    for name in signature.inputs_in(InputRole.MASK):
        wanted = signature.inputs[name]
        if wanted.sense is not None and len(wanted.sizes) == 3:
            rows, columns = wanted.sizes[1] or len(real), wanted.sizes[2] or real.shape[1]
            check_size((rows, columns))
            # A mask may have a size of its own.
            kept = real[np.arange(rows) * len(real) // rows]
            masks[name] = wanted.sense.mask_for(
                kept[:, np.arange(columns) * real.shape[1] // columns]
            )
    return masks


def _layout(value: ir.Value) -> tuple[bool, int, int | None, int | None]:
    """Whether channels come last, their number, the height and the width."""
    sizes = sizes_of(value)
    first, middle, last = sizes[-3:]
    names = [str(dim).lower() for dim in value.shape or ()][-3:]
    channels_first = first == 3 or (first == 1 and len(sizes) == 4)
    if not channels_first and (last in (1, 3) or "channel" in names[2]):
        return True, last or 3, first, middle
    grey = first == 1 or (len(sizes) == 3 and first != 3 and "channel" not in names[0])
    return False, 1 if grey else 3, middle, last


def _preprocessing(
    fitter: Fitter, options: DataOptions, height: int | None, width: int | None
) -> Preprocessing:
    if options.preprocessor is not None:
        path = _find_named(options.preprocessor)
    elif found := find_beside(_CONFIG, options.beside) or _find_other(options.beside):
        path = found
        fitter.note(f"The images were prepared as {path} says.")
    else:
        return Preprocessing().ending_at(height, width)
    steps = read_preprocessing(path, height, width)
    if steps.unknown_processor:
        fitter.note(
            f"qwright does not know the {steps.unknown_processor} of {path},"
            " and took its keys in their usual meaning."
        )
    return steps


def _find_named(name: str) -> Path:
    try:
        return find_named(_CONFIG, name)
    except InputError:
        with contextlib.suppress(InputError):
            if found := _find_other(home_of(name)):
                return found
        raise


def _find_other(home: Path | HubFile | None) -> Path | None:
    """Return a processor_config.json or timm's config.json. Any program may own those names."""
    for file in _OTHER_CONFIGS:
        with contextlib.suppress(InputError):
            if (path := find_beside(file, home)) and describes_images(read_json(path, "a config")):
                return path
    return None


def _numbers(name: str, given: Sequence[float] | None, channels: int) -> Array:
    if given is None:
        raise InputError(
            f"The images' {name} is unknown. Give --preprocessor (a {_CONFIG} or a Hugging Face"
            " repository), or --mean and --std; 0 and 1 leave the pixels in 0..1."
        )
    numbers = np.array(given, np.float32, ndmin=1)
    if len(set(numbers)) == 1:
        numbers = numbers[:1]
    if len(numbers) not in (1, channels):
        wanted = "one number" if channels == 1 else f"one number or {channels}"
        raise InputError(f"The images' {name} is {given}. Give --{name} {wanted}.")
    if not np.isfinite(numbers).all() or (name == "std" and numbers.min() <= 0):
        raise InputError(f"The images' {name} cannot be {given}. Give another --{name}.")
    return numbers


def _open(file: Path, channels: int) -> "Image":
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise missing_extra("images", "Reading images") from error
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(file) as stored,
        ):
            check_size((stored.height, stored.width), MAX_STORED_PIXELS)
            image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are floats, of no known range")
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them
            image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:  # the colour of a clear pixel is arbitrary
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")
    except Exception as error:  # Pillow's decoders share no other base
        raise InputError(f"Cannot read the image {file}: {brief(error)}. Remove it.") from error


def _sized(image: "Image", steps: Preprocessing) -> "Image":
    if image.height != image.width and steps.upright == (image.width > image.height):
        image = image.rotate(-90, expand=True)
    for resize in steps.resizes:
        image = resize.apply(image)
    image = steps.crop.apply(image) if steps.crop else image
    check_size((image.height, image.width))
    return image
