"""Operators that sample an image or a signal on another grid."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from qwright.shapes.call import Call, Contradiction, Unknown
from qwright.shapes.dim import Size
from qwright.shapes.registry import Output, infers, infers_contrib


@infers("Resize Upsample")
def resize(call: Call) -> Output:
    source = call.shape()
    axes = [call.axis(axis, len(source)) for axis in call.attribute("axes") or range(len(source))]
    by_size = call.has(3) and call[3].shape != (0,)
    try:
        given = call.items(3) if by_size else call.items(min(2, len(call.inputs) - 1), "scales")
    except Unknown:
        given = [None] * len(axes)
    if len(given) != len(axes):
        raise Contradiction(f"{len(axes)} axes need as many scales or sizes")
    old = [source[axis] for axis in axes]
    if by_size:
        new = _keeping_aspect(call.attribute("keep_aspect_ratio_policy", "stretch"), old, given)
    elif call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        # The spec scales the region, and runtimes the whole image.
        region = call.items(1)
        whole = [(a, b) == (0, 1) for a, b in zip(region, region[len(axes) :], strict=False)]
        new = [_scaled(s, f) if w else None for s, f, w in zip(old, given, whole, strict=True)]
    else:
        new = list(map(_scaled, old, given))
    resized = dict(zip(axes, new, strict=True))
    return tuple(resized.get(axis, size) for axis, size in enumerate(source))


def _scaled(size: Size, factor: Any) -> Size | None:
    """`floor(size * factor)` as float32 computes it, where that is the same for every size."""
    if not isinstance(factor, float):
        return None
    if isinstance(size, int):
        return math.floor(np.float32(size) * np.float32(factor))
    simple = Fraction(factor).limit_denominator(4096)
    # A factor just under its fraction may put a whole product on the integer below.
    if np.float32(float(simple)) != np.float32(factor) or factor < simple * (1 - 2**-25):
        return None
    return size * simple.numerator // simple.denominator


def _keeping_aspect(policy: str, old: list[Any], wanted: list[Any]) -> list[Size | None]:
    if policy == "stretch":
        return wanted
    if not all(isinstance(size, int) for size in old + wanted):
        return [None] * len(old)
    choose = min if policy == "not_larger" else max

    def resized(real: Callable[[int], Any]) -> list[int]:
        factor = choose(real(new) / real(size) for new, size in zip(wanted, old, strict=True))
        return [math.floor(float(factor * real(size)) + 0.5) for size in old]

    # Beside a half, the runtime's float32 may round another way than the spec.
    pairs = zip(resized(Fraction), resized(np.float32), strict=True)
    return [exact if exact == narrow else None for exact, narrow in pairs]


@infers("CenterCropPad")
def center_crop_pad(call: Call) -> Output:
    sizes: list[Size | None] = list(call.shape())
    for axis, size in zip(call.attribute("axes") or range(len(sizes)), call.items(1), strict=True):
        sizes[axis] = size
    return tuple(sizes)


@infers("Crop", 0)
def crop(call: Call) -> Output:
    batch, channels, height, width = call.shape(0, rank=4)
    left, top, right, bottom = call.attribute("border")
    return (
        batch,
        channels,
        *call.attribute("scale", (height - top - bottom, width - left - right)),
    )


@infers_contrib("GridSample")
def grid_sample(call: Call) -> Output:
    return (*call.shape(0, rank=4)[:2], *call.shape(1, rank=4)[1:3])


@infers_contrib("CropAndResize")
def crop_and_resize(call: Call) -> Output:
    return (call.shape(1, rank=2)[0], call.shape(0, rank=4)[1], *call.items(3))


@infers("DFT")
def fourier_transform(call: Call) -> Output:
    sizes: list[Size | None] = list(call.shape())
    axis = call.item(2, "axis", default=1 if call.opset < 20 else -2)
    onesided, inverse = call.attribute("onesided"), call.attribute("inverse")
    sizes[-1] = 1 if onesided and inverse else 2
    if not isinstance(axis, int):
        same = not onesided and not call.has(1)
        return tuple(sizes) if same else (*[None] * (len(sizes) - 1), sizes[-1])
    given = call.shape()[axis]
    length = call.item(1, default=2 * (given - 1) if onesided and inverse else given)
    sizes[axis] = length // 2 + 1 if length is not None and onesided and not inverse else length
    return tuple(sizes)


@infers("STFT")
def short_time_fourier_transform(call: Call) -> Output:
    (batch, length, *_), step = call.shape(), call.item(1)
    frame = call.shape(2, rank=1)[0] if call.has(2) else call.item(3, default=length)
    if frame is None:
        return (batch, None, None, 2)
    bins = frame // 2 + 1 if call.attribute("onesided", 1) else frame
    return (batch, None if step is None else (length - frame) // step + 1, bins, 2)


@infers_contrib("Rfft")
def real_fourier_transform(call: Call) -> Output:
    *leading, last = call.shape()
    return (*leading, last // 2 + 1 if call.attribute("onesided", 1) else last, 2)


@infers_contrib("Irfft")
def inverse_real_fourier_transform(call: Call) -> Output:
    *leading, last, _ = call.shape()
    return (*leading, 2 * (last - 1) if call.attribute("onesided", 1) else last)
