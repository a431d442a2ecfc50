"""How a tensor looks as the rows that a weight multiplies."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qwright.kernels.formats import Array

_PATCHES_PER_IMAGE = 192


@dataclass(frozen=True)
class Window:
    """A convolution's."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...] | None  # None keeps the image's size

    def patches(self, image: Array, rng: np.random.Generator) -> Array:
        """Return some of an image's windows, each as a row with channels innermost."""
        rank = len(self.shape)
        spans = [(size - 1) * d + 1 for size, d in zip(self.shape, self.dilations, strict=True)]
        pads = self.pads or [span // 2 for span in spans] * 2
        if any(pads):
            image = np.pad(image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        windows = sliding_window_view(np.moveaxis(image, 1, -1), spans, tuple(range(1, rank + 1)))
        steps = (slice(None, None, step) for step in (1, *self.strides, 1, *self.dilations))
        windows = np.moveaxis(windows[tuple(steps)], rank + 1, -1)
        places = windows.shape[: rank + 1]
        chosen = rng.permutation(np.prod(places))[: _PATCHES_PER_IMAGE * len(image)]
        patches: Array = windows[np.unravel_index(chosen, places)]
        return patches.reshape(len(chosen), -1)


@dataclass(frozen=True)
class Rows:
    axes: tuple[int, ...] = (-1,)  # of channels, in the order of the weight's inner axes
    window: Window | None = None

    def channels_last(self, tensor: Array) -> Array:
        """Return the tensor with all its channels along one last axis."""
        if tensor.ndim < 2:
            return tensor.reshape(-1)
        moved = np.moveaxis(tensor, self.axes, range(-len(self.axes), 0))
        positions = moved.shape[: -len(self.axes)]
        return moved.reshape(*positions, math.prod(moved.shape[len(positions) :]))

    def along_channels(self, vector: Array, shape: tuple[int, ...]) -> Array:
        """Return a value for each channel, arranged to broadcast over a tensor of this shape."""
        if len(shape) < 2 or vector.size == 1:
            return vector.reshape(-1 if shape else ())
        ones = [1] * (len(shape) - len(self.axes))
        split = vector.reshape(*ones, *(shape[axis] for axis in self.axes))
        return np.moveaxis(split, range(-len(self.axes), 0), self.axes)
