"""Resizing, cropping and padding, with the roundings that each library uses."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from qwright.kernels.formats import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Size: TypeAlias = tuple[int, int]  # height, width
# From an image's size and a config's two numbers to the new size.
Rule: TypeAlias = Callable[[Size, Size], tuple[float, float]]

MAX_PIXELS = 50_000_000
MAX_SIDE = 100_000


def check_size(size: Size, most: int = MAX_PIXELS) -> None:
    """Raise a ValueError if an image of this size is past the limits."""
    if max(size) > MAX_SIDE or math.prod(size) > most:
        raise ValueError(
            f"{size[1]:,} x {size[0]:,} pixels is past the limit of"
            + (f" {MAX_SIDE:,} on a side" if max(size) > MAX_SIDE else f" {most:,}")
        )


def exactly(image: Size, wanted: Size) -> Size:
    return wanted


def unchanged(image: Size, wanted: Size) -> Size:
    return image


def shorter_edge(image: Size, edges: Size, *, keeps_near: bool = True) -> Size:
    """Scale the shorter edge to `edges[0]`, or less if the longer would pass `edges[1]`."""
    short, long = sorted(image)
    is_capped = edges[1] and long / short * edges[0] > edges[1]
    exact = edges[1] * short / long if is_capped else edges[0]
    if keeps_near and round(exact) == short:
        return image
    short, long = round(exact), int(exact * long / short)
    return (short, long) if image[0] <= image[1] else (long, short)


def yolos_shorter_edge(image: Size, edges: Size) -> Size:
    return shorter_edge(image, edges, keeps_near=image[0] <= image[1])


def longer_edge(image: Size, edges: Size) -> Size:
    zoom = edges[1] / max(image)
    return int(image[0] * zoom + 0.5), int(image[1] * zoom + 0.5)


def within(image: Size, box: Size) -> tuple[float, float]:
    zoom = min(box[0] / image[0], box[1] / image[1])
    return image[0] * zoom, image[1] * zoom


def within_whole(image: Size, box: Size) -> Size:
    height, width = within(image, box)
    return int(height), int(width)


def covering(image: Size, box: Size) -> tuple[float, float]:
    """Scale to cover the box, in which 0 leaves a side open."""
    zoom = max(box[0] / image[0], box[1] / image[1])
    return image[0] * zoom, image[1] * zoom


def least_change(image: Size, box: Size) -> tuple[float, float]:
    """Scale to the box's height or to its width, whichever is nearer."""
    zoom = min(box[0] / image[0], box[1] / image[1], key=lambda zoom: abs(1 - zoom))
    return image[0] * zoom, image[1] * zoom


def thumbnail(image: Size, box: Size) -> Size:
    """Shrink as Donut does, which looks only at the image's longer side."""
    height, width = min(image[0], box[0]), min(image[1], box[1])
    if (height, width) == image or image[0] == image[1]:
        return height, width
    if image[0] > image[1]:
        return height, int(image[1] * height / image[0])
    return int(image[0] * width / image[1]), width


@dataclass(frozen=True)
class Resize:
    rule: Rule
    wanted: Size = (0, 0)
    resample: int = 2  # Pillow's number for bilinear
    rounding: Callable[[float], int] = math.floor
    multiple: int = 1

    def zoomed(self, zoom: float) -> "Resize":
        return replace(self, wanted=(round(self.wanted[0] * zoom), round(self.wanted[1] * zoom)))

    def apply(self, image: "Image") -> "Image":
        rows, columns = (
            max(1, self.rounding(side / self.multiple)) * self.multiple
            for side in self.rule((image.height, image.width), self.wanted)
        )
        check_size((rows, columns))
        if columns > image.width:  # Pillow widens the rows first
            check_size((image.height, columns))
        return image.resize((columns, rows), self.resample)


@dataclass(frozen=True)
class Crop:
    """The centre of an image, with a border where the image is smaller."""

    size: Size  # in which 0 keeps a side
    like_torchvision: bool = False  # which puts an odd pixel elsewhere than transformers does
    border: tuple[int, ...] = (0,)  # its colour

    def apply(self, image: "Image") -> "Image":
        from PIL import Image

        check_size(size := (self.size[0] or image.height, self.size[1] or image.width))
        top, left = self._start(image.height - size[0]), self._start(image.width - size[1])
        cropped = Image.new(image.mode, size[::-1], (self.border * 3)[: len(image.getbands())])
        cropped.paste(image, (-left, -top))
        return cropped

    def _start(self, excess: int) -> int:
        if not self.like_torchvision:
            return excess // 2
        return round(excess / 2) if excess > 0 else math.ceil(excess / 2)


@dataclass(frozen=True)
class Pad:
    """Zeros below and to the right of the normalized pixels."""

    size: Size | None = None
    multiple: int = 1  # of each side, where there is no size
    centred: bool = False
    mirrored: bool = False  # as in Swin2SR, which also pads a side that is a multiple already

    def apply(self, pixels: Array) -> tuple[Array, Array]:
        """Return the padded pixels, of the shape [height, width, channels], and which are real."""
        height, width = pixels.shape[:2]
        rows, columns = self.size or (
            math.ceil((side + self.mirrored) / self.multiple) * self.multiple
            for side in (height, width)
        )
        check_size((rows, columns))
        if rows < height or columns < width:
            raise ValueError(f"{width} x {height} pixels cannot be padded to {columns} x {rows}")
        top, left = ((rows - height) // 2, (columns - width) // 2) if self.centred else (0, 0)
        margins = [(top, rows - height - top), (left, columns - width - left)]
        real = np.pad(np.ones((height, width), bool), margins)
        if not real.all():
            pixels = np.pad(
                pixels, [*margins, (0, 0)], "symmetric" if self.mirrored else "constant"
            )
        return pixels, real
