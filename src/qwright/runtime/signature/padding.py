"""Which axes of an input or an output run along the positions that a mask keeps or hides."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MOVES_DATA, producer, required
from qwright.kernels.formats import Array
from qwright.runtime.signature.inputs import Input, InputRole
from qwright.shapes import Shapes
from qwright.shapes.dim import Size, equal, newest

_ELEMENTWISE = ("Cast", "Sigmoid", "Softmax", "LogSoftmax", "Add", "Mul", "Tanh", "ArgMax")


@dataclass(frozen=True)
class Padding:
    """A tensor's positions are the mask's, or else its last ones or a subsampling of them."""

    mask: str
    axes: tuple[int, ...]  # none, if only a row that is hidden whole does not count
    is_suffix: bool = False  # the mask covers a cache too
    is_subsampled: bool = False  # frames of sound

    def spread(self, kept: Array, shape: tuple[int, ...]) -> Array | None:
        """Lay `kept`, of the shape [batch, positions], along a tensor of this shape."""
        batch_axis = 1 if 0 in self.axes else 0
        has_batch = len(shape) > batch_axis and shape[batch_axis] == len(kept)
        if not (has_batch or (self.axes and len(kept) == 1)):
            return None
        result = None
        for axis in (axis for axis in self.axes if axis < len(shape)):
            if (own := self._fitted(kept, shape[axis])) is not None:
                sizes = [1] * len(shape)
                sizes[axis] = shape[axis]
                if has_batch:
                    sizes[batch_axis] = len(kept)
                laid = (own.T if axis < batch_axis else own).reshape(sizes)
                result = laid if result is None else result & laid
        if result is None and has_batch and not batch_axis:
            return np.reshape(kept.any(axis=1), (-1, *[1] * (len(shape) - 1)))
        return result

    def _fitted(self, kept: Array, length: int) -> Array | None:
        total = kept.shape[1]
        if length == total or (self.is_suffix and length < total):
            return kept[:, total - length :]
        if self.is_subsampled and length < total:
            return kept[:, np.arange(1, length + 1) * total // max(length, 1) - 1]
        return None


def by_position(kept: Array, *, of_pixels: bool) -> Array | None:
    """Return a mask as [batch, positions], or None if it is one of pixels."""
    if kept.ndim < 3:
        return np.atleast_2d(kept)
    if kept[0].size == max(kept.shape[1:]):
        return kept.reshape(len(kept), -1)
    # An attention mask has a row for each query. A position counts if any of them sees it.
    return None if of_pixels else np.any(kept, axis=tuple(range(1, kept.ndim - 1)))


def read_padding(model: ir.Model, inputs: Mapping[str, Input]) -> dict[str, Padding]:
    """Return the padding of each input and output that has any."""
    masks = [value for value in model.graph.inputs if _hides(value, inputs)]
    if not masks:
        return {}
    finder = _AxisFinder(model, inputs)
    found: dict[str, Padding] = {}
    for value in (*model.graph.inputs, *model.graph.outputs):
        if not value.is_initializer() and value not in masks:
            options = (finder.padding(value, mask) for mask in masks)
            best = min(options, key=lambda option: not option.axes)
            if best.axes or len(masks) == 1:
                found[str(value.name)] = best
    return found


def _hides(value: ir.Value, inputs: Mapping[str, Input]) -> bool:
    return value.name in inputs and inputs[str(value.name)].sense is not None


class _AxisFinder:
    def __init__(self, model: ir.Model, inputs: Mapping[str, Input]) -> None:
        self._shapes = Shapes(model)
        roles = [one.role for one in inputs.values()]
        self._has_cache, self._has_sound = InputRole.CACHE in roles, InputRole.SOUND in roles
        self._has_encoder = InputRole.ENCODER_STATE in roles or roles.count(InputRole.IDS) > 1

    def padding(self, value: ir.Value, mask: ir.Value) -> Padding:
        name, shape = str(mask.name), self._shapes.shape(value)
        lengths = [size for size in (self._shapes.shape(mask) or ())[1:] if size != 1]
        length = next(reversed(lengths or self._shapes.shape(mask) or ()), None)
        if shape is None or length is None:
            return Padding(name, () if self._has_encoder else (1,), self._has_cache)
        axes = [axis for axis in (1, 2, 3, 0) if axis < len(shape)]
        same = tuple(axis for axis in axes if equal(shape[axis], length))
        if isinstance(length, int) and same:
            # The size may be a coincidence, as with 64 tokens and 64 classes.
            is_certain = len(shape) > 2 or value.is_graph_input() or self._has_rows(value, length)
            return Padding(name, same[:1] if is_certain else ())
        if same:
            return Padding(name, tuple(axis for axis in same if axis or len(same) == 1))
        is_loose = self._has_cache or self._has_sound
        if isinstance(length, int):
            candidates = axes[:1] if is_loose and len(shape) == 3 else []
        else:
            candidates = [a for a in axes if a and self._may_be_positions(shape[a], mask)]
        is_past = self._has_cache and value.is_graph_input()
        return Padding(
            name, () if is_past else tuple(candidates[:1]), self._has_cache, self._has_sound
        )

    def _may_be_positions(self, size: Size, mask: ir.Value) -> bool:
        """With an encoder there are two lengths, and only a mask's own symbol tells them apart."""
        if isinstance(size, int):
            return False
        if not self._has_encoder:
            return True
        return "decoder" in str(mask.name) or (newest(size) > 0 and not self._has_cache)

    def _has_rows(self, value: ir.Value, length: int) -> bool:
        """Return whether a matrix comes from a tensor with features for each position."""
        shapes = (self._shapes.shape(source) or () for source in _elementwise_sources(value))
        return any(len(s) == 3 and s[1] == length and s[2] != length for s in shapes)


def _elementwise_sources(value: ir.Value) -> Iterator[ir.Value]:
    while step := producer(value, "Where", *_ELEMENTWISE, *MOVES_DATA):
        computed = (v for v in step.inputs[step.op_type == "Where" :] if v and v.producer())
        value = max(computed, key=lambda v: len(v.shape or ()), default=required(step))
        yield value
