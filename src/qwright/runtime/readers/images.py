"""Image files become the pixels that a model wants."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from qwright.kernels.formats import Array
from qwright.report import InputError, brief, listed, missing_extra
from qwright.runtime.readers.fitting import Fitter, Sample, sizes_of
from qwright.runtime.readers.options import DataOptions, find_beside, find_named
from qwright.runtime.readers.preprocessing import Preprocessing, read_preprocessing
from qwright.runtime.signature import InputRole, Signature

if TYPE_CHECKING:
    from PIL.Image import Image

_CONFIG = "preprocessor_config.json"


def read_images(
    files: list[Path], fitter: Fitter, signature: Signature, options: DataOptions
) -> Iterator[Sample]:
    roles = {value: signature.inputs[str(value.name)].role for value in fitter.required}
    candidates = [value for value in roles if len(sizes_of(value)) in (3, 4)]
    value = min(candidates, key=lambda value: roles[value] is not InputRole.IMAGE, default=None)
    if value is None or value.dtype is None:
        raise fitter.misfit(f"{files[0]} is an image, and no input takes one")
    channels_last, channels, height, width = _layout(value)
    steps = _preprocessing(fitter, options)
    if height and width:
        steps = steps.ending_at((height, width))
    if is_float := value.dtype.is_floating_point():
        mean = _numbers("mean", steps.mean if options.mean is None else options.mean, channels)
        std = _numbers("std", steps.std if options.std is None else options.std, channels)
    elif options.mean is not None or options.std is not None:
        fitter.note(f"'{value.name}' takes raw pixels, so --mean and --std were ignored.")
    for file in files:
        pixels = np.atleast_3d(_sized(_open(file, channels), steps, height, width))
        if is_float:
            pixels = (pixels.astype(np.float32) / 255 - mean) / std
        if steps.bgr:
            pixels = pixels[..., ::-1]
        masks = _masks_of_all_pixels(signature, pixels.shape[:2])
        pixels = pixels if channels_last else pixels.transpose(2, 0, 1)
        yield str(file), {str(value.name): np.ascontiguousarray(pixels), **masks}


def _masks_of_all_pixels(signature: Signature, size: tuple[int, ...]) -> dict[str, Array]:
    """Return the masks that say an image has no padding, as DETR's `pixel_mask` does."""
    masks = {}
    for name in signature.inputs_in(InputRole.MASK):
        wanted = signature.inputs[name]
        if wanted.sense is not None and len(wanted.sizes) == 3:
            shape = [fixed or own for fixed, own in zip(wanted.sizes[1:], size, strict=True)]
            masks[name] = wanted.sense.mask_for(np.ones(shape, bool))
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


def _preprocessing(fitter: Fitter, options: DataOptions) -> Preprocessing:
    if options.preprocessor is not None:
        path = find_named(_CONFIG, options.preprocessor)
    elif found := find_beside(_CONFIG, options.beside):
        path = found
        fitter.note(f"The images were prepared as {path} says.")
    else:
        return Preprocessing()
    steps = read_preprocessing(path)
    if steps.ignored:
        fitter.note(f"These settings in {path} were not followed: {listed(steps.ignored)}.")
    return steps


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
        with Image.open(file) as stored:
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


def _sized(image: "Image", steps: Preprocessing, height: int | None, width: int | None) -> Array:
    rows, columns = steps.resized(image.height, image.width)
    crop = steps.crop
    if not crop and (height or width):  # cover what the model fixes, and keep the proportions
        zoom = max((height or 0) / rows, (width or 0) / columns)
        rows, columns = max(1, round(rows * zoom)), max(1, round(columns * zoom))
        crop = (height or rows, width or columns)
    image = image.resize((columns, rows), steps.resample)
    if crop:
        top, left = (rows - crop[0]) // 2, (columns - crop[1]) // 2
        image = image.crop((left, top, left + crop[1], top + crop[0]))
    return np.asarray(image)
